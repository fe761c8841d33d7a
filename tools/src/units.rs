//! Quantities and settings as people type them.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use ringwake_wire::compression::Codec;

/// `1KiB`, `16 kB`, `1.5GB` or a plain number.
pub fn bytes(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text.trim()).map_err(|_| "expected a size, such as 512, 16KiB or 2GB".into())
}

/// A size, with `/s` after it or not.
pub fn rate(text: &str) -> Result<u64, String> {
    bytes(text.trim().trim_end_matches("/s"))
}

/// `50k`, `1.5M`, `50,000` or `50_000`, and for a rate `/s` after any of them.
pub fn count(text: &str) -> Result<u64, String> {
    let text = text.trim().trim_end_matches("/s");
    let (number, is_grouped) = (text.replace(',', ""), text.split(',').skip(1).all(|group| group.len() == 3));
    let is_whole = number.parse::<f64>().ok().is_none_or(|number| number.fract() == 0.0);
    let parsed = parse_size::Config::new().with_byte_suffix(parse_size::ByteSuffix::Deny).parse_size(number);
    parsed.ok().filter(|_| is_grouped && is_whole).ok_or("expected a whole number, such as 500, 50k or 1.5M".into())
}

/// `250us`, `10ms`, `30s`, `1m 30s`, or a plain number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);
    let text = text.trim().to_lowercase();
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    parsed
        .filter(|duration| *duration <= LONGEST)
        .ok_or("expected a time of up to 30 days, such as 500us, 10ms, 30s or 5m".into())
}

/// For a time that is usually far below a second, where a plain number could be meant in any unit.
pub fn short_duration(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(number) if number != 0.0 => Err(format!("give a unit, as in {number}ms")),
        _ => duration(text),
    }
}

/// `parse`, for values in `range` only.
pub fn within<T: PartialOrd + Clone + Debug + Send + Sync>(
    parse: fn(&str) -> Result<T, String>,
    range: RangeInclusive<T>,
) -> impl Fn(&str) -> Result<T, String> + Clone + Send + Sync {
    move |text| {
        Some(parse(text)?).filter(|value| range.contains(value)).ok_or(format!(
            "expected from {:?} to {:?}",
            range.start(),
            range.end()
        ))
    }
}

pub fn number(text: &str) -> Result<f64, String> {
    let (digits, scale) = text.trim().strip_suffix('%').map_or((text.trim(), 1.0), |digits| (digits, 0.01));
    digits.parse::<f64>().map(|number| number * scale).map_err(|_| "expected a number".into())
}

pub fn setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

pub fn codec(text: &str) -> Result<Codec, &'static str> {
    serde_json::from_value(text.trim().to_lowercase().into()).map_err(|_| "expected none, gzip, snappy, lz4 or zstd")
}

#[test]
fn units_read_as_people_type_them() {
    assert_eq!(
        ["1KiB", "1 kib", "1kB", "1.5MB", " 100 "].map(|text| bytes(text).unwrap()),
        [1024, 1024, 1000, 1_500_000, 100]
    );
    assert_eq!(["50k", "50K/s", "50,000", "50_000", "0.05M"].map(|text| count(text).unwrap()), [50_000; 5]);
    assert_eq!(["90", "90s", "1m 30s", "1.5m", "90000MS"].map(|text| duration(text).unwrap().as_secs()), [90; 5]);
    assert!(
        ["5kB", "1,5", "0.5"].iter().all(|text| count(text).is_err())
            && duration("-1").is_err()
            && duration("nan").is_err()
            && short_duration("5").is_err()
    );
}
