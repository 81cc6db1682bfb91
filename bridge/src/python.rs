//! Formats values as Python does, because chat templates are written and tested against Jinja2.

use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Value, ValueKind};
use minijinja::{Error, ErrorKind};

use crate::template::check_length;

/// Python's `repr` of a float; `None` for any other value.
fn float(value: &Value) -> Option<String> {
    if !value.is_number() || value.is_integer() {
        return None;
    }
    // Rust switches to exponent notation at the same magnitudes, but omits the exponent's sign and padding.
    let text = format!("{:?}", f64::try_from(value.clone()).ok()?);
    Some(match text.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?),
        None => text,
    })
}

/// A float in Python's exponent notation. minijinja's `~` operator has no hook, but an object can format
/// itself.
pub struct SpelledFloat(String);

impl fmt::Debug for SpelledFloat {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl Object for SpelledFloat {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

pub fn is_spelled_float(value: &Value) -> bool {
    value.downcast_object_ref::<SpelledFloat>().is_some()
}

/// A template's view of parsed JSON.
pub fn from_json(json: serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match json {
        Json::Null => Value::from(()),
        Json::Bool(truth) => Value::from(truth),
        Json::String(text) => Value::from(text),
        Json::Array(items) => Value::from(items.into_iter().map(from_json).collect::<Vec<_>>()),
        Json::Object(members) => {
            Value::from_pairs(members.into_iter().map(|(key, item)| (key, from_json(item))))
        }
        Json::Number(number) => {
            let value = number.as_i128().map_or_else(|| Value::from(number.as_f64()), Value::from);
            match float(&value) {
                Some(text) if text.contains('e') => Value::from_object(SpelledFloat(text)),
                _ => value,
            }
        }
    }
}

/// Python's `str` for the values that minijinja writes otherwise: floats, and containers that may hold them.
pub fn text(value: &Value) -> Option<String> {
    nested_text(value, 0)
}

fn nested_text(value: &Value, depth: usize) -> Option<String> {
    let repr = |item: &Value| nested_text(item, depth + 1).unwrap_or_else(|| format!("{item:?}"));
    match value.kind() {
        ValueKind::Seq if depth < 256 && !value.is_tuple() => {
            let items: Vec<String> = value.try_iter().ok()?.map(|item| repr(&item)).collect();
            Some(format!("[{}]", items.join(", ")))
        }
        ValueKind::Map if depth < 256 => {
            let pairs = value.as_object()?.try_iter_pairs()?;
            let items: Vec<String> =
                pairs.map(|(key, item)| format!("{}: {}", repr(&key), repr(&item))).collect();
            Some(format!("{{{}}}", items.join(", ")))
        }
        _ => float(value),
    }
}

struct Dumper {
    out: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl Dumper {
    fn string(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return self.out.push_str(&quoted);
        }
        for letter in quoted.chars() {
            // The caller uses Unicode noncharacters as escape marks, so they must not become \u escapes.
            if letter < '\x7F' || ('\u{FDD0}'..='\u{FDEF}').contains(&letter) {
                self.out.push(letter);
            } else {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    let _ = write!(self.out, "\\u{unit:04x}");
                }
            }
        }
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out.push_str(&indent.repeat(depth));
        }
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out.push_str(&self.item_separator);
            }
            // Indenting can make a deep value hundreds of times as long.
            check_length(self.out.len())?;
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string());
                self.out.push_str(&self.key_separator);
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.out.push_str("null"),
            ValueKind::Bool => self.out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => self.out.push_str(&float(value).unwrap_or_else(|| value.to_string())),
            ValueKind::Plain if is_spelled_float(value) => self.out.push_str(&value.to_string()),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable if depth < 256 => {
                self.container(value, depth)?
            }
            kind => {
                return Err(Error::new(ErrorKind::InvalidOperation, format!("cannot write {kind} as JSON")))
            }
        }
        Ok(())
    }
}

/// `json.dumps`, with the defaults that `transformers` gives its `tojson` filter.
pub fn to_json(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(256)),
        None => indent.to_string(),
    });
    let (item_separator, key_separator) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let mut dumper = Dumper {
        out: String::new(),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
    };
    dumper.value(value, 0)?;
    Ok(dumper.out)
}
