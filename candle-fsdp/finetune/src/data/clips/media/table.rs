//! A table of a dataset file, which remembers the keys that were asked for, so that the others can be named.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use toml::de::{DeTable, DeValue};

use crate::text_file::{line_at, quoted};

/// The largest number that any key takes.
const LARGEST: f64 = 65535.;

pub struct Table<'a> {
    keys: &'a DeTable<'a>,
    text: &'a str,
    /// Where a key that is missing here is looked for.
    defaults: Option<&'a Table<'a>>,
    asked: RefCell<BTreeSet<&'static str>>,
}

/// What a key takes: its description, and how to read it.
pub struct Kind<T>(pub &'static str, pub fn(&DeValue) -> Option<T>);

pub const SWITCH: Kind<bool> = Kind("true or false", |value| value.as_bool());
pub const TEXT: Kind<String> = Kind("a string", |value| value.as_str().map(Into::into));
pub const PATH: Kind<PathBuf> = Kind("a string", |value| value.as_str().map(Into::into));
pub const NUMBER: Kind<f64> = Kind("a number above 0 and up to 65535", number);
pub const COUNT: Kind<usize> = Kind("a whole number from 1 to 65535", count);
pub const COUNTS: Kind<Vec<usize>> =
    Kind("a list of whole numbers from 1 to 65535", |value| list(value, count));
pub const REPEATS: Kind<usize> = Kind("a whole number from 0 to 65535", |value| {
    count(value).or(value.as_integer().filter(|number| number.as_str() == "0").map(|_| 0))
});

pub fn number(value: &DeValue) -> Option<f64> {
    let number = match value {
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).ok()? as f64
        }
        DeValue::Float(number) => number.as_str().parse().ok()?,
        _ => return None,
    };
    (0. < number && number <= LARGEST).then_some(number)
}

pub fn count(value: &DeValue) -> Option<usize> {
    number(value).filter(|number| number.fract() == 0.).map(|number| number as usize)
}

/// A list that is not empty.
pub fn list<T>(value: &DeValue, item: fn(&DeValue) -> Option<T>) -> Option<Vec<T>> {
    let items = value.as_array().filter(|items| !items.is_empty())?;
    items.iter().map(|own| item(own.get_ref())).collect()
}

/// A width and a height, or the side of a square.
pub fn size(value: &DeValue) -> Option<[usize; 2]> {
    count(value).map(|side| [side; 2]).or_else(|| list(value, count)?.try_into().ok())
}

impl<'a> Table<'a> {
    pub fn new(keys: &'a DeTable<'a>, text: &'a str) -> Self {
        Self { keys, text, defaults: None, asked: RefCell::default() }
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.get(key).is_some()
    }

    pub fn get<T>(&self, key: &'static str, kind: Kind<T>) -> Result<Option<T>> {
        self.asked.borrow_mut().insert(key);
        let Some(value) = self.keys.get(key) else {
            return self.defaults.map_or(Ok(None), |defaults| defaults.get(key, kind));
        };
        // A default that is overridden has still been understood.
        self.defaults.inspect(|defaults| _ = defaults.asked.borrow_mut().insert(key));
        let read = kind.1(value.get_ref());
        read.map(Some)
            .with_context(|| format!("{}: `{key}` takes {}", self.line(value.span().start), kind.0))
    }

    pub fn require<T>(&self, key: &'static str, kind: Kind<T>) -> Result<T> {
        self.get(key, kind)?.with_context(|| format!("`{key}` is missing"))
    }

    /// The tables of `[key]` or of each `[[key]]`.
    pub fn tables(&self, key: &'static str, defaults: Option<&'a Self>) -> Result<Vec<Self>> {
        self.asked.borrow_mut().insert(key);
        let Some(value) = self.keys.get(key) else { return Ok(Vec::new()) };
        let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items);
        let table = |item: &'a toml::Spanned<DeValue<'a>>| {
            let keys = item.get_ref().as_table();
            let keys = keys.with_context(|| {
                format!("{}: `{key}` is not a table", self.line(item.span().start))
            })?;
            Ok(Self { defaults, ..Self::new(keys, self.text) })
        };
        items.iter().map(table).collect()
    }

    /// Warns of each key that was not asked for. Without the keys of control videos, something else would be
    /// learned, so those are refused.
    pub fn name_the_rest(&self, file: &Path) -> Result<()> {
        let asked = self.asked.borrow();
        let mut rest =
            Vec::from_iter(self.keys.keys().filter(|key| !asked.contains(&**key.get_ref())));
        rest.sort_by_key(|key| key.span().start);
        for key in rest {
            let (line, key) = (self.line(key.span().start), &**key.get_ref());
            let advice = match key {
                "control_directory" | "control_path" => {
                    bail!("{line}: `{key}` is for control videos, which are not implemented")
                }
                "batch_size" => "; give --batch-size",
                "cache_directory" => {
                    "; give --cache-dir, or give that folder as --data to train on its clips"
                }
                _ => "",
            };
            candle_fsdp::warn!("{}, {line}: {} is ignored{advice}", file.display(), quoted(key));
        }
        Ok(())
    }

    fn line(&self, offset: usize) -> String {
        format!("line {}", line_at(self.text.as_bytes(), offset))
    }
}
