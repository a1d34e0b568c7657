//! One message of a conversation, as the tools that write them spell it.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::args::Columns;
use crate::data::files::{Object, without_nulls};
use crate::text_file::quoted;

/// Templates read the reasoning of an answer under one of these keys.
pub(super) const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// Fields that say whether a message is learned, and the value of each that means it is.
const MARKS: [(&str, bool); 4] =
    [("weight", true), ("train", true), ("training", true), ("masked", false)];

/// The message with a `role`, and its `content` as one string. ShareGPT has other keys and other roles.
pub(super) fn respelled(message: Value, columns: &Columns, is_sharegpt: bool) -> Result<Value> {
    let Value::Object(message) = message else { bail!("it is not an object") };
    let mut message = without_nulls(message);
    let has_other_roles = is_sharegpt || columns.maps("role") || !message.contains_key("role");
    for (field, usual) in [("role", "from"), ("content", "value")] {
        let key = if columns.maps(field) { columns.of(field) } else { usual };
        if (columns.maps(field) || !message.contains_key(field))
            && let Some(value) = message.shift_remove(key)
        {
            message.insert(field.into(), value);
        }
    }
    if let Some(Value::Array(parts)) = message.get("content") {
        let texts = (1..).zip(parts).map(|(at, part)| text_of(part).context(format!("part {at}")));
        message["content"] = texts.collect::<Result<String>>()?.into();
    }
    let role = message.get("role").and_then(Value::as_str).filter(|_| has_other_roles);
    let role = match &*role.unwrap_or_default().trim().to_lowercase() {
        "system" => "system",
        "human" | "user" => "user",
        "gpt" | "chatgpt" | "assistant" | "model" | "bot" | "bard" | "bing" => "assistant",
        "observation" | "function_response" | "tool" => "tool",
        "function_call" => {
            let calls = take(&mut message, "content")?.context("its call is empty")?;
            let calls = calls.as_array().map_or(std::slice::from_ref(&calls), Vec::as_slice);
            let calls = calls.iter().map(|call| json!({"type": "function", "function": call}));
            message.extend([("content".into(), "".into()), ("tool_calls".into(), calls.collect())]);
            "assistant"
        }
        _ => return Ok(message.into()),
    };
    message["role"] = role.into();
    Ok(message.into())
}

/// The text of one part of a message's content.
fn text_of(part: &Value) -> Result<&str> {
    let kind = part["type"].as_str().unwrap_or("text");
    ensure!(
        ["text", "input_text", "output_text"].contains(&kind),
        "its type is {}, and only text can be learned",
        quoted(kind)
    );
    if let Some((key, _)) = MARKS.iter().find(|(key, _)| !part[key].is_null()) {
        bail!("it has a `{key}`, but a message is learned whole or not at all");
    }
    part.as_str().or(part["text"].as_str()).context("it has no `text` string")
}

/// Checks a message, and copies its reasoning to every key of [`REASONING`]. Also returns whether the message
/// is to be learned, if it says.
pub(super) fn checked(message: Value) -> Result<(Object, Option<bool>)> {
    let Value::Object(message) = message else { bail!("it is not an object") };
    let mut message = without_nulls(message);
    // `tool_calls` goes back to its place among the keys, since a template may print the whole message.
    let place = message.keys().position(|key| key == "tool_calls");
    if let Some((place, calls)) = place.zip(take_list(&mut message, "tool_calls")?) {
        message.shift_insert(place, "tool_calls".into(), calls);
    }
    ensure!(message.get("role").is_some_and(Value::is_string), "it has no `role` string");
    ensure!(
        message.get("content").map_or(message.contains_key("tool_calls"), Value::is_string),
        "it has no `content` string"
    );
    ensure!(
        !message.contains_key("train_detail"),
        "it has `train_detail`, but a message is learned whole or not at all"
    );
    let mut is_learned = None;
    for (key, learned) in MARKS {
        let is_on = match message.get(key) {
            None => continue,
            Some(mark) if *mark == true || *mark == 1. => true,
            Some(mark) if *mark == false || *mark == 0. => false,
            Some(_) => bail!("its `{key}` must be 0 or 1, or false or true"),
        };
        is_learned = Some(is_learned.unwrap_or(true) && is_on == learned);
    }
    let reasoning =
        REASONING.iter().filter_map(|name| message.get(*name)).find(|text| **text != "");
    if let Some(reasoning) = reasoning.cloned() {
        message.extend(REASONING.map(|name| (name.into(), reasoning.clone())));
    }
    Ok((message, is_learned))
}

/// Takes a field that a table may hold as a JSON string. Converters write an empty string or list for none.
pub(super) fn take(object: &mut Object, key: &str) -> Result<Option<Value>> {
    let value = match object.shift_remove(key) {
        Some(Value::String(json)) if json.trim().is_empty() => return Ok(None),
        Some(Value::String(json)) => match serde_json::from_str(&json) {
            Ok(value) => value,
            Err(cause) => bail!("`{key}` is a string, and not one of JSON: {cause}"),
        },
        value => value.unwrap_or_default(),
    };
    Ok(Some(value)
        .filter(|value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty())))
}

pub(super) fn take_list(object: &mut Object, key: &str) -> Result<Option<Value>> {
    let list = take(object, key)?;
    ensure!(list.as_ref().is_none_or(Value::is_array), "`{key}` must be a list");
    Ok(list)
}

/// OpenAI's format has the arguments of a call as a JSON string, and templates expect the object.
pub(super) fn with_parsed_arguments(mut message: Object) -> Object {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        for pointer in ["/function/arguments", "/arguments"] {
            if let Some(arguments) = call.pointer_mut(pointer)
                && let Some(Ok(object)) = arguments.as_str().map(serde_json::from_str::<Object>)
            {
                *arguments = object.into();
            }
        }
    }
    message
}
