//! Conversations, of which only the assistant's answers are learned.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tokenizers::{Encoding, Tokenizer};

use super::label::{encode, label};
use super::message::{self, REASONING};
use super::template::{Inputs, Rendered, Template, Templates};
use super::{Row, Vocabulary};
use crate::data::files::{Object, without_nulls};
use crate::text_file::quoted;

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

pub struct Conversation {
    messages: Vec<Object>,
    /// For each message, whether it is to be learned. `None` if the message does not say.
    marks: Vec<Option<bool>>,
    inputs: Inputs,
}

/// What a conversation is learned as.
#[derive(Default)]
pub struct Labelled {
    pub rows: Vec<Row>,
    /// The special tokens that end its answers.
    pub turn_ends: Vec<u32>,
    /// Its added tokens that are special, or that the template spells out.
    pub template_tokens: Vec<u32>,
}

impl Conversation {
    /// `line` and `bytes` are the place and the size of the `object` in its file.
    pub fn new(line: usize, bytes: usize, mut object: Object) -> Result<Self> {
        let Some(Value::Array(messages)) = message::take(&mut object, "messages")? else {
            bail!("it has no messages");
        };
        let messages = (1..).zip(messages).map(|(number, message)| {
            message::checked(message).with_context(|| format!("message {number}"))
        });
        let (messages, marks) = messages.collect::<Result<_>>()?;
        let tools = message::take_list(&mut object, "tools")?;
        let variables = match message::take(&mut object, "chat_template_kwargs")? {
            Some(Value::Object(variables)) => without_nulls(variables),
            Some(_) => bail!("`chat_template_kwargs` must be an object"),
            None => Object::new(),
        };
        Ok(Self { messages, marks, inputs: Inputs { tools, variables, line, bytes } })
    }

    /// Renders and tokenises the conversation. A row of more than `most` tokens may lack some of the rest.
    pub fn rows(
        &self,
        templates: &mut Templates,
        vocabulary: &Vocabulary,
        most: usize,
    ) -> Result<Labelled> {
        let (template, tokenizer) = (templates.for_inputs(&self.inputs), &vocabulary.tokenizer);
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let mut labelled = Labelled::default();
        for rendered in self.render(template, tokenizer, most)? {
            let encoding = encode(&rendered.text, tokenizer, most)?;
            let is_special = |id: &u32| added.get(id).is_some_and(|token| token.special);
            labelled.turn_ends.extend(last_tokens(&rendered, &encoding).filter(is_special));
            let is_the_templates = |id: &&u32| {
                let token = added.get(id).filter(|token| !token.content.trim().is_empty());
                token.is_some_and(|own| own.special || template.source.contains(&own.content))
            };
            let kept = encoding.get_ids().iter().take(most);
            labelled.template_tokens.extend(kept.filter(is_the_templates));
            labelled.rows.push(label(&rendered.answers, &encoding));
        }
        Ok(labelled)
    }

    /// Answers that start after `limit` tokens may be left out.
    fn render(
        &self,
        template: &mut Template,
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<Vec<Rendered>> {
        self.check_is_known_to(template)?;
        let parsed =
            Vec::from_iter(self.messages.iter().cloned().map(message::with_parsed_arguments));
        self.check_drops_no_role(&parsed, template)?;
        let mut render = |messages: &[Object]| match template.marks_answers {
            true => self.as_marked(messages, template).map(|row| vec![row]),
            false => self.answer_by_answer(messages, template, tokenizer, limit),
        };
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
            // Tables give every message this field, with empty values where there is no call.
            let call = message.get("function_call").map(|call| call.get("name").unwrap_or(call));
            ensure!(
                call.and_then(Value::as_str).is_none_or(str::is_empty) || reads(&"function_call"),
                "message {number} has a `function_call`, which the chat template does not use; newer templates take `tool_calls`"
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

    /// Refuses a system message or a tool's reply that the template passes over. Its answer would be learned without it.
    fn check_drops_no_role(&self, messages: &[Object], template: &mut Template) -> Result<()> {
        let last_answer = messages.iter().rposition(|message| message["role"] == "assistant");
        let messages = &messages[..last_answer.map_or(0, |last| last + 1)];
        let mut render =
            |messages: &[Object]| Some(template.render(messages, &self.inputs, false).ok()?.text);
        let mut checked = vec!["user", "assistant"];
        for (number, message) in (1..).zip(messages) {
            let [role, content] = ["role", "content"]
                .map(|key| message.get(key).and_then(Value::as_str).unwrap_or_default());
            if checked.contains(&role) || content.trim().is_empty() {
                continue;
            }
            checked.push(role);
            // A template may reword a message, so only a change that has no effect proves that it is dropped.
            let Some(text) = render(messages).filter(|text| !text.contains(content)) else {
                continue;
            };
            let mut changed = messages.to_vec();
            for message in changed.iter_mut().filter(|message| message["role"] == role) {
                message.insert("content".into(), format!("{content}, or not").into());
            }
            ensure!(
                render(&changed) != Some(text),
                "the chat template drops message {number}, whose role is {}; put its text in a message of the user, or give a --chat-template that keeps it",
                quoted(role)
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
                if encode(&prompt, tokenizer, limit)?.len() > limit {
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

/// The last token of each answer, not counting trailing whitespace. The `encoding` may end before the text does.
fn last_tokens(rendered: &Rendered, encoding: &Encoding) -> impl Iterator<Item = u32> {
    rendered.answers.iter().filter_map(|answer| {
        let end = rendered.text[..answer.end].trim_end().len();
        let after = encoding.get_offsets().partition_point(|(start, _)| *start < end);
        let last = after.checked_sub(1)?;
        Some(encoding.get_ids()[last])
            .filter(|_| end > answer.start && encoding.get_offsets()[last].1 >= end)
    })
}
