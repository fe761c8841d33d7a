//! The ways in which Ringwake differs from Kafka on purpose. `docs/compatibility.md` lists the same ones.

pub struct Accepted {
    /// Matches a whole line of the report less its versions: `scenario/label Api path: kafka=... ringwake=...`.
    /// A `*` stands for any text.
    pub pattern: &'static str,
    pub reason: &'static str,
}

const ACCEPTED: &[Accepted] = &[];

pub fn find(difference: &str) -> Option<&'static Accepted> {
    ACCEPTED.iter().find(|accepted| matches(accepted.pattern, difference))
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    (0..=text.len()).filter_map(|skipped| text.get(skipped..)).any(|rest| matches(pattern, rest))
}

#[test]
fn a_pattern_matches_whole_lines_only() {
    assert!(matches("*Fetch *.records: *", "limits/one byte Fetch responses[t].records: kafka=[] ringwake=null"));
    assert!(!matches("*kafka=1", "path: kafka=1 ringwake=2"));
    assert!(!matches("kafka=1*", "path: kafka=1 ringwake=2"));
}
