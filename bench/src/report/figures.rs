//! Numbers as people read them.

/// With commas.
pub fn whole(number: f64) -> String {
    let digits = format!("{number:.0}");
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// To three digits, or all that it has before the point.
pub fn rounded(number: f64) -> String {
    match number.abs() {
        99.95.. | 0.0 => whole(number),
        9.995.. => format!("{number:.1}"),
        0.9995.. => format!("{number:.2}"),
        _ => format!("{number:.3}"),
    }
}

pub fn millis(millis: f64) -> String {
    if millis < 999.5 { format!("{} ms", rounded(millis)) } else { format!("{} s", rounded(millis / 1e3)) }
}

/// A round number as it stands on an axis: 250, 2.5k, 10M.
pub fn short(number: f64) -> String {
    let (scale, suffix) =
        [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(scale, _)| number >= *scale).unwrap_or((1.0, ""));
    format!("{}{suffix}", (number / scale * 1e4).round() / 1e4)
}

pub fn bytes(count: u64) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1_000_000_000, "GB"), (1_000_000, "MB")];
    let exact = units.into_iter().filter(|(size, _)| count >= *size && count.is_multiple_of(*size)).max();
    exact.map_or(format!("{} B", whole(count as f64)), |(size, unit)| format!("{} {unit}", count / size))
}

#[test]
fn each_is_written_as_people_would() {
    assert_eq!(
        [0.0, 0.0314, 1.234, 12.34, 99.97, 1234567.0].map(rounded),
        ["0", "0.031", "1.23", "12.3", "100", "1,234,567"]
    );
    assert_eq!(
        [short(0.25), short(2500.0), millis(1500.0), bytes(16384), bytes(100)],
        ["0.25", "2.5k", "1.50 s", "16 KiB", "100 B"]
    );
}
