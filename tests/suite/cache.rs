//! The cached file of tokens, and documents that are tokenised a part at a time.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::Result;
use candle_core::{Device, Tensor};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::processes::by_hand;
use crate::support::*;

const CACHED: &str = "--data chats.jsonl --cache-dir cache --batch-size 1";
const WRITES: &str = "caching the data in";

fn folder() -> Folder {
    let folder = Folder::with("chat");
    folder.write("chats.jsonl", std::fs::read(fixture("chat/chats.jsonl")).unwrap());
    folder
}

fn files_in(folder: &Folder, name: &str) -> Vec<PathBuf> {
    folder.path(name).read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// What a checkpoint says of the data: its samples, and a CRC of all their ids and labels.
#[track_caller]
fn checksum(folder: &Folder, flags: &str) -> Value {
    std::fs::remove_dir_all(folder.path("run")).ok();
    let flags = format!("{flags} --steps 1 --batch-size 1 --checkpoint-dir run");
    succeeds(folder.finetune(&flags).env("XDG_CACHE_HOME", folder.path("home")));
    read_json(&folder.path("run/step-00000001/manifest.json"))["settings"]["data"].take()
}

#[test]
fn data_has_the_checksums_that_the_first_release_stored() {
    let (folder, texts) = (folder(), fixture("formats/texts.jsonl"));
    assert_eq!(checksum(&folder, "--data chats.jsonl"), "4 samples with the checksum a9f6ea66");
    let [texts, rows] =
        [texts, fixture("inputs/padded.safetensors")].map(|own| own.display().to_string());
    let mixed = format!("--data {texts} chats.jsonl {rows} {texts} --seq-len 64");
    assert_eq!(checksum(&folder, &mixed), "8 samples with the checksum dc6bdaaa");
}

/// Prose, and long runs in which a tokenizer's choices depend on what lies far away. Each is longer than a window.
fn hard_text() -> String {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let words = [
        "the", " wax", " a", "b", "ab ", "\n\n", "  ", "é", "蜜蝋", "\\", "\"", "🕯️", "</s>", "64",
    ];
    let mut prose =
        |count| String::from_iter((0..count).map(|_| *words.choose(&mut random).unwrap()));
    let (start, middle, end) = (prose(50_000), prose(999), prose(999));
    let digits = String::from_iter((0..130_000).map(|_| random.random_range('1'..='2')));
    format!("x{start} x{}{middle}1{digits}\n{}\n{end}x", "a".repeat(130_001), " ".repeat(70_000))
}

/// Makes the folder's model take the tokenizer `json`, and compares `data` with the tokens of the whole `text`.
#[track_caller]
fn assert_tokens_of_whole(folder: &Folder, json: Value, text: &str, data: &str) -> Result<()> {
    folder.write("model/tokenizer.json", json.to_string());
    let tokenizer = candle_fsdp_finetune::tokenizer(json.to_string().into(), None)?;
    let whole = tokenizer.encode_fast(format!("{text}</s>"), true).unwrap();
    let mut ids = Vec::from_iter(whole.get_ids().iter().map(|id| i64::from(*id)));
    let (rows, mut labels) = (ids.len().div_ceil(64), ids.clone());
    ids.resize(rows * 64, 0);
    labels.resize(rows * 64, -100);
    let table = |all| Tensor::from_vec(all, (rows, 64), &Device::Cpu);
    let tensors = [("input_ids", table(ids)?), ("labels", table(labels)?)];
    candle_core::safetensors::save(&tensors.into(), folder.path("whole.safetensors"))?;
    let want = checksum(folder, "--data whole.safetensors");
    assert_eq!(checksum(folder, &format!("--data {data} --seq-len 64")), want);
    Ok(())
}

#[test]
fn a_long_document_has_the_tokens_that_it_would_have_as_a_whole() -> Result<()> {
    let (folder, text) = (folder(), hard_text());
    folder.write("a.txt", format!("\u{feff}\r\n{}\r\n \r\n", text.replace('\n', "\r\n")));
    let bytes = read_json(&folder.path("model/tokenizer.json"));
    let mut unsplit = read_json(&fixture("inputs/llama-2-tokenizer.json"));
    let more = [["a", "a"], ["aa", "aa"], ["▁", "▁"], ["1", "2"], ["12", "1"], ["\n", "▁▁"]];
    for token in more.iter().flat_map(|pair| [pair[0].into(), pair[1].into(), pair.concat()]) {
        let vocabulary = unsplit["model"]["vocab"].as_object_mut().unwrap();
        let id = vocabulary.len();
        vocabulary.entry(token).or_insert(id.into());
    }
    unsplit["model"]["merges"].as_array_mut().unwrap().extend(more.map(Value::from));
    // Like Llama 3's, this one takes digits three at a time, and white space up to its last line end.
    let mut split = unsplit.clone();
    let pattern = json!({"Regex": r"\d{1,3}|[▁\n]*\n|\p{L}+"});
    split["normalizer"] = split["normalizer"]["normalizers"][1].take();
    split["pre_tokenizer"] =
        json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false});
    for json in [bytes, unsplit, split] {
        assert_tokens_of_whole(&folder, json, &text, "a.txt")?;
    }
    Ok(())
}

#[test]
fn a_line_of_json_may_have_a_text_of_any_length_and_nothing_else() -> Result<()> {
    let folder = folder();
    let text = "Melt \"the\" wax \\\\ é🕯\n".repeat(40_000) + "now";
    let line = json!({"id": "\"text\"", "text": text, "more": -1.5e3}).to_string();
    folder.write(
        "a.jsonl",
        line.replace('🕯', "\\ud83d\\udd6f").replace("wax", "\\u0077\\u0061\\u0078"),
    );
    let json = read_json(&folder.path("model/tokenizer.json"));
    assert_tokens_of_whole(&folder, json, &text, "a.jsonl")?;
    assert_eq!(files_in(&folder, "home/candle-fsdp/data").len(), 2, "large data is cached unasked");

    let chat = |bytes: usize| {
        let turns = [
            json!({"role": "user", "content": "Why?"}),
            json!({"role": "assistant", "content": "@"}),
        ];
        let line = json!({"messages": turns}).to_string();
        folder.write("a.jsonl", line.replace('@', &"So. ".repeat(bytes / 4)));
        "--data a.jsonl --seq-len 64 --cache-dir cache"
    };
    assert_eq!(checksum(&folder, chat(1 << 20)), checksum(&folder, chat(400)));
    assert_says(&fails(&mut folder.finetune(chat(33 << 20))), &["line 1 is larger than 32 MiB"]);
    Ok(())
}

#[test]
fn the_cache_is_used_until_the_data_the_tokenizer_the_template_or_a_setting_changes() {
    let folder = folder();
    let run = |flags: &str| succeeds(&mut folder.finetune(&format!("{CACHED} --steps 0 {flags}")));
    assert_says(&run("--seq-len 64"), &[WRITES, "--seq-len cuts"]);
    let again = run("--seq-len 64 --nproc 2 --seed 1");
    assert!(!again.contains(WRITES) && again.matches("--seq-len cuts").count() == 1, "{again}");
    assert_says(&run(""), &[WRITES]);
    let mut before = folder.losses(CACHED);
    for (name, old, new) in [
        ("chats.jsonl", "too long", "too lung"),
        ("model/tokenizer.json", "\"add_prefix_space\":false", "\"add_prefix_space\":true"),
        ("model/tokenizer_config.json", "\"bos_token\": \"<s>\"", "\"bos_token\": \"</s>\""),
        ("model/chat_template.jinja", "Be brief", "Be grief"),
    ] {
        let modified = folder.path(name).metadata().unwrap().modified().unwrap();
        folder.write(name, folder.read(name).replace(old, new));
        File::open(folder.path(name)).unwrap().set_modified(modified).unwrap();
        let now = folder.losses(CACHED);
        assert_ne!(now, std::mem::replace(&mut before, now.clone()), "{name}");
        assert_eq!(now, folder.losses("--data chats.jsonl --batch-size 1"), "{name}");
    }
}

#[test]
fn a_damaged_file_is_written_again_and_what_a_killed_job_left_is_removed() {
    let folder = folder();
    let (want, cached) = (folder.losses(CACHED), files_in(&folder, "cache").remove(0));
    let whole = std::fs::read(&cached).unwrap();
    let flipped = [&[whole[0] ^ 1], &whole[1..]].concat();
    for damaged in [&whole[..whole.len() / 2], &flipped, &[]] {
        std::fs::write(&cached, damaged).unwrap();
        std::fs::write(cached.with_extension("tokens.partial-abc"), &whole[..9]).unwrap();
        std::fs::write(cached.with_extension("lock"), "").unwrap();
        assert_eq!(folder.losses(&format!("{CACHED} --nproc 2")), want);
        assert_eq!(files_in(&folder, "cache"), std::slice::from_ref(&cached));
        assert_eq!(std::fs::read(&cached).unwrap(), whole);
    }
    let printed = fails(&mut folder.finetune("--data chats.jsonl --cache-dir chats.jsonl/cache"));
    assert_says(&printed, &["cannot write in --cache-dir"]);
}

#[test]
fn a_file_that_is_cut_short_under_a_run_ends_it_with_an_error() -> Result<()> {
    let folder = folder();
    let flags = format!("{CACHED} --steps 1000000");
    let mut run = folder.finetune(&flags).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("training data:")));
    let cached = File::options().write(true).open(files_in(&folder, "cache").remove(0))?;
    cached.set_len(cached.metadata()?.len() / 2)?;
    assert_says(&String::from_iter(lines), &["can no longer be read"]);
    assert!(!run.wait()?.success());
    Ok(())
}

#[test]
fn a_second_job_waits_for_the_first_ones_file() -> Result<()> {
    let folder = folder();
    succeeds(&mut folder.finetune(CACHED));
    let cached = files_in(&folder, "cache").remove(0);
    std::fs::rename(&cached, folder.path("aside"))?;
    let lock = File::create(cached.with_extension("lock"))?;
    lock.lock()?;
    let mut second = folder.finetune(CACHED).stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(second.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert_says(&lines.next().unwrap(), &["waiting for another job"]);
    std::fs::rename(folder.path("aside"), &cached)?;
    lock.unlock()?;
    assert!(lines.all(|line| !line.contains(WRITES)) && second.wait()?.success());
    Ok(())
}

#[test]
fn a_rank_that_sees_neither_the_data_nor_the_cache_is_sent_the_tokens() -> Result<()> {
    let (first, second) = (folder(), Folder::with("chat"));
    let flags = "--data chats.jsonl --cache-dir cache --batch-size 2 --no-shuffle --lr 0";
    let want = first.losses(&format!("{flags} --nproc 2"));
    // In the first round the second rank cannot make its cache, since a file has that name.
    second.write("cache", "");
    for round in 0..2 {
        let mut other = by_hand(&mut second.finetune(flags), 1, 4180 + round).spawn()?;
        first.write("log", "");
        succeeds(by_hand(first.finetune(flags).args(["--metrics", "log"]), 0, 4180 + round));
        assert!(other.wait()?.success());
        let steps = read_lines(&first.path("log"));
        assert_eq!(Vec::from_iter(steps.iter().map(|step| step["loss"].as_f64().unwrap())), want);
        std::fs::remove_file(second.path("cache")).ok();
    }
    let [own, sent] = [&first, &second].map(|folder| std::fs::read(&files_in(folder, "cache")[0]));
    assert_eq!(own?, sent?);
    Ok(())
}
