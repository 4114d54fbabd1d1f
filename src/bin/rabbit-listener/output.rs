//! Messages as a table or as JSON. Anyone who can publish chooses their text, so none of it
//! reaches the terminal as a control character.

use std::{fmt::Write, io, time::SystemTime};

use comfy_table::{ColumnConstraint, ContentArrangement, Table, presets};
use futures::{Stream, TryStreamExt};
use rabbit_listener::{Destination, Error, HeaderValue, Headers, Message, parked::ParkedMessage};
use serde_json::{Value, json};

use crate::Stop;

/// The most characters of an error and of a body that a table shows.
const ERROR_WIDTH: usize = 160;
const BODY_WIDTH: usize = 32;
/// A narrower terminal gets lines that it wraps by itself.
const NARROWEST: u16 = 100;
/// A long listing is printed as several tables, so that it is never all in memory.
const TABLE_ROWS: usize = 1000;

/// A message that has failed. Its id comes first in a table, and its error and body last.
pub(crate) trait Listed {
    /// The headings of the columns between those.
    const HEADINGS: &[&str];

    /// The text of those columns, which need not be inert.
    fn cells(&self) -> Vec<Option<String>>;
    /// An object of the JSON fields that only this kind of message has.
    fn fields(&self) -> Value;
    fn message(&self) -> &Message;
    fn destination(&self) -> Option<&Destination>;
    fn error(&self) -> Option<&str>;
}

impl Listed for ParkedMessage {
    const HEADINGS: &[&str] = &["FAILED AT", "TRIES", "ROUTE"];

    fn cells(&self) -> Vec<Option<String>> {
        vec![
            self.failed_at().and_then(time),
            self.attempts().map(|attempts| attempts.to_string()),
            Some(self.destination().routing_key().to_owned()),
        ]
    }

    fn fields(&self) -> Value {
        json!({ "failed_at": self.failed_at().and_then(time), "attempts": self.attempts() })
    }

    fn message(&self) -> &Message {
        self.message()
    }

    fn destination(&self) -> Option<&Destination> {
        Some(self.destination())
    }

    fn error(&self) -> Option<&str> {
        self.error()
    }
}

/// Prints the messages. If the listing fails, what came before that is still printed.
pub(crate) async fn list<T: Listed>(
    mut listing: impl Stream<Item = Result<T, Error>> + Unpin,
    json: bool,
    print: impl Fn(&str) -> io::Result<()>,
) -> Result<(), Stop> {
    let mut rows = Vec::new();
    loop {
        let next = listing.try_next().await;
        match &next {
            Ok(Some(message)) if json => print(&json_line(message))?,
            Ok(Some(message)) => rows.push(row(message)),
            _ => {}
        }
        let ended = !matches!(next, Ok(Some(_)));
        if rows.len() == TABLE_ROWS || (ended && !rows.is_empty()) {
            print(&table(T::HEADINGS, rows.drain(..)))?;
        }
        if next?.is_none() {
            return Ok(());
        }
    }
}

pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn row(listed: &impl Listed) -> Vec<String> {
    let message = listed.message();
    let bytes = |_| format!("({} bytes)", message.body().len());
    let mut row = vec![message.id().map(inert)];
    row.extend(listed.cells().iter().map(|cell| cell.as_deref().map(inert)));
    row.extend([
        listed.error().map(|error| excerpt(error, ERROR_WIDTH)),
        Some(str::from_utf8(message.body()).map_or_else(bytes, |body| excerpt(body, BODY_WIDTH))),
    ]);
    row.into_iter().map(|cell| cell.unwrap_or_else(|| "-".to_owned())).collect()
}

fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header([&["ID"], headings, &["ERROR", "BODY"]].concat()).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    if let Some((_, width)) =
        console::Term::stdout().size_checked().filter(|(_, width)| *width >= NARROWEST)
    {
        // An id must stay whole, to be copied.
        table.set_constraints([ColumnConstraint::ContentWidth; 3]);
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
    }
    table.trim_fmt()
}

fn json_line(listed: &impl Listed) -> String {
    let (message, destination) = (listed.message(), listed.destination());
    let mut object = json!({
        "id": message.id(),
        "error": listed.error(),
        "exchange": destination.map(Destination::exchange_name),
        "routing_key": destination.map(Destination::routing_key),
        "type": message.message_type(),
        "correlation_id": message.correlation_id(),
        "content_type": message.content_type(),
        "content_encoding": message.content_encoding(),
        "headers": object(message.headers()),
        "body": text_or_hex(message.body()),
    });
    if let (Value::Object(object), Value::Object(fields)) = (&mut object, listed.fields()) {
        object.extend(fields);
    }
    inert_json(&object)
}

/// JSON on one line. By itself it would escape only the ASCII controls.
pub(crate) fn inert_json(value: &Value) -> String {
    let mut line = String::new();
    for character in value.to_string().chars() {
        if is_plain(character) {
            line.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(line, "\\u{unit:04x}");
            }
        }
    }
    line
}

pub(crate) fn object(headers: &Headers) -> Value {
    headers.iter().map(|(name, header)| (name, value(header))).collect()
}

fn value(header: &HeaderValue) -> Value {
    match header {
        HeaderValue::Bool(flag) => (*flag).into(),
        HeaderValue::Timestamp(_) => header.as_time().and_then(time).into(),
        HeaderValue::Array(items) => items.iter().map(value).collect(),
        HeaderValue::Table(table) => object(table),
        _ => {
            let number = header.as_i64().map(Value::from).or(header.as_f64().map(Value::from));
            number.or_else(|| header.as_bytes().map(text_or_hex)).into()
        }
    }
}

fn text_or_hex(bytes: &[u8]) -> Value {
    let hex = |_| json!({ "hex": format!("{:x}", bytes::Bytes::copy_from_slice(bytes)) });
    str::from_utf8(bytes).map_or_else(hex, Value::from)
}

/// `None` for a year of more than four digits.
fn time(time: SystemTime) -> Option<String> {
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_seconds(time)).ok().map(|()| text)
}

fn excerpt(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => inert(&text[..end]) + "…",
        None => inert(text),
    }
}

/// Shows controls, direction overrides and other invisible characters as escapes.
pub(crate) fn inert(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        if is_plain(character) {
            shown.push(character);
        } else {
            shown.extend(character.escape_debug());
        }
    }
    shown
}

pub(crate) fn is_plain(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    // The standard library knows what is printable. It escapes a combining mark only at the start.
    format!("a{character}").escape_debug().count() == 2
}
