//! The columns that data sets have, and the sample that a row of each format stands for.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::message;
use crate::args::{Columns, FIELDS};
use crate::data::files::Object;
use crate::text_file::quoted;

/// The columns that say how much a row is preferred.
const PREFERENCES: [&str; 5] =
    ["chosen", "rejected", "preferred_output", "non_preferred_output", "kto_tag"];
/// The columns that are read besides the fields and the preferences.
const OTHERS: [&str; 4] = ["label", "train", "weight", "chat_template_kwargs"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Format {
    Messages,
    Text,
    ShareGpt,
    Completion,
    Alpaca,
}

pub enum Sample {
    Document(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// An object with `messages`, and perhaps `tools` and `chat_template_kwargs`.
    Conversation(Object),
}

impl Format {
    /// A row that fits several formats has the first of them.
    const ALL: [Self; 5] =
        [Self::Messages, Self::Text, Self::ShareGpt, Self::Completion, Self::Alpaca];

    fn needs(self) -> &'static [&'static str] {
        match self {
            Self::Messages => &["messages"],
            Self::Text => &["text"],
            Self::ShareGpt => &["conversations"],
            Self::Completion => &["prompt", "completion"],
            Self::Alpaca => &["instruction", "output"],
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Messages => "conversations",
            Self::Text => "text",
            Self::ShareGpt => "ShareGPT conversations",
            Self::Completion => "prompts and completions",
            Self::Alpaca => "Alpaca instructions",
        }
    }

    /// The format of a file whose first row this is. A format is preferred if the user has named one of its columns.
    pub fn of(row: &Object, columns: &Columns) -> Result<Self> {
        let is_named = |format: &Self| format.needs().iter().any(|field| columns.maps(field));
        let any_is_named = Self::ALL.iter().any(is_named);
        let tried = Self::ALL.into_iter().filter(|format| !any_is_named || is_named(format));
        tried.clone().find(|format| format.fits(row, columns)).with_context(|| {
            let needs = tried.map(|format| {
                let names = format.needs().iter().map(|field| quoted(columns.of(field)));
                Vec::from_iter(names).join(" and ")
            });
            format!(
                "{}, but it needs a value in {}. --columns names other columns, as in --columns text=body or \
                 --columns instruction=question,output=answer",
                list(row),
                Vec::from_iter(needs).join(", or in ")
            )
        })
    }

    fn fits(self, row: &Object, columns: &Columns) -> bool {
        let has = |field: &&str| row.get(columns.of(field)).is_some_and(|value| !value.is_null());
        self.needs().iter().all(has)
    }

    /// The fields for which `row` has a value, and this format no place.
    fn unused<'a>(
        self,
        row: &'a Object,
        columns: &'a Columns,
    ) -> impl Iterator<Item = &'static str> {
        let value = |field| row.get(columns.of(field)).unwrap_or(&Value::Null);
        let optional: &[_] = match self {
            Self::Text => &[],
            Self::Completion if self.needs().iter().all(|field| value(field).is_string()) => &[],
            Self::Alpaca => &["system", "tools", "input", "history"],
            _ => &["system", "tools"],
        };
        let is_empty = |value: &Value| value.is_null() || *value == "" || *value == json!([]);
        FIELDS.into_iter().filter(move |field| {
            !["role", "content"].iter().chain(self.needs()).chain(optional).any(|own| own == field)
                && !is_empty(value(field))
        })
    }

    /// Warnings about the first row of a file.
    pub fn doubts(self, row: &Object, columns: &Columns) -> Vec<String> {
        let mut doubts = Vec::from_iter(self.doubt_of_text(row, columns));
        let context = self.unused(row, columns).find(|field| ["system", "tools"].contains(field));
        if let (Self::Completion, Some(field)) = (self, context) {
            let [prompt, completion] = ["prompt", "completion"].map(|field| columns.of(field));
            doubts.push(format!(
                "its `{field}` is not used, as a prompt that is a string gets no chat template. For that, give \
                 --columns instruction={prompt},output={completion}"
            ));
        }
        if self == Self::Messages
            && !columns.maps("system")
            && row.get("system").and_then(Value::as_str).is_some_and(|text| !text.is_empty())
            && row[columns.of("messages")][0]["role"] != "system"
        {
            doubts.push("its column `system` is used only with --columns system=system".into());
        }
        doubts
    }

    /// A warning if a row is learned whole as a text, though its other columns would tell prompt from answer.
    fn doubt_of_text(self, row: &Object, columns: &Columns) -> Option<String> {
        let is_guess = self == Self::Text && !columns.maps("text");
        let others = Self::ALL.into_iter().filter(|other| is_guess && *other != self);
        let other = others.into_iter().find(|other| other.fits(row, columns))?;
        Some(format!(
            "all of its `text` is learned, though it also has {name}. To learn only their answers, give \
             --columns {field}={field}; to keep the text, --columns text=text",
            name = other.name(),
            field = other.needs()[0],
        ))
    }

    pub fn sample(self, row: Object, columns: &Columns) -> Result<Sample> {
        if self != Self::Messages && !self.fits(&row, columns) {
            let needs = Vec::from_iter(self.needs().iter().map(|field| quoted(columns.of(field))));
            let (needs, name) = (needs.join(" and "), self.name());
            bail!("{}, but it needs a value in {needs}, as the file is one of {name}", list(&row));
        }
        if let Some(field) = self.unused(&row, columns).find(|field| columns.maps(field)) {
            bail!("--columns names its `{field}`, which has no place in a file of {}", self.name());
        }
        let mut row = renamed(row, columns);
        check_is_plain(&row)?;
        let mut messages = match self {
            Self::Text => {
                ensure!(
                    columns.maps("text") || !row.contains_key("messages"),
                    "it is a conversation, but those before it are documents"
                );
                return Ok(Sample::Document(string(&mut row, "text")?));
            }
            Self::Completion if row["prompt"].is_string() && row["completion"].is_string() => {
                let (prompt, completion) =
                    (string(&mut row, "prompt")?, string(&mut row, "completion")?);
                return Ok(Sample::Completion { prompt, completion });
            }
            Self::Messages => turns(&mut row, "messages", columns)?,
            Self::ShareGpt => turns(&mut row, "conversations", columns)?,
            Self::Completion => prompted(&mut row, columns)?,
            Self::Alpaca => instructed(&mut row)?,
        };
        // Beside `messages` the system message is among them, and a column of that name is something else.
        if self != Self::Messages || columns.maps("system") {
            let system = string(&mut row, "system")?;
            let has_one = messages.first().is_some_and(|first| first["role"] == "system");
            if !system.is_empty() && !has_one {
                messages.insert(0, said("system", system));
            }
        }
        row.insert("messages".into(), messages.into());
        Ok(Sample::Conversation(row))
    }
}

/// Whether any format has a use for this column.
pub fn is_read(column: &str, columns: &Columns) -> bool {
    let mut known = FIELDS.iter().map(|field| columns.of(field)).chain(PREFERENCES).chain(OTHERS);
    known.any(|known| known == column)
}

fn list(row: &Object) -> String {
    let name = |(key, value): (&String, &Value)| match value.is_null() && FIELDS.contains(&&**key) {
        true => format!("{} (null)", quoted(key)),
        false => quoted(key),
    };
    match row.is_empty() {
        true => "it has no columns".into(),
        false => format!("its columns are {}", Vec::from_iter(row.iter().map(name)).join(", ")),
    }
}

/// The row with each column under the name of its field, and without nulls.
fn renamed(mut row: Object, columns: &Columns) -> Object {
    // To train on the chosen answers is to make no use of the rejected ones.
    if columns.of_rows().any(|(_, column)| column == "chosen") {
        row.shift_remove("rejected");
    }
    let moved = Vec::from_iter(
        columns.of_rows().map(|(field, column)| (field.to_owned(), row.shift_remove(column))),
    );
    row.extend(moved.into_iter().map(|(field, value)| (field, value.unwrap_or_default())));
    row.retain(|_, value| !value.is_null());
    row
}

/// Takes a string out of the row. One that is missing is empty.
fn string(row: &mut Object, field: &str) -> Result<String> {
    match row.shift_remove(field) {
        Some(Value::String(text)) => Ok(text),
        Some(other) => bail!("`{field}` must be a string, and is {}", quoted(&other.to_string())),
        None => Ok(String::new()),
    }
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn turns(row: &mut Object, field: &str, columns: &Columns) -> Result<Vec<Value>> {
    let Some(Value::Array(turns)) = message::take(row, field)? else {
        bail!(
            "`{field}` must be a list of messages in every row, as the file is one of conversations"
        );
    };
    let is_sharegpt = field == "conversations";
    let turns = (1..).zip(turns).map(|(number, turn)| {
        message::respelled(turn, columns, is_sharegpt).with_context(|| format!("message {number}"))
    });
    turns.collect()
}

/// A prompt and a completion of which at least one is a list of messages. Only the completion is learned.
fn prompted(row: &mut Object, columns: &Columns) -> Result<Vec<Value>> {
    let mut part = |field: &str, role: &str| match row[field].is_string() {
        true => Ok(vec![said(role, string(row, field)?)]),
        false => turns(row, field, columns),
    };
    let (mut prompt, completion) = (part("prompt", "user")?, part("completion", "assistant")?);
    for answer in prompt.iter_mut().filter(|message| message["role"] == "assistant") {
        answer["train"] = false.into();
    }
    Ok([prompt, completion].concat())
}

/// Alpaca's instruction and input are one turn of the user, after any earlier pairs of turns.
fn instructed(row: &mut Object) -> Result<Vec<Value>> {
    let history = message::take_list(row, "history")?.map(serde_json::from_value);
    let history =
        history.transpose().ok().context("`history` must be a list of pairs of strings")?;
    let mut pairs: Vec<(String, String)> = history.unwrap_or_default();
    let mut asked = vec![string(row, "instruction")?, string(row, "input")?];
    asked.retain(|part| !part.is_empty());
    pairs.push((asked.join("\n"), string(row, "output")?));
    let turns = |(question, answer)| [said("user", question), said("assistant", answer)];
    Ok(pairs.into_iter().flat_map(turns).collect())
}

/// Refuses a row that says how much it is preferred or weighs, since every row is learned alike.
fn check_is_plain(row: &Object) -> Result<()> {
    let has_answer = ["messages", "conversations", "completion"].map(|key| row.contains_key(key));
    let is_preference = |(key, value): &(&String, &Value)| match key.as_str() {
        // A number beside a text is its class.
        "label" if row.contains_key("text") && !row.contains_key("messages") => value.is_boolean(),
        "label" => {
            value.is_boolean() || (has_answer.contains(&true) && (**value == 0 || **value == 1))
        }
        key => PREFERENCES.contains(&key),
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
