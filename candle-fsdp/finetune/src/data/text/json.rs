//! transformers' `tojson` filter, which is Python's `json.dumps`. Jinja's own would escape `<`, `>`, `&` and `'`.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::Formatter;

pub(super) fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    let is_on = |name| options.get::<Option<bool>>(name).map(|on| on == Some(true));
    let indent =
        options.get::<Option<minijinja::Value>>("indent")?.map(|indent| match indent.as_str() {
            Some(text) => Ok(text.to_owned()),
            None => u8::try_from(indent).map(|spaces| " ".repeat(spaces.into())),
        });
    let indent = indent.transpose()?;
    let usual = vec![if indent.is_some() { "," } else { ", " }.to_owned(), ": ".into()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or(usual);
    let separators =
        separators.try_into().map_err(|_| invalid("tojson takes two separators".into()))?;
    let python = Python {
        indent,
        separators,
        only_ascii: is_on("ensure_ascii")?,
        depth: 0,
        has_items: false,
    };
    let mut value = serde_json::to_value(value).map_err(|cause| invalid(cause.to_string()))?;
    if is_on("sort_keys")? {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut json = Vec::new();
    let mut writer = serde_json::Serializer::with_formatter(&mut json, python);
    value.serialize(&mut writer).map_err(|cause| invalid(cause.to_string()))?;
    String::from_utf8(json).map_err(|cause| invalid(cause.to_string()))
}

/// Formats JSON as Python's `json.dumps` does.
struct Python {
    indent: Option<String>,
    /// The separator between items, and the one after a key.
    separators: [String; 2],
    only_ascii: bool,
    depth: usize,
    /// Whether the innermost open list or object has any items.
    has_items: bool,
}

impl Python {
    fn open(&mut self, to: &mut (impl Write + ?Sized), bracket: char) -> io::Result<()> {
        (self.depth, self.has_items) = (self.depth + 1, false);
        write!(to, "{bracket}")
    }

    fn item(&mut self, to: &mut (impl Write + ?Sized), is_first: bool) -> io::Result<()> {
        self.has_items = true;
        write!(to, "{}{}", if is_first { "" } else { &self.separators[0] }, self.new_line())
    }

    fn close(&mut self, to: &mut (impl Write + ?Sized), bracket: char) -> io::Result<()> {
        self.depth -= 1;
        let had_items = std::mem::replace(&mut self.has_items, true);
        write!(to, "{}{bracket}", if had_items { self.new_line() } else { String::new() })
    }

    fn new_line(&self) -> String {
        self.indent
            .as_ref()
            .map_or(String::new(), |indent| format!("\n{}", indent.repeat(self.depth)))
    }
}

impl Formatter for Python {
    fn begin_array<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        self.open(to, '[')
    }

    fn begin_array_value<W: Write + ?Sized>(
        &mut self,
        to: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        self.item(to, is_first)
    }

    fn end_array<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        self.close(to, ']')
    }

    fn begin_object<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        self.open(to, '{')
    }

    fn begin_object_key<W: Write + ?Sized>(
        &mut self,
        to: &mut W,
        is_first: bool,
    ) -> io::Result<()> {
        self.item(to, is_first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        write!(to, "{}", self.separators[1])
    }

    fn end_object<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        self.close(to, '}')
    }

    fn write_f64<W: Write + ?Sized>(&mut self, to: &mut W, value: f64) -> io::Result<()> {
        // Rust's debug form turns to an exponent where Python does, but gives that no sign and no padding.
        let text = format!("{value:?}");
        match text
            .split_once('e')
            .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
        {
            Some((digits, power)) => write!(to, "{digits}e{power:+03}"),
            None => to.write_all(text.as_bytes()),
        }
    }

    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        to: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if !self.only_ascii {
            return to.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => to.write_all(&[byte]),
            _ => write!(to, "\\u{unit:04x}"),
        })
    }
}
