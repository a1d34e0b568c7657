//! JSON Lines, and the other ways in which tools save a list of objects, read one object at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::{Object, ROW_LIMIT, Record, check_size};
use crate::text_file::quoted;

/// A text of more bytes than this waits in a temporary file while the rest of its object is read.
const LONG: usize = 1 << 20;
/// The bytes of the longest escape, which is a surrogate pair.
const LONGEST_ESCAPE: usize = 12;

/// Calls `each` with the objects of a file. They may follow each other, or be in one array. `text` is the key
/// whose string may have any length.
pub fn read(
    chunks: impl Iterator<Item = Result<String>>,
    text: &str,
    mut each: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    let mut reader = Reader { chunks, buffer: String::new(), at: 0, line: 1 };
    if !reader.take('[')? {
        while reader.peek()?.is_some() {
            each(reader.record(text)?)?;
        }
        return Ok(());
    }
    let mut has_more = reader.peek()? != Some(']');
    while has_more {
        let record = reader.record(text)?;
        // The rows of an array may share a line, or have many, so the next cannot be found after a broken one.
        if let Some(fault) = record.fault {
            return Err(fault.context(format!("line {}", record.number)));
        }
        each(record)?;
        // A comma after the last object is not JSON, but it can mean only one thing.
        has_more = reader.take(',')? && reader.peek()? != Some(']');
    }
    ensure!(reader.take(']')?, "line {} lacks the `,` or `]` of the file's array", reader.line);
    ensure!(reader.peek()?.is_none(), "line {} goes on after the file's array", reader.line);
    Ok(())
}

struct Reader<C> {
    chunks: C,
    buffer: String,
    /// Where the part of the buffer begins that has not been used, and the line of that place.
    at: usize,
    line: usize,
}

impl<C: Iterator<Item = Result<String>>> Reader<C> {
    fn rest(&self) -> &str {
        &self.buffer[self.at..]
    }

    fn advance(&mut self, bytes: usize) {
        self.line += self.rest()[..bytes].matches('\n').count();
        self.at += bytes;
    }

    /// Doubles what the buffer has left, so that a large object is parsed only a few times. Returns whether
    /// the file had more.
    fn fill(&mut self) -> Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.at));
        let before = self.buffer.len();
        while self.buffer.len() <= (2 * before).min(ROW_LIMIT).max(before) {
            let Some(chunk) = self.chunks.next() else { break };
            self.buffer += &chunk?;
        }
        Ok(self.buffer.len() > before)
    }

    /// The next character that is not blank.
    fn peek(&mut self) -> Result<Option<char>> {
        loop {
            // Files that were joined keep their byte-order marks.
            let rest =
                self.rest().trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            self.advance(self.rest().len() - rest.len());
            if !self.rest().is_empty() || !self.fill()? {
                return Ok(self.rest().chars().next());
            }
        }
    }

    fn take(&mut self, wanted: char) -> Result<bool> {
        let is_next = self.peek()? == Some(wanted);
        self.advance(usize::from(is_next));
        Ok(is_next)
    }

    fn record(&mut self, text: &str) -> Result<Record> {
        let (first, line) = (self.peek()?, self.line);
        ensure!(first.is_some(), "the file ends within its array, in line {line}");
        if first != Some('{') {
            let start = quoted(self.rest().lines().next().unwrap_or_default());
            return self.skip_line(anyhow!("it is not a JSON object, but begins {start}"));
        }
        let mut long_text = None;
        let bytes = loop {
            // Half a number would be an error of syntax, and not one that asks for more.
            let rest = self.rest().trim_end_matches(['-', '+', '.', 'e', 'E']);
            let error = match Deserializer::from_str(rest).into_iter::<&RawValue>().next() {
                Some(Ok(object)) => break object.get().len(),
                Some(Err(error)) if error.is_eof() => error,
                Some(Err(error)) => return self.skip_line(not_json(line, &error)),
                None => bail!("line {line} is empty"),
            };
            if let Some(start) = self.long_string(text) {
                long_text = Some(self.set_aside(start).with_context(|| format!("line {line}"))?);
                continue;
            }
            check_size(self.rest().len(), &format!("line {line}"))?;
            if !self.fill()? {
                return self.skip_line(not_json(line, &error));
            }
        };
        let (columns, fault) = match serde_json::from_str(&self.rest()[..bytes]) {
            Ok(columns) => (columns, None),
            Err(error) => (Object::new(), Some(not_json(line, &error))),
        };
        self.advance(bytes);
        Ok(Record { number: line, bytes, columns, long_text, fault })
    }

    /// Passes over the rest of a line that has this `fault`, and the lines that go on with an indented object.
    fn skip_line(&mut self, fault: Error) -> Result<Record> {
        let (number, mut is_at_start) = (self.line, false);
        while !self.rest().is_empty() || self.fill()? {
            if is_at_start && !self.rest().starts_with([' ', '\t', '}', ']']) {
                break;
            }
            let end = self.rest().find('\n');
            is_at_start = end.is_some();
            self.advance(end.map_or(self.rest().len(), |end| end + 1));
        }
        Ok(Record { number, bytes: 0, columns: Object::new(), long_text: None, fault: Some(fault) })
    }

    /// If the buffer ends within a long string, which is the object's own `key`: where its contents start.
    fn long_string(&self, key: &str) -> Option<usize> {
        let rest = Some(self.rest()).filter(|rest| rest.len() > LONG)?;
        let start = quotes(rest).next_back()? + 1;
        let closed: Object = serde_json::from_str(&format!("{}\"}}", &rest[..start])).ok()?;
        let is_last = closed.keys().next_back().is_some_and(|last| last == key);
        (is_last && rest.len() - start > LONG).then_some(start)
    }

    /// Moves the contents of the string that begins at `start` out of the buffer, and reads on to its end.
    fn set_aside(&mut self, start: usize) -> Result<LongString> {
        let mut file = tempfile::tempfile().context("cannot make a file for its long text")?;
        let mut left = self.buffer.split_off(self.at + start);
        loop {
            let end = quotes(&left).next();
            let mut cut = end.unwrap_or(left.len());
            // Only a cut within an escape keeps a good part from parsing.
            let earliest = if end.is_some() { cut } else { cut.saturating_sub(LONGEST_ESCAPE) };
            let part = loop {
                let part = left.get(..cut).map(|part| format!("\"{part}\""));
                match part.map(|part| serde_json::from_str::<Value>(&part).map(|_| part)) {
                    Some(Ok(part)) => break part,
                    Some(Err(error)) if cut <= earliest => bail!("its text has {}", cause(&error)),
                    _ => cut -= 1,
                }
            };
            writeln!(file, "{part}").context("cannot set its long text aside")?;
            left.drain(..cut);
            if end.is_some() {
                self.buffer += &left;
                file.rewind()?;
                return Ok(LongString(BufReader::new(file)));
            }
            left += &self.chunks.next().context("the file ends within its text")??;
        }
    }
}

/// Where the quotes are that no backslash escapes.
fn quotes(json: &str) -> impl DoubleEndedIterator<Item = usize> {
    let is_escaped = |at: usize| (at - json[..at].trim_end_matches('\\').len()) % 2 == 1;
    json.match_indices('"').map(|(at, _)| at).filter(move |at| !is_escaped(*at))
}

/// A temporary file with one part of a string in each line, as JSON.
pub struct LongString(BufReader<File>);

impl LongString {
    pub fn parts(self) -> impl Iterator<Item = Result<String>> {
        self.0.lines().map(|line| Ok(serde_json::from_str(&line?)?))
    }
}

fn cause(error: &serde_json::Error) -> String {
    let cause = error.to_string();
    match cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause) {
        cause if cause.contains("hex escape") => {
            "a lone surrogate, which is half of a character such as an emoji,".into()
        }
        "expected value" => "a value that JSON lacks, such as Python's NaN,".into(),
        cause => cause.into(),
    }
}

/// Rewords `error` with the file's line numbers. Its own count from the value, which begins in line `start`.
fn not_json(start: usize, error: &serde_json::Error) -> Error {
    let later = if error.line() > 1 {
        format!(" of line {}", start + error.line() - 1)
    } else {
        String::new()
    };
    let (cause, column) = (cause(error), error.column());
    anyhow!("it is not one JSON object: {cause} at column {column}{later}")
}
