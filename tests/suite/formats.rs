//! The files and columns that a language model's data comes in. `fixtures/record_formats.py` recorded the losses.

use serde_json::{Value, json};

use crate::clips::assert_alike;
use crate::support::*;

/// The chat fixture's model, with the files of both fixtures.
fn folder() -> Folder {
    let folder = Folder::with("chat");
    copy_folder(&fixture("formats"), &folder.path(""));
    folder.write("chats.jsonl", std::fs::read(fixture("chat/chats.jsonl")).unwrap());
    folder
}

fn recorded(case: &str, data: &str, key: &str) -> Vec<f64> {
    let rows = read_json(&fixture(case).join("expected.json"))[data].take();
    rows.as_array().unwrap().iter().map(|row| row[key].as_f64().unwrap()).collect()
}

fn write_rows(folder: &Folder, name: &str, rows: impl IntoIterator<Item = Value>) {
    folder.write(name, String::from_iter(rows.into_iter().map(|row| format!("{row}\n"))));
}

#[track_caller]
fn losses(folder: &Folder, flags: &str) -> Vec<f64> {
    folder.losses(&format!("--batch-size 1 --data {flags}"))
}

#[track_caller]
fn refusal(folder: &Folder, flags: &str) -> String {
    fails(&mut folder.finetune(&format!("--data {flags}")))
}

#[test]
fn parquet_and_compressed_files_give_the_losses_of_plain_ones() {
    let folder = folder();
    for name in ["chats.parquet", "chats-json.parquet"] {
        assert_alike(&losses(&folder, name), &recorded("chat", "chats", "loss"));
    }
    let want = losses(&folder, "texts.jsonl --seq-len 8");
    folder.write("TEXTS.JSONL.GZ", folder.bytes("texts.jsonl.gz"));
    for name in ["TEXTS.JSONL.GZ", "texts.jsonl.zst", "texts-zstd.parquet", "texts-gzip.parquet"] {
        assert_eq!(losses(&folder, &format!("{name} --seq-len 8")), want, "{name}");
        let bytes = folder.bytes(name);
        folder.write(name, &bytes[..bytes.len() - 9]);
        assert_says(&refusal(&folder, name), &[&format!("cannot train on {name}")]);
    }
    assert_says(
        &refusal(&folder, "chats.parquet --columns text=id"),
        &["row 1", "are `id`, `messages`"],
    );
}

#[test]
fn alpaca_and_completions_have_the_losses_of_transformers() {
    let folder = folder();
    assert_alike(&losses(&folder, "alpaca.json"), &recorded("formats", "alpaca", "loss"));
    let want = recorded("formats", "completions", "loss");
    assert_alike(&losses(&folder, "completions.jsonl"), &want);
    let renamed =
        folder.read("completions.jsonl").replace("prompt", "q").replace("completion", "a");
    folder.write("renamed.jsonl", renamed);
    assert_alike(&losses(&folder, "renamed.jsonl --columns prompt=q,completion=a"), &want);
}

#[test]
fn every_spelling_of_a_conversation_has_the_same_losses() {
    let (folder, want) = (folder(), recorded("chat", "chats", "loss"));
    let respell = |key: &str, message: &dyn Fn(&str, &Value) -> Value| {
        let rows = read_lines(&folder.path("chats.jsonl")).into_iter().map(|row| {
            let message = |own: &Value| match own["tool_calls"].get(0) {
                Some(call) => {
                    json!({"from": "function_call", "value": call["function"].to_string()})
                }
                None => message(own["role"].as_str().unwrap(), &own["content"]),
            };
            let messages = row["messages"].as_array().unwrap().iter().map(message);
            json!({key: Value::from_iter(messages), "tools": row["tools"]})
        });
        write_rows(&folder, "other.jsonl", rows);
        assert_alike(&losses(&folder, "other.jsonl"), &want);
    };
    respell("messages", &|role, content| {
        let parts = content.as_str().unwrap().split_inclusive(' ');
        let parts = parts.map(|text| json!({"type": "text", "text": text}));
        json!({"role": role, "content": Value::from_iter(parts)})
    });
    respell("conversations", &|role, content| {
        let from = role.replace("user", "human").replace("assistant", "gpt");
        json!({"from": from.replace("tool", "observation"), "value": content})
    });
    let renamed = folder.read("other.jsonl").replace("conversations", "dialog");
    folder.write("other.jsonl", renamed.replace("\"from", "\"who").replace("\"value", "\"said"));
    let columns = "other.jsonl --columns messages=dialog,role=who,content=said";
    assert_alike(&losses(&folder, columns), &want);
}

#[test]
fn a_call_or_a_message_that_the_template_would_drop_is_refused() {
    let folder = folder();
    let turn = "{{ m.content | upper }}{% if m.role == 'assistant' %}</s>{% endif %}";
    let template = format!("{{% for m in messages if m.role != dropped %}}{turn}{{% endfor %}}");
    folder.write("own.jinja", template);
    let roles = ["system", "user", "assistant", "tool", "assistant"];
    let mut messages =
        roles.map(|role| json!({"role": role, "content": "wax", "function_call": {"name": ""}}));
    let flags = "a.jsonl --chat-template own.jinja";
    let write = |messages: &[Value], dropped: &str| {
        let row = json!({"messages": messages, "chat_template_kwargs": {"dropped": dropped}});
        write_rows(&folder, "a.jsonl", [row]);
    };
    write(&messages, "none");
    assert_eq!(losses(&folder, flags).len(), 1);
    for (role, place) in [("system", "drops message 1"), ("tool", "drops message 4")] {
        write(&messages, role);
        assert_says(&refusal(&folder, flags), &[place, role]);
    }
    messages[2]["function_call"]["name"] = "melt".into();
    write(&messages, "none");
    assert_says(&refusal(&folder, flags), &["message 3 has a `function_call`"]);
}

#[test]
fn tojson_writes_numbers_as_python_does() {
    let folder = folder();
    folder.write(
        "own.jinja",
        "{{ numbers | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}",
    );
    let mut row = read_lines(&folder.path("chats.jsonl")).remove(0);
    row["chat_template_kwargs"] = json!({"numbers": [1e-5, 1.5e-7, 1e-4, 2., 1e15, 1e16, -1e100]});
    write_rows(&folder, "a.jsonl", [row]);
    let shown =
        succeeds(&mut folder.finetune("--data a.jsonl --chat-template own.jinja --show-sample"));
    assert_says(
        &shown.replace(' ', "").replace('Ġ', " "),
        &["[1e-05, 1.5e-07, 0.0001, 2.0, 1000000000000000.0, 1e+16, -1e+100]"],
    );
}

#[test]
fn a_folder_or_a_glob_does_not_give_the_validation_data_for_training() {
    let (folder, want) = (folder(), recorded("chat", "chats", "loss"));
    let chats = folder.read("chats.jsonl");
    let (first, rest) = chats.split_once('\n').unwrap();
    folder.write("set/data.jsonl", rest);
    folder.write("set/held.jsonl", first);
    for data in ["set", "set/*.jsonl"] {
        let flags = format!("{data} --validation-data ./set/held.jsonl");
        assert_alike(&losses(&folder, &flags), &want[1..]);
        let printed = succeeds(&mut folder.finetune(&format!("--data {flags}")));
        assert_says(&printed, &["not trained on, such as set/held.jsonl"]);
    }
    for data in [
        "set --validation-data set",
        "set/data.jsonl set/held.jsonl --validation-data set/held.jsonl",
    ] {
        assert_eq!(losses(&folder, data).len(), 4, "{data}");
    }
}

#[test]
fn a_line_that_is_not_json_is_named_or_left_out() {
    let (folder, want) = (folder(), recorded("chat", "chats", "loss"));
    let chats = folder.read("chats.jsonl");
    let (first, rest) = chats.split_once('\n').unwrap();
    for (line, cause) in [
        (r#"{"messages": [{"role": "#, "line 2"),
        (r#"{"score": NaN}"#, "Python's NaN"),
        (r#"{"name": "\ud83d"}"#, "lone surrogate"),
        ("null", "not a JSON object"),
        (&format!("{{\n \"score\": NaN,\n \"copy\":\n  {first}\n}}"), "NaN"),
    ] {
        folder.write("a.jsonl", format!("{first}\n{line}\n{rest}{line}"));
        assert_says(&refusal(&folder, "a.jsonl"), &["line 2", cause, "--skip-unusable"]);
        assert_alike(&losses(&folder, "a.jsonl --skip-unusable"), &want);
    }
    folder.write("a.json", format!("[{first}, {{\"score\": NaN}}, {first}]"));
    assert_says(&refusal(&folder, "a.json --skip-unusable"), &["line 1", "NaN"]);
}

#[test]
fn a_field_that_its_format_has_no_place_for_is_not_dropped_in_silence() {
    let folder = folder();
    write_rows(
        &folder,
        "a.jsonl",
        [json!({"prompt": "a", "completion": "b", "system": "c", "context": "d"})],
    );
    assert_says(&refusal(&folder, "a.jsonl --columns input=context"), &["`input`", "no place"]);
    let printed = succeeds(&mut folder.finetune("--data a.jsonl"));
    assert_says(&printed, &["`system` is not used", "instruction=prompt,output=completion"]);
    let mut row = read_lines(&folder.path("chats.jsonl")).remove(0);
    row["system"] = "c".into();
    write_rows(&folder, "a.jsonl", [row]);
    assert_says(&succeeds(&mut folder.finetune("--data a.jsonl")), &["--columns system=system"]);
}

#[test]
fn of_a_prompt_and_a_completion_that_are_messages_only_the_completion_counts() {
    let folder = folder();
    let say = |role: &str, content: &str| json!({"role": role, "content": content});
    let mut turns = [
        say("user", "Wax?"),
        say("assistant", "No."),
        say("user", "Wick?"),
        say("assistant", "Yes."),
    ];
    write_rows(&folder, "split.jsonl", [json!({"prompt": turns[..3], "completion": turns[3..]})]);
    turns[1]["weight"] = 0.into();
    write_rows(&folder, "whole.jsonl", [json!({"messages": turns})]);
    assert_eq!(losses(&folder, "split.jsonl"), losses(&folder, "whole.jsonl"));
}

#[test]
fn folders_and_globs_give_their_data_in_the_order_of_its_names() {
    let folder = folder();
    let (want, chats) = (recorded("chat", "chats", "loss"), folder.read("chats.jsonl"));
    let lines = Vec::from_iter(chats.lines());
    for (name, content) in [
        ("set/data/train-0.jsonl", lines[..2].join("\n")),
        ("set/data/train-1.json", format!("[{}]", lines[2])),
        ("set/data/test-0.jsonl", lines[3].into()),
        ("set/data/._train-0.jsonl", "\0".into()),
        ("set/dataset_infos.json", "{}".into()),
        ("set/README.md", "# Chats".into()),
        ("set/more.csv", "a,b".into()),
    ] {
        folder.write(name, content);
    }
    let named = "set/data/train-0.jsonl set/data/train-1.json";
    for data in ["set", "set/*/train-*", "**/train-?.json*", named] {
        assert_alike(&losses(&folder, data), &want[..3]);
    }
    let printed = succeeds(&mut folder.finetune("--data set --validation-data set --steps 0"));
    let validation = format!("validation loss {:.4}", want[3]);
    assert_says(&printed, &["such as set/data/test-0.jsonl", "more.csv", &validation]);
    assert_says(&refusal(&folder, "set/*.parquet"), &["none matches"]);
    assert_says(&refusal(&folder, "set/*/* --metrics set/data/log.jsonl"), &["would match it too"]);
    assert_says(&refusal(&folder, "set --metrics set/log.jsonl"), &["lies among the data"]);
}

#[test]
fn a_row_that_does_not_fit_is_refused_with_its_columns_or_left_out() {
    let folder = folder();
    let image = json!([{"role": "user", "content": [{"type": "image"}]}]);
    let pair = json!({"instruction": "a", "output": "b"});
    for (rows, flags, parts) in [
        (json!([{"q": "a", "a": "b"}]), "", &["line 1", "`q`, `a`", "--columns"][..]),
        (json!([{"text": "a"}]), "--columns text=body", &["are `text`", "in `body`"]),
        (json!([pair]), "--columns input=contxt", &["`contxt`, which no row"]),
        (json!([pair]), "--columns question=instruction", &["FIELD=COLUMN"]),
        (json!([pair, {"instruction": "a"}]), "", &["line 2", "`output`", "--skip-unusable"]),
        (json!([{"prompt": "a", "completion": "b", "label": 0}]), "", &["preference"]),
        (json!([{"messages": image}]), "", &["message 1: part 1", "`image`"]),
        (json!([{"q": "a"}]), "--skip-unusable", &["no token to predict", "are `q`"]),
    ] {
        write_rows(&folder, "a.jsonl", rows.as_array().unwrap().clone());
        assert_says(&refusal(&folder, &format!("a.jsonl {flags}")), parts);
    }
    for (array, cause) in
        [("[{\"text\": \"a\"}\n{}]", "line 2 lacks"), ("[{\"text\": \"a\"},", "ends")]
    {
        folder.write("a.json", array);
        assert_says(&refusal(&folder, "a.json"), &[cause]);
    }
    let unanswered = json!({"messages": [{"role": "user", "content": "a"}]});
    folder.write("a.jsonl", format!("{unanswered}\n{}{{}}", folder.read("chats.jsonl")));
    let flags = "a.jsonl --skip-unusable";
    assert_alike(&losses(&folder, flags), &recorded("chat", "chats", "loss"));
    let printed = succeeds(&mut folder.finetune(&format!("--data {flags}")));
    assert_says(&printed, &["2 row(s) are left out, such as line 1: it has no answer"]);
}

#[test]
fn a_text_beside_alpacas_columns_is_learned_unless_those_are_named() {
    let folder = folder();
    folder.change_json("alpaca.json", |rows| {
        rows.as_array_mut().unwrap().iter_mut().for_each(|row| row["text"] = "Wax.".into())
    });
    let printed = succeeds(&mut folder.finetune("--data alpaca.json"));
    assert_says(&printed, &["samples of text", "--columns instruction=instruction"]);
    let named = losses(&folder, "alpaca.json --columns instruction=instruction");
    assert_alike(&named, &recorded("formats", "alpaca", "loss"));
}

#[test]
fn the_header_the_lines_and_a_shown_sample_say_what_counts() {
    let folder = folder();
    let [tokens, counted] =
        ["tokens", "counted"].map(|key| recorded("chat", "chats", key).iter().sum::<f64>());
    let printed = succeeds(&mut folder.finetune("--data chats.jsonl --batch-size 4 --metrics log"));
    let step = read_lines(&folder.path("log")).remove(0);
    let share =
        format!("{tokens} tokens, {:.1}% of them count, 0 samples cut", 100. * counted / tokens);
    let norm = format!("grad norm {:.3}  lr 2.00e-5", step["grad_norm"].as_f64().unwrap());
    assert_says(&printed, &["4 samples", &share, &norm, "tokens/s"]);
    assert_eq!(step["tokens"], tokens);
    let cut = succeeds(&mut folder.finetune("--data completions.jsonl --seq-len 14"));
    assert_says(&cut, &["2 samples cut"]);

    folder.change_json("model/tokenizer.json", |json| {
        json["decoder"] = json["pre_tokenizer"].clone()
    });
    let shown = |flags: &str| folder.finetune(flags).output().unwrap().stdout;
    assert_eq!(
        shown("--data completions.jsonl --show-sample"),
        "<s>The wick is⟦ too long.</s>⟧\n".as_bytes()
    );
    assert_says(
        &String::from_utf8(shown("--data chats.jsonl --show-sample 2 --nproc 2")).unwrap(),
        &["assistant\n⟦Évite la paraffine — prends 蜜蝋.</s>\n⟧<|turn|>user", "⟦Why not?</s>\n⟧\n"],
    );
    assert_says(&refusal(&folder, "chats.jsonl --show-sample 5"), &["has 4 samples"]);
}

#[test]
fn epochs_set_the_steps() {
    let folder = folder();
    let steps = |flags| folder.losses(&format!("--data chats.jsonl --batch-size 3 {flags}")).len();
    assert_eq!(["", "--epochs 1", "--epochs 3", "--epochs 0.5"].map(steps), [2, 2, 4, 1]);
    assert_says(&refusal(&folder, "chats.jsonl --epochs 1 --steps 1"), &["--epochs", "--steps"]);
}

#[test]
fn a_validation_split_is_scored_and_not_trained_on() {
    let (folder, mut all) = (folder(), recorded("chat", "chats", "loss"));
    let split = |flags: &str| {
        let trained = losses(&folder, &format!("chats.jsonl --validation-split 0.25 {flags}"));
        (trained, read_lines(&folder.path("metrics"))[2]["validation_loss"].as_f64().unwrap())
    };
    let (mut seen, held_out) = split("");
    assert_alike(&[split("--nproc 2 --seed 5 --validate-every 1").1], &[held_out]);
    seen.push(held_out);
    [&mut seen, &mut all].into_iter().for_each(|losses| losses.sort_by(f64::total_cmp));
    assert_alike(&seen, &all);

    // A template that rewrites earlier turns makes two samples of each of these conversations.
    let chat = fixture("chat");
    folder.write("a.jsonl", std::fs::read(chat.join("reasoned.jsonl")).unwrap().repeat(2));
    let flags = "--data a.jsonl --validation-split 0.25 --chat-template";
    let printed = succeeds(folder.finetune(flags).arg(chat.join("forgetful.jinja")));
    assert_says(&printed, &["training data: 2 samples", "validation data: 2 samples"]);
    assert_says(&refusal(&folder, "a.jsonl --validation-split 5"), &["between 0 and 1"]);
}

#[test]
fn a_split_of_many_rows_has_each_of_them_once() {
    let folder = folder();
    let row = |at: usize| json!({"prompt": "Why?", "completion": " so".repeat(1 + at % 7)});
    write_rows(&folder, "a.jsonl", (0..5000).map(row));
    // The step is a whole epoch. The header adds up the index in its own pass.
    let run = |flags: &str| {
        folder.write("metrics", "");
        let run = "--data a.jsonl --steps 1 --micro-batch-tokens 1024 --metrics metrics";
        let printed = succeeds(&mut folder.finetune(&format!("{run} {flags}"))).replace(',', "");
        (printed, read_lines(&folder.path("metrics"))[0]["tokens"].as_u64().unwrap())
    };
    let (_, all) = run("--batch-size 5000");
    let (printed, trained) = run("--batch-size 3500 --validation-split 0.3 --nproc 2");
    let sizes = [("training", 3500, trained), ("validation", 1500, all - trained)];
    for (split, samples, tokens) in sizes {
        let line = printed.lines().find(|line| line.contains(&format!("{split} data:"))).unwrap();
        assert_says(line, &[&format!(" {samples} samples"), &format!(" {tokens} tokens")]);
    }
}

#[test]
fn a_wan_refuses_the_flags_of_text() {
    let folder = Folder::with("wan");
    for flags in
        ["--columns text=a", "--show-sample", "--micro-batch-tokens 8", "--validation-split 0.5"]
    {
        let flag = flags.split(' ').next().unwrap();
        assert_says(&fails(&mut folder.finetune(flags)), &[flag, "needs a language model"]);
    }
}
