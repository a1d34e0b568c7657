//! A model's chat template, run as transformers runs it.

use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use candle_fsdp::ModelFiles;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, OutputSpanKind};
use minijinja_contrib::pycompat;
use serde_json::Value;

use super::date::strftime_now;
use super::json::to_json;
use super::vocabulary::{Vocabulary, VocabularyFiles};
use crate::args::TEMPLATE;
use crate::data::files::Object;
use crate::memory::limit_template;
use crate::text_file;

const FOR_TOOLS: &str = "additional_chat_templates/tool_use.jinja";
const NAME: &str = "the chat template";
/// transformers' `{% generation %}` block becomes a block of this filter, which changes nothing.
const MARK: &str = "generation";
/// The instructions and the bytes that any rendering may take. A longer conversation gets more.
const FUEL: usize = 2_000_000;
const MEMORY: usize = 256 << 20;

/// What a model's templates are made from, on every rank.
#[derive(Hash)]
pub struct TemplateFiles {
    default: String,
    for_tools: Option<String>,
}

impl TemplateFiles {
    /// A template that `is_given` takes the place of all the model's own.
    pub fn open(files: &ModelFiles, vocabulary: &VocabularyFiles, is_given: bool) -> Result<Self> {
        let text = |name: &str| {
            let text = files.read_if_present(name)?.map(text_file::decode).transpose();
            text.with_context(|| format!("cannot use the model's {name}"))
        };
        let in_config = |name| template_in(&vocabulary.settings, name);
        Ok(match text(TEMPLATE)? {
            Some(default) if is_given => Self { default, for_tools: None },
            Some(default) => Self { default, for_tools: text(FOR_TOOLS)? },
            None => Self {
                default: in_config("default").context(
                    "the model has no chat template, in chat_template.jinja or tokenizer_config.json; \
                     give one with --chat-template",
                )?,
                for_tools: in_config("tool_use"),
            },
        })
    }

    pub fn compile<'a>(&'a self, vocabulary: &'a Vocabulary) -> Result<Templates<'a>> {
        let compile = |source: &'a String| Template::new(source, vocabulary);
        Ok(Templates {
            default: compile(&self.default)?,
            for_tools: self.for_tools.as_ref().map(compile).transpose()?,
        })
    }
}

/// The template of this `name` in a tokenizer's config, which has one template or a list of named ones.
fn template_in(config: &Object, name: &str) -> Option<String> {
    let template = match config.get("chat_template")? {
        Value::Array(all) => &all.iter().find(|named| named["name"] == name)?["template"],
        template => Some(template).filter(|_| name == "default")?,
    };
    // Jinja turns every line end into `\n`.
    template.as_str().map(text_file::with_unix_line_ends)
}

#[derive(Clone)]
pub struct Templates<'a> {
    default: Template<'a>,
    for_tools: Option<Template<'a>>,
}

impl<'a> Templates<'a> {
    pub(super) fn for_inputs(&mut self, inputs: &Inputs) -> &mut Template<'a> {
        self.for_tools.as_mut().filter(|_| inputs.tools.is_some()).unwrap_or(&mut self.default)
    }
}

#[derive(Clone)]
pub(super) struct Template<'a> {
    jinja: Environment<'a>,
    pub source: &'a str,
    /// Whether the template has `{% generation %}` blocks.
    pub marks_answers: bool,
    /// Whether the template reads the variable `tools`.
    pub reads_tools: bool,
}

/// What a conversation gives a template beside its messages.
pub(super) struct Inputs {
    pub tools: Option<Value>,
    pub variables: Object,
    /// Where the conversation is in its file, and its size there.
    pub line: usize,
    pub bytes: usize,
}

#[derive(Default)]
pub(super) struct Rendered {
    pub text: String,
    /// The byte ranges of the answers within `text`, in order.
    pub answers: Vec<Range<usize>>,
}

impl<'a> Template<'a> {
    fn new(source: &'a str, vocabulary: &'a Vocabulary) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        // In Python `None` is not iterable, and templates tell by this that there are no tools.
        jinja.add_test("iterable", |value: &minijinja::Value| {
            !value.is_none() && value.try_iter().is_ok()
        });
        // A template that tests for the function has a date of its own to fall back on.
        if !source.contains("strftime_now is defined") {
            jinja.add_function("strftime_now", strftime_now);
        }
        jinja.add_filter("tojson", to_json);
        jinja.add_filter(MARK, |text: String| text);
        for (name, token) in &vocabulary.special_tokens {
            jinja.add_global(&**name, token.as_str());
        }
        let filtered = with_filter_blocks(source);
        let marks_answers = filtered != source;
        jinja.add_template_owned(NAME, filtered).map_err(brief)?;
        // minijinja takes `set tools = tools or []` for a declaration, and misses that it reads the variable.
        let reads_tools = jinja.get_template(NAME)?.undeclared_variables(false).contains("tools")
            || source.contains("set tools");
        Ok(Self { jinja, source, marks_answers, reads_tools })
    }

    /// Renders `messages`, and finds the answers that the template marks. With `prompt`, the text ends with the
    /// opening of the next answer.
    pub fn render(
        &mut self,
        messages: &[Object],
        inputs: &Inputs,
        prompt: bool,
    ) -> Result<Rendered> {
        // A template may look at all messages for each, and copy its text so far as often.
        let (count, bytes) = (messages.len(), inputs.bytes);
        self.jinja.set_fuel(Some((FUEL + 100 * (count * count + bytes)) as u64));
        let template = self.jinja.get_template(NAME)?;
        let mut variables =
            Object::from_iter([("tools".into(), Value::Null), ("documents".into(), Value::Null)]);
        variables.extend(inputs.variables.clone());
        variables.extend(inputs.tools.clone().map(|tools| ("tools".into(), tools)));
        variables.insert("messages".into(), messages.iter().cloned().collect());
        variables.insert("add_generation_prompt".into(), prompt.into());
        let render = || template.render_with_spans(Serde(&variables));
        let (text, spans) = limit_template(MEMORY + 4 * (count + 64) * bytes, inputs.line, render)
            .map_err(brief)?;
        let marked = spans.iter().filter(|span| {
            span.kind() == OutputSpanKind::Expression
                && &template.source()[span.source_range()] == MARK
        });
        Ok(Rendered { text, answers: marked.map(|span| span.output_range()).collect() })
    }
}

/// The error without minijinja's dump of the template and its variables.
fn brief(error: Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::OutOfFuel => anyhow!("the chat template runs too long"),
        _ => anyhow!("{error}"),
    }
}

/// Rewrites `{% generation %}` blocks as filter blocks, since minijinja cannot be taught a new tag.
fn with_filter_blocks(source: &str) -> String {
    let pieces = source.split("{%").enumerate().map(|(at, piece)| {
        let tag = piece.split_once("%}").filter(|_| at > 0).map(|(tag, _)| tag);
        match tag.map(|tag| tag.trim_matches(['-', '+']).trim()) {
            Some(tag @ "generation") => piece.replacen(tag, &format!("filter {MARK}"), 1),
            Some(tag @ "endgeneration") => piece.replacen(tag, "endfilter", 1),
            _ => piece.into(),
        }
    });
    Vec::from_iter(pieces).join("{%")
}
