//! One answer in two forms: tables for people, and JSON for scripts. A field's name is its column's.

use std::io::{self, BufWriter, Stdout, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use comfy_table::{Table, presets};
use indicatif::BinaryBytes;
use ringwake_wire::Offset;
use ringwake_wire::records::Record;
use serde_json::{Value, json};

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

/// Rows without number, printed a table at a time, or in JSON an object to a line.
pub struct Rows {
    output: Output,
    writer: BufWriter<Stdout>,
    held: Vec<Value>,
    held_bytes: usize,
}

impl Rows {
    pub fn new(output: Output) -> Self {
        Self { output, writer: BufWriter::new(io::stdout()), held: vec![], held_bytes: 0 }
    }

    pub fn push(&mut self, row: Value) -> io::Result<()> {
        const TABLE_BYTES: usize = 128 << 10;
        let text = row.to_string();
        if self.output.json {
            return writeln!(self.writer, "{text}");
        }
        self.held.push(row);
        self.held_bytes += text.len();
        if self.held_bytes >= TABLE_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.held_bytes) > 0 {
            writeln!(self.writer, "{}", table(&std::mem::take(&mut self.held)))?;
        }
        self.writer.flush()
    }
}

/// Names and settings are anyone's text, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
        .collect()
}

/// Text if it is UTF-8, and otherwise `{"base64": …}`.
fn json_bytes(bytes: Option<&[u8]>) -> Value {
    bytes.map_or(Value::Null, |bytes| {
        str::from_utf8(bytes).map_or_else(|_| json!({"base64": BASE64_STANDARD.encode(bytes)}), Value::from)
    })
}

pub fn record_json(partition: usize, offset: Offset, record: &Record<'_>, timestamp: i64) -> Value {
    let headers =
        record.headers().map(|(name, value)| json!({"name": json_bytes(Some(name)), "value": json_bytes(value)}));
    let (key, value, headers) = (json_bytes(record.key), json_bytes(record.value), Vec::from_iter(headers));
    json!({"partition": partition, "offset": offset, "timestamp": timestamp, "key": key, "value": value, "headers": headers})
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
    let answer =
        json!({"group": "a\n\u{1b}[2J", "none": [], "rows": [{"log_bytes": 2048, "isr": [1, 2], "lag": null}]});
    assert_eq!(sections(&answer), "group: a\\n\\u{1b}[2J\n\nLOG       ISR  LAG\n2.00 KiB  1,2  -");
}
