//! Any message as a tree of fields. The protocol library has no reflection, so the tree is read from `Debug` output.

use std::fmt::Debug;

use serde_json::{Map, Value};

pub fn of(message: &impl Debug) -> Value {
    Parser { rest: &format!("{message:?}") }.value()
}

/// One short line, without quotes.
pub fn show(value: &Value) -> String {
    match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(show).collect::<Vec<_>>().join(" ")),
        Value::Object(fields) => {
            let telling = fields.iter().filter(|(name, value)| *name != "throttle_time_ms" || **value != 0);
            let fields: Vec<_> = telling.map(|(name, value)| format!("{name}={}", show(value))).collect();
            format!("{{{}}}", fields.join(" "))
        }
        other => other.to_string(),
    }
}

/// The bytes that a byte string in a tree stands for.
pub fn unescape(escaped: &str) -> Vec<u8> {
    let (mut input, mut output) = (escaped.bytes(), vec![]);
    while let Some(byte) = input.next() {
        output.push(match (byte == b'\\').then(|| input.next()).flatten() {
            None => byte,
            Some(b'0') => 0,
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            Some(b't') => b'\t',
            Some(b'x') => {
                let digits = input.by_ref().take(2).filter_map(|digit| char::from(digit).to_digit(16));
                digits.fold(0, |byte, digit| byte << 4 | digit as u8)
            }
            Some(quoted) => quoted,
        });
    }
    output
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn value(&mut self) -> Value {
        if self.skip("\"") || self.skip("b\"") {
            return self.quoted().into();
        }
        if self.skip("[") {
            return std::iter::from_fn(|| self.has_item("]").then(|| self.value())).collect();
        }
        let word = self.word();
        if self.skip("{") {
            return self.fields().into();
        }
        if self.skip("(") {
            let inner = self.value();
            self.skip(")");
            return inner;
        }
        match word {
            "" => panic!("cannot read a value from {:?}", self.rest),
            "None" => Value::Null,
            "true" | "false" => (word == "true").into(),
            _ => word.parse::<i64>().map_or_else(|_| word.into(), Value::from),
        }
    }

    fn fields(&mut self) -> Map<String, Value> {
        let mut fields = Map::new();
        while self.has_item("}") {
            let name = show(&self.value());
            self.skip(":");
            let value = self.value();
            if name != "unknown_tagged_fields" || value != Value::Object(Map::new()) {
                fields.insert(name, value);
            }
        }
        fields
    }

    fn has_item(&mut self, closing: &str) -> bool {
        self.skip(",");
        !self.skip(closing)
    }

    fn skip(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self) -> &'a str {
        let end = self.rest.find(|letter: char| !letter.is_alphanumeric() && !"_-.".contains(letter));
        self.take(end.unwrap_or(self.rest.len()))
    }

    /// Leaves escapes as they are.
    fn quoted(&mut self) -> &'a str {
        let mut end = 0;
        while self.rest.as_bytes()[end] != b'"' {
            end += if self.rest.as_bytes()[end] == b'\\' { 2 } else { 1 };
        }
        &self.take(end + 1)[..end]
    }

    fn take(&mut self, length: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }
}

#[test]
fn every_byte_survives_the_tree() {
    let bytes: bytes::Bytes = (0..=255).collect();
    assert_eq!(unescape(of(&[Some(&bytes)])[0].as_str().unwrap()), bytes);
}
