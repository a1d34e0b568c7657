//! Conversations, of which only the assistant's answers are learned.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_fsdp::nn::loss::IGNORED;
use serde_json::Value;
use tokenizers::{Encoding, Tokenizer};

use super::lines::Object;
use super::message::{self, REASONING};
use super::template::{Inputs, Rendered, Template, TemplateFiles};
use super::{Row, Vocabulary};
use crate::text_file::quoted;

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

pub struct Conversations(Vec<Conversation>);

struct Conversation {
    messages: Vec<Object>,
    /// For each message, whether it is to be learned. `None` if the message does not say.
    marks: Vec<Option<bool>>,
    inputs: Inputs,
}

impl Conversations {
    pub(super) fn new(objects: impl Iterator<Item = Result<(usize, Object)>>) -> Result<Self> {
        let conversations = objects.map(|object| {
            let (line, object) = object?;
            Conversation::new(line, object).with_context(|| format!("line {line}"))
        });
        conversations.collect::<Result<_>>().map(Self)
    }

    /// Renders and tokenises the conversations. A row is cut at `seq_len`. Without a `seq_len`, a row of more
    /// than `model_limit` tokens is refused. The special tokens that end answers are added to `turn_ends`.
    pub fn rows(
        &self,
        templates: &TemplateFiles,
        vocabulary: &Vocabulary,
        (seq_len, model_limit): (Option<usize>, usize),
        turn_ends: &mut BTreeSet<u32>,
    ) -> Result<Vec<Row>> {
        let (mut templates, tokenizer) = (templates.compile(vocabulary)?, &vocabulary.tokenizer);
        let mut special = tokenizer.get_added_tokens_decoder();
        special.retain(|_, token| token.special);
        let (mut rows, mut cut_lines, mut dropped) = (Vec::new(), Vec::new(), 0);
        for conversation in &self.0 {
            let (line, template) =
                (conversation.inputs.line, templates.for_inputs(&conversation.inputs));
            let rendered = conversation.render(template, tokenizer, seq_len.unwrap_or(model_limit));
            for rendered in rendered.with_context(|| format!("line {line}"))? {
                let encoding = encode(&rendered.text, tokenizer)?;
                let mut row = label(&rendered, &encoding);
                ensure!(row.counted() > 0, "line {line} has an answer of no tokens");
                turn_ends.extend(
                    last_tokens(&rendered, &encoding).filter(|id| special.contains_key(id)),
                );
                match (row.ids.len(), seq_len) {
                    (len, Some(most)) if len > most => {
                        row = Row::new(row.ids[..most].into(), row.labels[..most].into());
                        cut_lines.push(line);
                    }
                    (len, None) if len > model_limit => bail!(
                        "line {line} has {len} tokens or more, but the model takes {model_limit}; --seq-len cuts conversations"
                    ),
                    _ => {}
                }
                match row.counted() {
                    0 => dropped += 1,
                    _ => rows.push(row),
                }
            }
        }
        if let Some(first) = cut_lines.first() {
            candle_fsdp::warn!(
                "--seq-len cuts {} conversation(s), the first in line {first}; {dropped} of them keep no answer and are left out",
                cut_lines.len()
            );
        }
        Ok(rows)
    }
}

impl Conversation {
    fn new(line: usize, mut object: Object) -> Result<Self> {
        let bytes = serde_json::to_string(&object)?.len();
        let Some(Value::Array(messages)) = message::take(&mut object, "messages")? else {
            bail!(
                "`messages` must be a list of messages in every line, as the file is one of conversations"
            );
        };
        let messages = (1..).zip(messages).map(|(number, message)| {
            message::checked(message).with_context(|| format!("message {number}"))
        });
        let (messages, marks) = messages.collect::<Result<_>>()?;
        let tools = message::take_list(&mut object, "tools")?;
        let variables = match message::take(&mut object, "chat_template_kwargs")? {
            Some(Value::Object(variables)) => super::lines::without_nulls(variables),
            Some(_) => bail!("`chat_template_kwargs` must be an object"),
            None => Object::new(),
        };
        Ok(Self { messages, marks, inputs: Inputs { tools, variables, line, bytes } })
    }

    /// Answers that start after `limit` tokens may be left out.
    fn render(
        &self,
        template: &mut Template,
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<Vec<Rendered>> {
        self.check_is_known_to(template)?;
        let mut render = |messages: &[Object]| match template.marks_answers {
            true => self.as_marked(messages, template).map(|row| vec![row]),
            false => self.answer_by_answer(messages, template, tokenizer, limit),
        };
        let parsed =
            Vec::from_iter(self.messages.iter().cloned().map(message::with_parsed_arguments));
        // A few templates, such as DeepSeek's, add the arguments to a string, and fail on an object.
        let rows = match render(&parsed) {
            Err(first) if parsed != self.messages => render(&self.messages).or(Err(first)),
            rows => rows,
        }?;
        ensure!(
            rows.iter().any(|row| !row.answers.is_empty()),
            "it has no answer to learn, which is a message of the role `assistant` after another"
        );
        Ok(rows)
    }

    /// Refuses roles and fields that the template does not know, since it would drop them in silence.
    fn check_is_known_to(&self, template: &Template) -> Result<()> {
        let quotes = |word: &str| {
            ['"', '\'']
                .iter()
                .any(|quote| template.source.contains(&format!("{quote}{word}{quote}")))
        };
        let reads = |field: &&str| quotes(field) || template.source.contains(&format!(".{field}"));
        ensure!(
            self.inputs.tools.is_none() || template.reads_tools,
            "it has `tools`, which the chat template does not use"
        );
        for ((number, message), mark) in (1..).zip(&self.messages).zip(&self.marks) {
            let role = message["role"].as_str().unwrap_or_default();
            ensure!(
                ROLES.contains(&role) || quotes(role),
                "message {number} has the role {}, which is none of {ROLES:?} and is not in the chat template",
                quoted(role)
            );
            ensure!(
                !message.contains_key("tool_calls") || template.source.contains("tool_calls"),
                "message {number} has `tool_calls`, which the chat template does not use"
            );
            ensure!(
                message.get(REASONING[0]).is_none_or(|text| text == "")
                    || REASONING.iter().any(reads),
                "message {number} has reasoning, which the chat template does not use; put it in the `content`, or drop it"
            );
            // A `weight` of 1 is what tools write for every message.
            ensure!(
                role == "assistant" || *mark != Some(true) || message.contains_key("weight"),
                "message {number} is marked to be learned, but only those of the role `assistant` are"
            );
        }
        Ok(())
    }

    /// The answers that the template marks, less those of the messages that are not to be learned.
    fn as_marked(&self, messages: &[Object], template: &mut Template) -> Result<Rendered> {
        let mut row = template.render(messages, &self.inputs, false)?;
        let answers =
            messages.iter().zip(&self.marks).filter(|(message, _)| message["role"] == "assistant");
        let learned = Vec::from_iter(answers.map(|(_, mark)| *mark != Some(false)));
        if learned.contains(&false) {
            ensure!(
                learned.len() == row.answers.len(),
                "one of its answers is not to be learned, but the chat template marks {} part(s) for {} answer(s)",
                row.answers.len(),
                learned.len()
            );
            let mut learned = learned.into_iter();
            row.answers.retain(|_| learned.next() == Some(true));
        }
        Ok(row)
    }

    /// An answer is what its message adds to the prompt that asks for it. Where the template rewrites
    /// earlier turns, as Qwen3's drops their reasoning, a new row begins, so each answer is learned
    /// after the text that it would be generated from.
    fn answer_by_answer(
        &self,
        messages: &[Object],
        template: &mut Template,
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<Vec<Rendered>> {
        // Tokens are counted only each time the prompt has doubled.
        let (mut rows, mut next_count) = (Vec::<Rendered>::new(), limit);
        for (at, message) in messages.iter().enumerate().skip(1) {
            if message["role"] != "assistant" || self.marks[at] == Some(false) {
                continue;
            }
            let prompt = template.render(&messages[..at], &self.inputs, true)?.text;
            let text = template.render(&messages[..=at], &self.inputs, false)?.text;
            if !text.starts_with(&prompt) {
                bail!(
                    "the chat template does not write message {} after the prompt for it, {}",
                    at + 1,
                    advice(&prompt)
                );
            }
            let earlier = rows.pop_if(|row| text.starts_with(&row.text));
            let mut answers = earlier.unwrap_or_default().answers;
            answers.push(prompt.len()..text.len());
            rows.push(Rendered { text, answers });
            if prompt.len() > next_count {
                if encode(&prompt, tokenizer)?.len() > limit {
                    break;
                }
                next_count = 2 * prompt.len();
            }
        }
        Ok(rows)
    }
}

fn advice(prompt: &str) -> &'static str {
    match prompt.trim_end().ends_with("<think>") {
        true => {
            "which ends in <think>: it drops the reasoning of answers, as DeepSeek-R1's does. Give a --chat-template that keeps it"
        }
        false => {
            "so the answer cannot be found; mark it with {% generation %} in a --chat-template"
        }
    }
}

/// Adds no special tokens, since the template has written them.
fn encode(text: &str, tokenizer: &Tokenizer) -> Result<Encoding> {
    tokenizer.encode(text, false).map_err(|cause| anyhow!(cause))
}

/// A token counts if any of it lies in an answer.
fn label(Rendered { answers, .. }: &Rendered, encoding: &Encoding) -> Row {
    let ids: Vec<i64> = encoding.get_ids().iter().map(|id| i64::from(*id)).collect();
    let labels = ids.iter().zip(encoding.get_offsets()).map(|(id, (start, end))| {
        let next = answers.get(answers.partition_point(|answer| answer.end <= *start));
        if next.is_some_and(|answer| answer.start < *end) { *id } else { IGNORED }
    });
    let labels = labels.collect();
    Row::new(ids, labels)
}

/// The last token of each answer, not counting trailing whitespace.
fn last_tokens(rendered: &Rendered, encoding: &Encoding) -> impl Iterator<Item = u32> {
    rendered.answers.iter().filter_map(|answer| {
        let end = rendered.text[..answer.end].trim_end().len();
        let after = encoding.get_offsets().partition_point(|(start, _)| *start < end);
        Some(encoding.get_ids()[after.checked_sub(1)?]).filter(|_| end > answer.start)
    })
}
