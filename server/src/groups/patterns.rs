//! The topics that a group's patterns match. Each topic is tried once, and only for a moment at a time, since a
//! pattern can be made to take long and the shard has other work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use regex::{Regex, RegexBuilder};
use ringwake_controller::Image;
use ringwake_controller::acl::Acls;
use ringwake_runtime::now;
use ringwake_wire::{ErrorCode, Refusal, TopicId};

use crate::rights::Rights;

const MAX_COMPILED_BYTES: usize = 256 << 10;
const TIME_PER_TURN: Duration = Duration::from_millis(2);

/// Topics are tried in the order they were created in.
type Place = (u64, TopicId);

#[derive(Default)]
struct Matching {
    topics: BTreeSet<TopicId>,
    tried_up_to: Option<Place>,
}

#[derive(Default)]
pub struct Patterns {
    by_text: BTreeMap<String, Matching>,
    /// Those under which the topics were tried.
    acls: Arc<Acls>,
}

/// Java writes a literal as `\Q…\E`.
fn without_quoting(mut rest: &str) -> String {
    let mut plain = String::new();
    while let Some((before, escaped)) = rest.split_once('\\') {
        plain += before;
        if let Some(quoted) = escaped.strip_prefix('Q') {
            let literal;
            (literal, rest) = quoted.split_once("\\E").unwrap_or((quoted, ""));
            plain += &regex::escape(literal);
        } else {
            let letter;
            (letter, rest) = escaped.split_at(escaped.chars().next().map_or(0, char::len_utf8));
            plain.extend(["\\", letter]);
        }
    }
    plain + rest
}

pub fn compile(pattern: &str) -> Result<Regex, Refusal> {
    let (pattern, build) =
        (without_quoting(pattern), |pattern: &str| RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build());
    // By itself first, so that it cannot close the group around it.
    let whole = build(&pattern).and_then(|_| build(&format!("^(?:{pattern})$")));
    whole.map_err(|error| Refusal::new(ErrorCode::InvalidRegularExpression, format!("the pattern is invalid: {error}")))
}

impl Patterns {
    pub fn matches(&self, pattern: &str) -> impl Iterator<Item = &TopicId> {
        self.by_text.get(pattern).into_iter().flat_map(|matching| &matching.topics)
    }

    /// Works towards the matches of just these patterns, among the topics that the asking member may see. Returns
    /// whether it got there.
    pub fn resolve(&mut self, in_use: &BTreeSet<&str>, image: &Image, rights: Option<&Rights>) -> bool {
        let Some(rights) = rights else { return in_use.is_empty() };
        if !Arc::ptr_eq(&std::mem::replace(&mut self.acls, image.acls.clone()), &image.acls) {
            self.by_text.clear();
        }
        let mut deadline = None;
        self.by_text.retain(|pattern, _| in_use.contains(pattern.as_str()));
        self.by_text.values_mut().for_each(|matching| matching.topics.retain(|id| image.topics.contains_key(id)));
        for pattern in in_use {
            let matching = self.by_text.entry((*pattern).into()).or_default();
            let places = image.topics.values().map(|topic| (topic.partitions[0].created_in, topic.id));
            let mut untried: Vec<_> = places.filter(|place| Some(*place) > matching.tried_up_to).collect();
            untried.sort();
            let Some(regex) = untried.first().and_then(|_| compile(pattern).ok()) else { continue };
            // Matching gets its time however long the above took.
            let deadline = *deadline.get_or_insert_with(|| now() + TIME_PER_TURN);
            for place @ (_, id) in untried {
                let name = &image.topics[&id].name;
                matching.topics.extend((regex.is_match(name) && rights.may_see(name)).then_some(id));
                matching.tried_up_to = Some(place);
                if now() >= deadline {
                    return false;
                }
            }
        }
        true
    }
}

#[test]
fn patterns_read_as_in_java() {
    let matches = |pattern, name| compile(pattern).unwrap().is_match(name);
    assert!(
        matches(r"\Qa.b\E-\d+", "a.b-12")
            && matches(r"\p{L}+", "abc")
            && matches(r"a\Q.", "a.")
            && matches(r"a\\Q|b", "b")
    );
    assert!(!matches(r"\Qa.b\E", "a_b") && !matches("a", "ab") && compile("a)|(b").is_err() && compile("a\\").is_err());
}
