//! `finetune` on conversations, against the losses that transformers gives them.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// A folder with a copy of the fixture. Nothing is learned, so a step's loss is that of its samples.
struct Chat(Folder);

impl std::ops::Deref for Chat {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        &self.0
    }
}

impl Chat {
    fn new() -> Self {
        let chat = Self(Folder::with("chat"));
        for name in ["chats.jsonl", "reasoned.jsonl", "marked.jinja", "forgetful.jinja"] {
            std::fs::copy(fixture("chat").join(name), chat.path(name)).unwrap();
        }
        chat
    }

    fn command(&self, flags: &str) -> Command {
        let data = if flags.contains("--data") { "" } else { "--data chats.jsonl" };
        self.finetune(&format!(
            "{data} --metrics metrics --lr 0 --no-shuffle --batch-size 1 {flags}"
        ))
    }

    /// The losses of one `line` of data under a `template`.
    #[track_caller]
    fn losses_of(&self, line: &Value, template: &str) -> Vec<f64> {
        self.write("one.jsonl", line.to_string());
        self.write("one.jinja", template);
        self.losses("--data one.jsonl --chat-template one.jinja --batch-size 1")
    }

    /// What a `template` prints for one `line`, as the message with which it then fails.
    #[track_caller]
    fn printed_by(&self, line: &Value, template: &str) -> String {
        self.write("one.jsonl", line.to_string());
        self.write("one.jinja", format!("{{% set text %}}{template}{{% endset %}}{{{{ raise_exception('«' ~ text ~ '»') }}}}"));
        let printed = fails(&mut self.command("--data one.jsonl --chat-template one.jinja"));
        printed.split(['«', '»']).nth(1).unwrap_or(&printed).into()
    }

    /// Returns what it printed.
    #[track_caller]
    fn assert_losses(&self, flags: &str, expected: &[f64]) -> String {
        self.write("metrics", "");
        let printed = succeeds(&mut self.command(flags));
        let losses = numbers(&read_lines(&self.path("metrics")), "loss");
        let agree = losses.iter().zip(expected).all(|(got, want)| (got / want - 1.).abs() < 1e-5);
        assert!(agree && losses.len() == expected.len(), "{losses:?}, not {expected:?}");
        printed
    }
}

fn numbers(rows: &[Value], key: &str) -> Vec<f64> {
    rows.iter().map(|row| row[key].as_f64().unwrap()).collect()
}

fn recorded(data: &str, key: &str) -> Vec<f64> {
    numbers(read_json(&fixture("chat/expected.json"))[data].as_array().unwrap(), key)
}

#[test]
fn answers_are_found_with_and_without_marks_in_the_template() {
    let (chat, losses) = (Chat::new(), recorded("chats", "loss"));
    chat.assert_losses("", &losses);
    chat.assert_losses("--chat-template marked.jinja --output out", &losses);
    assert_eq!(chat.read("out/chat_template.jinja"), chat.read("marked.jinja"));
}

#[test]
fn a_batch_of_unequal_conversations_has_the_mean_over_their_answers_tokens() {
    let (losses, counted) = (recorded("chats", "loss"), recorded("chats", "counted"));
    let sum: f64 = losses.iter().zip(&counted).map(|(loss, counted)| loss * counted).sum();
    let mean = sum / counted.iter().sum::<f64>();
    Chat::new().assert_losses("--nproc 2 --batch-size 4 --micro-batch-size 2", &[mean]);
}

#[test]
fn a_template_that_rewrites_earlier_turns_gives_each_answer_a_row() {
    let (chat, losses) = (Chat::new(), recorded("reasoned", "loss"));
    let flags = "--data reasoned.jsonl --chat-template forgetful.jinja";
    chat.assert_losses(flags, &losses);
    let muted =
        chat.read("reasoned.jsonl").replacen("\"assistant\"", "\"assistant\", \"weight\": 0", 1);
    chat.write("reasoned.jsonl", muted);
    chat.assert_losses(flags, &losses[1..]);
}

#[test]
fn older_tokenizer_files_and_windows_files_give_the_same_losses() {
    let chat = Chat::new();
    let template = chat.read("model/chat_template.jinja").replace('\n', "\r\n");
    std::fs::remove_file(chat.path("model/chat_template.jinja")).unwrap();
    let config = json!({
        "bos_token": {"content": "<s>"},
        "eos_token": null,
        "chat_template": [{"name": "other", "template": ""}, {"name": "default", "template": template}],
    });
    chat.write("model/tokenizer_config.json", config.to_string());
    chat.write("model/special_tokens_map.json", json!({"eos_token": "</s>"}).to_string());
    let lines = chat.read("chats.jsonl").replace('\n', "\r\n \r\n");
    chat.write("chats.jsonl", format!("\u{feff}\r\n{lines}"));
    chat.assert_losses("", &recorded("chats", "loss"));
}

#[test]
fn long_conversations_are_cut_only_if_that_is_asked_for() {
    let (chat, losses) = (Chat::new(), recorded("chats", "loss"));
    let first = recorded("chats", "tokens")[0];
    let lines = Vec::from_iter(chat.read("chats.jsonl").lines().map(String::from));
    chat.write("chats.jsonl", [0, 2, 3].map(|at| &*lines[at]).join("\n"));
    let printed = chat.assert_losses(&format!("--seq-len {first}"), &[losses[0], losses[3]]);
    assert_says(
        &printed,
        &["cuts 1 conversation(s), the first in line 2", "1 of them keep no answer"],
    );

    let mut config = read_json(&chat.path("model/config.json"));
    config["max_position_embeddings"] = (first as u64).into();
    chat.write("model/config.json", config.to_string());
    assert_says(&fails(&mut chat.command("")), &["line 2 has", "--seq-len"]);
}

#[test]
fn a_bad_line_is_named() {
    let chat = Chat::new();
    let good = chat.read("chats.jsonl");
    let say = |role: &str| json!({"role": role, "content": "a"});
    let line = |messages: &[Value]| json!({"messages": messages}).to_string().into_bytes();
    for (bad, cause) in [
        (b"{\"messages\": [".into(), "column 14"),
        (b"[]".into(), "not a JSON object"),
        (b"{\"text\": \"\xe9\"}".into(), "not UTF-8"),
        (b"{\"text\": \"a\"}".into(), "`messages` must be a list"),
        (line(&[say("user")]), "no answer"),
        (line(&[say("user"), say("gpt"), say("assistant")]), "message 2 has the role `gpt`"),
        (line(&[json!({"role": "user"}), say("assistant")]), "message 1: it has no `content`"),
        (line(&[say("user"), say("system"), say("assistant")]), "system message must come first"),
    ] {
        chat.write("chats.jsonl", [good.as_bytes(), b"\n", &bad].concat());
        assert_says(&fails(&mut chat.command("")), &["chats.jsonl", "line 6", cause]);
    }
}

#[test]
fn a_template_that_does_not_fit_is_refused() {
    let chat = Chat::new();
    let refused = |flags, parts| assert_says(&fails(&mut chat.command(flags)), parts);
    refused("--nproc 2 --chat-template forgetful.jinja", &["line 3", "`tools`"]);
    refused("--nproc 2 --chat-template absent.jinja", &["cannot read absent.jinja"]);
    chat.write("reversed.jinja", "{% for m in messages[::-1] %}{{ m.content }}{% endfor %}");
    refused("--chat-template reversed.jinja", &["line 1", "{% generation %}"]);
    chat.write("plain.txt", "a b");
    refused("--data plain.txt --chat-template marked.jinja", &["plain.txt has none"]);
    std::fs::remove_file(chat.path("model/chat_template.jinja")).unwrap();
    refused("--nproc 2", &["no chat template", "--chat-template"]);
}

fn exchange(answer: Value) -> Value {
    json!({"messages": [{"role": "user", "content": "Why?"}, answer]})
}

#[test]
fn what_converters_write_gives_the_same_losses() {
    let chat = Chat::new();
    let as_text = |value: &mut Value| *value = value.to_string().into();
    let lines = read_lines(&chat.path("chats.jsonl")).into_iter().map(|mut line| {
        for message in line["messages"].as_array_mut().unwrap() {
            match message["tool_calls"].as_array_mut() {
                Some(calls) => {
                    calls.iter_mut().for_each(|call| as_text(&mut call["function"]["arguments"]))
                }
                None => message["tool_calls"] = json!([]),
            }
        }
        line["tools"] = line.get("tools").cloned().unwrap_or(json!([]));
        as_text(&mut line["tools"]);
        line
    });
    chat.write("chats.jsonl", format!("{:#}", Value::from_iter(lines)));
    // The template's start and end tokens are named by their ids alone.
    chat.write("model/tokenizer_config.json", "{}");
    chat.assert_losses("", &recorded("chats", "loss"));
}

#[test]
fn a_template_gets_what_transformers_gives_it() {
    let (chat, recorded) = (Chat::new(), read_json(&fixture("inputs/expected.json")));
    let mut line = exchange(json!({"role": "assistant", "content": "So.", "reasoning": "Hm."}));
    line["chat_template_kwargs"] =
        json!({"value": recorded["tojson"]["value"], "date_string": "1 May"});
    let reasoning =
        "{{ messages[-1].thinking }} {{ messages[-1].reasoning_content }} {{ date_string }}";
    let marked = |template: &str| format!("{{% generation %}}{{% endgeneration %}}{template}");
    assert_eq!(chat.printed_by(&line, &marked(reasoning)), "Hm. Hm. 1 May");
    assert_says(
        &chat.printed_by(&line, "{{ enable_thinking }}"),
        &["has reasoning", "does not use"],
    );

    line["messages"][1] = json!({"role": "assistant", "content": "So."});
    for case in recorded["tojson"]["cases"].as_array().unwrap() {
        let options = case["options"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        let template = format!("{{{{ value | tojson({}) }}}}", Vec::from_iter(options).join(", "));
        assert_eq!(chat.printed_by(&line, &template), case["json"], "{template}");
    }

    // A template that adds the arguments to a string gets them as one.
    let call = json!({"function": {"name": "f", "arguments": "{\"a\":1}"}});
    let line = exchange(json!({"role": "assistant", "tool_calls": [call]}));
    let template = |arguments: &str| {
        format!(
            "{{% for m in messages %}}{{{{ m.content }}}}{{% for c in m.tool_calls %}}{{{{ 'f' + {arguments} }}}}{{% endfor %}}{{% endfor %}}"
        )
    };
    assert_eq!(
        chat.losses_of(&line, &template("c.function.arguments")),
        chat.losses_of(&line, &template("'{\"a\":1}'"))
    );
}

#[test]
fn a_template_that_needs_the_date_gets_a_fixed_one() {
    let (chat, line) = (Chat::new(), exchange(json!({"role": "assistant", "content": "So."})));
    let printed = |expression: &str| chat.printed_by(&line, &format!("{{{{ {expression} }}}}"));
    assert_eq!(printed("strftime_now('%B %d, %Y: 9%%.')"), "January 15, 2026: 9%.");
    assert_eq!(printed("strftime_now('%Y') if strftime_now is defined else 'own'"), "own");
    assert_says(&printed("strftime_now('%j')"), &["cannot write the format"]);
}

#[test]
fn a_message_that_is_not_to_be_trained_is_not_learned_and_a_preference_is_refused() {
    let chat = Chat::new();
    let turns = ["user", "assistant", "user", "assistant"]
        .map(|role| json!({"role": role, "content": format!("{role} wax")}));
    let with = |key: &str, value: Value| {
        let mut line = json!({"messages": turns});
        line["messages"][1][key] = value;
        line
    };
    let [own, marked] = ["model/chat_template.jinja", "marked.jinja"].map(|name| chat.read(name));
    let want = chat.losses_of(&with("weight", 0.into()), &own);
    assert_ne!(want, chat.losses_of(&with("train", true.into()), &own));
    for template in [&own, &marked] {
        assert_eq!(chat.losses_of(&with("train", false.into()), template), want);
    }
    for (key, value) in [
        ("label", json!(false)),
        ("label", json!(1)),
        ("rejected", json!([])),
        ("kto_tag", json!(true)),
    ] {
        chat.write("one.jsonl", json!({"messages": turns, key: value}).to_string());
        assert_says(&fails(&mut chat.command("--data one.jsonl")), &["line 1", key, "preference"]);
    }
}

#[test]
fn conversations_with_tools_take_the_template_for_tools_which_is_exported_too() {
    let (chat, want) = (Chat::new(), recorded("chats", "loss"));
    let [whole, name] =
        [chat.read("model/chat_template.jinja"), "additional_chat_templates/tool_use.jinja".into()];
    let without_tools = whole.replace("tools is iterable and tools | length > 0", "false");
    chat.write("model/chat_template.jinja", &without_tools);
    chat.write(&format!("model/{name}"), &whole);
    chat.assert_losses("--output out --checkpoint-dir run", &want);
    succeeds(&mut chat.run("candle-fsdp-checkpoint", "convert run converted"));
    assert!(
        ["out", "converted"].iter().all(|folder| chat.read(&format!("{folder}/{name}")) == whole)
    );
    chat.assert_losses("--chat-template marked.jinja --output out", &want);
    assert!(!chat.path("out").join(&name).exists());

    std::fs::remove_file(chat.path("model/chat_template.jinja")).unwrap();
    let named = json!([{"name": "default", "template": without_tools}, {"name": "tool_use", "template": whole}]);
    chat.change_json("model/tokenizer_config.json", |config| config["chat_template"] = named);
    chat.assert_losses("", &want);
}

#[test]
fn a_given_template_and_its_end_of_turn_reach_exports_and_checkpoints() {
    let chat = Chat::new();
    let template = "{% for m in messages %}{{ m.content }}<|turn|>\n{% endfor %}";
    chat.write("one.jinja", template);
    chat.write("one.jsonl", exchange(json!({"role": "assistant", "content": "So."})).to_string());
    succeeds(&mut chat.command("--data one.jsonl --chat-template one.jinja --lora-rank 2 --checkpoint-dir run --output out"));
    for flags in ["run adapter --adapter", "run merged --base model"] {
        succeeds(&mut chat.run("candle-fsdp-checkpoint", &format!("convert {flags}")));
    }
    for folder in ["out", "adapter", "merged"] {
        assert_eq!(chat.read(&format!("{folder}/chat_template.jinja")), template);
        assert_eq!(
            read_json(&chat.path(folder).join("generation_config.json"))["eos_token_id"],
            json!([2, 0])
        );
    }
}

#[test]
fn answers_past_the_cut_are_not_rendered() {
    let chat = Chat::new();
    let line = |turns: usize| {
        let turn = |at: usize| json!({"role": (["user", "assistant"][at % 2]), "content": "The wax is molten."});
        json!({"messages": Vec::from_iter((0..turns).map(turn))}).to_string()
    };
    let template = "{{ raise_exception('too far') if messages | length > 100 }}{% for m in messages %}{{ m.content }}</s>{% endfor %}";
    chat.write("one.jinja", template);
    let losses = [20, 2000].map(|turns| {
        chat.write("one.jsonl", line(turns));
        chat.losses("--data one.jsonl --chat-template one.jinja --seq-len 64 --batch-size 1")
    });
    assert_eq!(losses[0], losses[1]);
}

#[test]
fn a_template_that_runs_wild_or_drops_the_reasoning_is_named() {
    let chat = Chat::new();
    let line = exchange(json!({"role": "assistant", "content": "<think>Hm.</think>So."}));
    chat.write("one.jsonl", line.to_string());
    let doubling = "{% set own = namespace(text='x') %}{% for _ in range(40) %}{% set own.text = own.text ~ own.text %}{% endfor %}";
    let like_r1 = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}{{ '<think>\\n' if add_generation_prompt }}";
    for (template, cause) in [
        (doubling, "runs too long"),
        ("{% for _ in range(99999) %}{{ 'x' * 1000000 }}{% endfor %}", "runs too long"),
        (
            "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
            "runs too long",
        ),
        ("{% macro f(n) %}{{ f(n + 1) }}{% endmacro %}{{ f(0) }}", "recursion limit"),
        (like_r1, "drops the reasoning"),
    ] {
        chat.write("one.jinja", template);
        assert_says(
            &fails(&mut chat.command("--nproc 2 --data one.jsonl --chat-template one.jinja")),
            &["line 1", cause],
        );
    }
    // A long conversation is given so many instructions that memory would run out first.
    let long = exchange(json!({"role": "assistant", "content": "So. ".repeat(100_000)}));
    chat.write("one.jsonl", long.to_string());
    chat.write("one.jinja", doubling);
    assert_says(
        &fails(&mut chat.command("--data one.jsonl --chat-template one.jinja")),
        &["line 1", "writes too much"],
    );
    chat.write("one.jinja", like_r1);
    chat.write(
        "one.jsonl",
        exchange(json!({"role": "\u{1b}[2Jx\ny", "content": "So."})).to_string(),
    );
    assert_says(&fails(&mut chat.command("--data one.jsonl")), &["`\\u{1b}[2Jx\\ny`"]);
}
