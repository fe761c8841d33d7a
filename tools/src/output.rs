//! One answer in two forms: tables for people, and JSON for scripts. A field's name is its column's.

use comfy_table::{Table, presets};
use indicatif::BinaryBytes;
use serde_json::Value;

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// Print JSON instead of tables
    #[arg(long, global = true)]
    pub json: bool,
}

impl Output {
    /// A list of objects is a table. An object is a line for each plain field, and a table for each such list.
    pub fn show(self, answer: &Value) {
        match answer {
            _ if self.json => say!("{answer}"),
            Value::Array(rows) if rows.is_empty() => remark!("There are none."),
            Value::Array(rows) => say!("{}", table(rows)),
            _ => say!("{}", sections(answer)),
        }
    }

    /// For a command whose answer people need only a sentence of.
    pub fn tell(self, answer: &Value, sentence: impl std::fmt::Display) {
        if self.json { say!("{answer}") } else { say!("{sentence}") }
    }
}

/// Names and settings are anyone's text, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
        .collect()
}

fn title(name: &str) -> String {
    name.trim_end_matches("_bytes").replace('_', " ")
}

fn cell(name: &str, value: &Value) -> String {
    let joined = |items: Vec<String>| if items.is_empty() { "-".into() } else { items.join(",") };
    match value {
        Value::Null => "-".into(),
        Value::Bool(is_so) => if *is_so { "yes" } else { "no" }.into(),
        Value::Number(number) if name.ends_with("_bytes") => BinaryBytes(number.as_u64().unwrap_or(0)).to_string(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => printable(text),
        Value::Array(items) => joined(items.iter().map(|item| cell(name, item)).collect()),
        Value::Object(fields) => {
            joined(fields.iter().map(|(key, value)| format!("{}={}", printable(key), cell("", value))).collect())
        }
    }
}

fn table(rows: &[Value]) -> String {
    let (mut table, rows) = (Table::new(), rows.iter().filter_map(Value::as_object));
    table
        .load_preset(presets::NOTHING)
        .set_header(rows.clone().take(1).flat_map(|row| row.keys()).map(|name| title(name).to_uppercase()));
    table.add_rows(rows.map(|row| row.iter().map(|(name, value)| cell(name, value)).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

fn sections(answer: &Value) -> String {
    let (mut lines, mut tables) = (vec![], vec![]);
    for (name, value) in answer.as_object().into_iter().flatten() {
        match value.as_array() {
            Some(rows) if rows.is_empty() => {}
            Some(rows) if rows[0].is_object() => tables.push(table(rows)),
            _ => lines.push(format!("{}: {}", title(name), cell(name, value))),
        }
    }
    tables.splice(..0, (!lines.is_empty()).then(|| lines.join("\n")));
    tables.join("\n\n")
}

#[test]
fn text_stays_text_and_sizes_are_rounded() {
    let answer = serde_json::json!({"group": "a\n\u{1b}[2J", "none": [], "rows": [{"log_bytes": 2048, "isr": [1, 2], "lag": null}]});
    assert_eq!(sections(&answer), "group: a\\n\\u{1b}[2J\n\nLOG       ISR  LAG\n2.00 KiB  1,2  -");
}
