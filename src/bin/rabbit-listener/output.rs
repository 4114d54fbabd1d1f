//! Parked messages as a table or as JSON. Anyone who can publish chooses their text, so none of it
//! reaches the terminal as a control character.

use std::{fmt::Write, time::SystemTime};

use comfy_table::{ColumnConstraint, ContentArrangement, Table, presets};
use rabbit_listener::{HeaderValue, Headers, parked::ParkedMessage};
use serde_json::{Value, json};

/// The most characters of an error and of a body that a table shows.
const ERROR_WIDTH: usize = 160;
const BODY_WIDTH: usize = 32;
/// A narrower terminal gets lines that it wraps by itself.
const NARROWEST: u16 = 100;

pub(crate) type Row = [String; 6];

pub(crate) fn row(parked: &ParkedMessage) -> Row {
    let message = parked.message();
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let bytes = |_| format!("({} bytes)", message.body().len());
    [
        or_dash(message.id().map(inert)),
        or_dash(parked.failed_at().and_then(time)),
        or_dash(parked.attempts().map(|attempts| attempts.to_string())),
        inert(parked.destination().routing_key()),
        or_dash(parked.error().map(|error| excerpt(error, ERROR_WIDTH))),
        str::from_utf8(message.body()).map_or_else(bytes, |body| excerpt(body, BODY_WIDTH)),
    ]
}

pub(crate) fn table(rows: impl IntoIterator<Item = Row>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(["ID", "FAILED AT", "TRIES", "KEY", "ERROR", "BODY"]).add_rows(rows);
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

pub(crate) fn json_line(parked: &ParkedMessage) -> String {
    let (message, destination) = (parked.message(), parked.destination());
    let object = json!({
        "id": message.id(),
        "failed_at": parked.failed_at().and_then(time),
        "attempts": parked.attempts(),
        "error": parked.error(),
        "exchange": destination.exchange_name(),
        "routing_key": destination.routing_key(),
        "type": message.message_type(),
        "correlation_id": message.correlation_id(),
        "content_type": message.content_type(),
        "content_encoding": message.content_encoding(),
        "headers": object(message.headers()),
        "body": text_or_hex(message.body()),
    });
    // JSON itself escapes only the ASCII controls.
    let mut line = String::new();
    for character in object.to_string().chars() {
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

fn object(headers: &Headers) -> Value {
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

fn is_plain(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    // The standard library knows what is printable. It escapes a combining mark only at the start.
    format!("a{character}").escape_debug().count() == 2
}
