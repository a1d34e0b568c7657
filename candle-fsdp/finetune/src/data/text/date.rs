//! `strftime_now`, for the chat templates that cannot do without it.

use minijinja::{Error, ErrorKind};

/// Each code of `strftime`, at midnight on a fixed day. With the real date the data would change from day to
/// day, and a run could not be resumed.
const CODES: [(&str, &str); 16] = [
    ("Y", "2026"),
    ("y", "26"),
    ("B", "January"),
    ("b", "Jan"),
    ("m", "01"),
    ("-m", "1"),
    ("d", "15"),
    ("-d", "15"),
    ("e", "15"),
    ("A", "Thursday"),
    ("a", "Thu"),
    ("F", "2026-01-15"),
    ("H", "00"),
    ("M", "00"),
    ("S", "00"),
    ("%", "%"),
];

pub(super) fn strftime_now(format: &str) -> Result<String, Error> {
    let (mut text, mut rest) = (String::new(), format);
    while let Some((before, after)) = rest.split_once('%') {
        let Some((code, value)) = CODES.iter().find(|(code, _)| after.starts_with(code)) else {
            let cause = format!("`strftime_now` cannot write the format {format:?}");
            return Err(Error::new(ErrorKind::InvalidOperation, cause));
        };
        text.extend([before, value]);
        rest = &after[code.len()..];
    }
    Ok(text + rest)
}
