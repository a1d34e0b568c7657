//! musubi-tuner's files of prompts: lines with options, or the same as TOML or JSON.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use toml::de::{DeTable, DeValue};

use super::request::Request;
use crate::text_file;

/// Each option of a line, and its key in the other forms.
const OPTIONS: [(&str, &str); 10] = [
    ("w", "width"),
    ("h", "height"),
    ("f", "frame_count"),
    ("d", "seed"),
    ("s", "sample_steps"),
    ("fs", "discrete_flow_shift"),
    ("l", "cfg_scale"),
    ("g", "guidance_scale"),
    ("n", "negative_prompt"),
    ("i", "image_path"),
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    prompt: String,
    width: Option<u16>,
    height: Option<u16>,
    frame_count: Option<u16>,
    seed: Option<u64>,
    sample_steps: Option<usize>,
    discrete_flow_shift: Option<f64>,
    cfg_scale: Option<f64>,
    guidance_scale: Option<f64>,
    negative_prompt: Option<String>,
    image_path: Option<PathBuf>,
}

/// `seed` is for the prompts that have none.
pub fn read(path: &Path, seed: u64) -> Result<Vec<Request>> {
    let text = text_file::with_unix_line_ends(&text_file::read(path)?);
    let entries = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("json") => numbered(serde_json::from_str(&text)?),
        Some("toml") => numbered(of_toml(&text)?),
        _ => {
            let lines = text.lines().map(str::trim).zip(1..);
            let lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
            lines.map(|(line, number)| (format!("line {number}"), line.into())).collect()
        }
    };
    ensure!(!entries.is_empty(), "it has no prompts");
    let request = |(place, entry): (String, Value)| {
        let keys = entry.as_str().map(of_line).transpose().context(place.clone())?;
        let entry: Entry =
            serde_json::from_value(keys.map_or(entry, Value::Object)).context(place.clone())?;
        if entry.guidance_scale.is_some() {
            candle_fsdp::warn!(
                "{place} of {}: --g (`guidance_scale`) does nothing for a Wan, whose guidance is --l (`cfg_scale`)",
                path.display()
            );
        }
        Ok(entry.request(path, seed))
    };
    entries.into_iter().map(request).collect()
}

fn numbered(entries: Vec<Value>) -> Vec<(String, Value)> {
    entries
        .into_iter()
        .zip(1..)
        .map(|(entry, number)| (format!("prompt {number}"), entry))
        .collect()
}

/// `[prompt]` has the keys that each `[[prompt.subset]]` shares.
fn of_toml(text: &str) -> Result<Vec<Value>> {
    let mut file = as_json(&DeValue::Table(DeTable::parse(text)?.into_inner()));
    let shared = file["prompt"].as_object_mut().context("it has no [prompt]")?;
    let subsets: Vec<Map<String, Value>> =
        serde_json::from_value(shared.remove("subset").context("it has no [[prompt.subset]]")?)?;
    Ok(subsets.into_iter().map(|own| shared.clone().into_iter().chain(own).collect()).collect())
}

/// What no key can have, such as a date, becomes a `false`, which is then refused.
fn as_json(value: &DeValue) -> Value {
    match value {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Integer(number) => {
            i64::from_str_radix(number.as_str(), number.radix()).map_or(false.into(), Value::from)
        }
        DeValue::Float(number) => number.as_str().parse::<f64>().map_or(false.into(), Value::from),
        DeValue::Array(items) => items.iter().map(|item| as_json(item.get_ref())).collect(),
        DeValue::Table(table) => table
            .iter()
            .map(|(key, value)| (key.get_ref().to_string(), as_json(value.get_ref())))
            .collect(),
        _ => false.into(),
    }
}

fn of_line(line: &str) -> Result<Map<String, Value>> {
    // A tab or a no-break space comes before an option as a space does.
    let is_gap =
        |at: usize, own: char| own.is_whitespace() && line[at + own.len_utf8()..].starts_with("--");
    let line = String::from_iter(
        line.char_indices().map(|(at, own)| if is_gap(at, own) { ' ' } else { own }),
    );
    let mut parts = line.split(" --");
    let mut keys = Map::from_iter([("prompt".into(), parts.next().unwrap_or_default().into())]);
    // A dash between two words of the prompt is no option.
    while let Some(part) = parts.clone().next().filter(|part| part.starts_with(' ')) {
        keys["prompt"] = format!("{} --{part}", keys["prompt"].as_str().unwrap_or_default()).into();
        parts.next();
    }
    for part in parts {
        let (option, value) = part.split_once(char::is_whitespace).unwrap_or((part, ""));
        let Some((option, key)) =
            OPTIONS.iter().find(|(known, _)| known.eq_ignore_ascii_case(option))
        else {
            let known = OPTIONS.map(|(known, _)| format!("--{known}")).join(" ");
            bail!("--{option} is not implemented; the options are {known}");
        };
        let value = value.trim();
        let number = || {
            value.parse::<u64>().map(Value::from).or_else(|_| value.parse::<f64>().map(Value::from))
        };
        let value = match *option {
            "n" | "i" => value.into(),
            _ => number().ok().filter(Value::is_number).with_context(|| {
                format!("--{option} needs a number, not {}", text_file::quoted(value))
            })?,
        };
        keys.insert((*key).into(), value);
    }
    Ok(keys)
}

impl Entry {
    /// The defaults are musubi-tuner's. An image is looked for in the working directory, and then beside `file`.
    fn request(self, file: &Path, seed: u64) -> Request {
        let beside = |image: PathBuf| {
            Some(file.with_file_name("").join(&image))
                .filter(|beside| !image.exists() && beside.exists())
                .unwrap_or(image)
        };
        Request {
            prompt: self.prompt,
            negative_prompt: self.negative_prompt.unwrap_or_default(),
            image: self.image_path.map(beside),
            size: [
                self.frame_count.unwrap_or(1),
                self.height.unwrap_or(256),
                self.width.unwrap_or(256),
            ]
            .map(usize::from),
            steps: self.sample_steps.unwrap_or(20),
            guidance: [self.cfg_scale.unwrap_or(5.); 2],
            shift: self.discrete_flow_shift,
            seed: self.seed.unwrap_or(seed),
        }
    }
}
