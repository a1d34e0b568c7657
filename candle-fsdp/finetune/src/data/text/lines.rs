//! JSON Lines, and the other ways in which tools save a list of objects.

use anyhow::{Result, anyhow, bail};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Map, Value};

pub type Object = Map<String, Value>;

/// Each object of a file, with the line that it starts in. The objects may follow each other, or be in one array.
pub fn objects(content: &str) -> Result<impl Iterator<Item = Result<(usize, Object)>>> {
    let (mut values, mut rest) = (Vec::<&RawValue>::new(), content);
    loop {
        // Files that were joined keep their byte-order marks.
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let mut stream = Deserializer::from_str(rest).into_iter();
        let Some(value) = stream.next() else { break };
        let line = || 1 + content[..content.len() - rest.len()].matches('\n').count();
        values.push(value.map_err(|error| not_json(line(), &error))?);
        rest = &rest[stream.byte_offset()..];
    }
    if let [only] = values[..]
        && only.get().starts_with('[')
    {
        values = serde_json::from_str(only.get())?;
    }
    let (mut line, mut counted) = (1, 0);
    Ok(values.into_iter().map(move |value| {
        let start = value.get().as_ptr().addr() - content.as_ptr().addr();
        line += content[std::mem::replace(&mut counted, start)..start].matches('\n').count();
        match serde_json::from_str(value.get()).map_err(|error| not_json(line, &error))? {
            Value::Object(object) => Ok((line, without_nulls(object))),
            _ => bail!("line {line} is not a JSON object; each line must be one"),
        }
    }))
}

/// Rewords `error` with the file's line numbers. Its own count from the value, which begins in line `start`.
fn not_json(start: usize, error: &serde_json::Error) -> anyhow::Error {
    let cause = error.to_string();
    let cause = match cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause) {
        cause if cause.contains("hex escape") => {
            "it has a lone surrogate, which is half of a character such as an emoji,"
        }
        cause => cause,
    };
    let later = if error.line() > 1 {
        format!(" of line {}", start + error.line() - 1)
    } else {
        String::new()
    };
    anyhow!("line {start} is not one JSON object: {cause} at column {}{later}", error.column())
}

/// Tables that are saved as JSON have a null for what a row lacks.
pub fn without_nulls(mut object: Object) -> Object {
    object.retain(|_, value| !value.is_null());
    object
}

/// Refuses a row that says how much it is preferred or weighs, since every row is learned alike.
pub fn check_is_plain(row: &Object) -> Result<()> {
    let is_preference = |(key, value): &(&String, &Value)| match key.as_str() {
        "chosen" | "rejected" | "preferred_output" | "non_preferred_output" | "kto_tag" => true,
        // A number beside a text is its class.
        "label" => {
            value.is_boolean() || (row.contains_key("messages") && (**value == 0 || **value == 1))
        }
        _ => false,
    };
    if let Some((key, _)) = row.iter().find(is_preference) {
        bail!(
            "its `{key}` is a preference label, and every row would be learned as a good one; keep those rows, and drop the label"
        );
    }
    if row.get("train") == Some(&Value::Bool(false))
        || row.get("weight").is_some_and(|weight| weight.is_number() && *weight != 1.)
    {
        bail!(
            "it has a `train` or a `weight` of its own, but only a message can be left out of the loss"
        );
    }
    Ok(())
}
