//! Downloads, from a Hub of our own on the loopback interface.

use std::path::Path;

use crate::mock_hub::{Hub, TOKEN, hash};
use crate::support::*;

const PREDICTED: &str = "predicted [1, 3, ";
const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";

/// A Hub whose `main` is a Wan.
fn serving_wan() -> (Folder, Hub) {
    let folder = Folder::with("wan");
    std::fs::rename(folder.path("model"), folder.path("main")).unwrap();
    let hub = Hub::start(folder.path(""));
    (folder, hub)
}

fn cached(home: &Path, name: &str) -> std::path::PathBuf {
    let model = home.join("hub/models--owner--model");
    model
        .join("snapshots")
        .join(std::fs::read_to_string(model.join("refs/main")).unwrap())
        .join(name)
}

#[test]
fn rank_0_alone_downloads_once_and_the_cache_serves_offline() {
    let (served, home) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    llama_with_tokenizer(&served.path().join("main"));
    let hub = Hub::start(served.path().into());
    let load = || hub.load(home.path(), &["--prompt", "a cat"]);
    assert_says(
        &fails(load().env("HF_HUB_OFFLINE", "1")),
        &["has no config.json", "HF_HUB_OFFLINE"],
    );

    let online = succeeds(&mut load());
    assert_says(&online, &["rank 1 holds", "read 0 B", "a cat"]);
    let mut downloads = std::mem::take(&mut *hub.downloads.lock().unwrap());
    assert!(
        downloads[1..].iter().all(|file| file.starts_with(&hash("main"))),
        "not of one commit: {downloads:?}"
    );
    let count = downloads.len();
    downloads.sort();
    downloads.dedup();
    assert!(
        count == downloads.len()
            && downloads.iter().filter(|file| file.ends_with(".safetensors")).count() > 1,
        "{downloads:?}"
    );

    // One is what a killed download left, and the other may be another job's.
    let blobs = home.path().join("hub/models--owner--model/blobs");
    let [old, new] = [".tmpA.incomplete", ".tmpB.incomplete"].map(|name| blobs.join(name));
    std::fs::File::create(&old).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    std::fs::File::create(&new).unwrap();
    succeeds(&mut load());
    assert!(!old.exists() && new.exists());

    std::fs::write(served.path().join("down"), "503 Service Unavailable").unwrap();
    assert_says(&succeeds(&mut load()), &["only the cache is used", "a cat"]);
    assert_eq!(succeeds(load().env("HF_HUB_OFFLINE", "1")).lines().last(), online.lines().last());
}

#[test]
fn an_export_has_the_processors_files_and_names_the_repository_of_the_models_code() {
    let folder = Folder::with("chat");
    let classes = serde_json::json!({"AutoConfig": "own.Config", "AutoModel": "a/b--their.Model"});
    folder.change_json("model/config.json", |config| config["auto_map"] = classes);
    let names = ["preprocessor_config.json", "processor_config.json", "chat_template.json"];
    names.iter().for_each(|name| folder.write(&format!("model/{name}"), "{}"));
    std::fs::rename(folder.path("model"), folder.path("main")).unwrap();
    folder.write("chats.jsonl", std::fs::read(fixture("chat/chats.jsonl")).unwrap());
    let hub = Hub::start(folder.path(""));
    let export = |flags: &str| {
        let flags = format!("--model owner/model --data chats.jsonl --steps 0 {flags}");
        let mut command = folder.run("finetune", &flags);
        command.env_clear().env("HF_ENDPOINT", &hub.address).env("HF_TOKEN", TOKEN);
        succeeds(command.env("HF_HOME", folder.path("home")));
    };
    let has = |output: &str| names.map(|name| folder.path(output).join(name).exists());
    export("--output same");
    assert_eq!(has("same"), [true; 3]);
    let classes = &read_json(&folder.path("same/config.json"))["auto_map"];
    assert_eq!(classes["AutoConfig"], "owner/model--own.Config");
    assert_eq!(classes["AutoModel"], "a/b--their.Model");
    folder.write("own.jinja", folder.read("main/chat_template.jinja"));
    export("--chat-template own.jinja --output own");
    assert_eq!(has("own"), [true, true, false]);
}

#[test]
fn revision_subfolder_and_token_reach_the_hub() {
    let (served, home) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    copy_folder(&fixture("wan/model"), &served.path().join("v2/second"));
    let hub = Hub::start(served.path().into());
    let flags = ["--revision", "v2", "--subfolder", "second"];
    assert_says(
        &fails(hub.load(home.path(), &flags).env_remove("HF_TOKEN")),
        &["owner/model", "HF_TOKEN"],
    );
    assert_says(
        &fails(&mut hub.load(home.path(), &flags[2..])),
        &["owner/model/second has no config.json", "revision"],
    );
    assert_says(&succeeds(&mut hub.load(home.path(), &flags)), &["predicted [1, 3, "]);
}

#[test]
fn an_unknown_id_and_a_broken_download_are_named_and_leave_the_cache_usable() {
    let (served, home) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    copy_folder(&fixture("wan/model"), &served.path().join("main"));
    let hub = Hub::start(served.path().into());
    let mut unknown = program("load-hub");
    unknown.env_clear().env("HF_ENDPOINT", &hub.address).env("HF_HOME", home.path());
    assert_says(
        &fails(unknown.args(["--model", "owner/unknown"])),
        &["owner/unknown", "check the id"],
    );

    std::thread::scope(|scope| {
        for (fault, cause) in [
            ("nothing", "from the Hub"),
            ("error page", "502"),
            ("login page", "other than the file"),
        ] {
            scope.spawn(move || {
                let (folder, hub) = serving_wan();
                folder.write("fault", fault);
                let load = || hub.load(&folder.path("home"), &[]);
                assert_says(
                    &fails(&mut load()),
                    &["cannot download diffusion_pytorch_model.safetensors", cause],
                );
                folder.write("fault", "");
                assert_says(&succeeds(&mut load()), &[PREDICTED]);
            });
        }
    });
    assert_says(&succeeds(&mut hub.load(home.path(), &[])), &["predicted [1, 3, "]);
}

#[test]
fn only_the_expert_or_the_file_that_is_asked_for_is_downloaded() {
    let (served, home) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for folder in ["high_noise_model", "low_noise_model"] {
        let original = fixture("wan-variants/a14b-t2v/original");
        copy_folder(&original.join(folder), &served.path().join("main").join(folder));
    }
    let repacks = served.path().join("v2");
    copy_folder(&fixture("wan-variants/i2v/original"), &repacks.join("split"));
    std::fs::copy(
        repacks.join("split/diffusion_pytorch_model.safetensors"),
        repacks.join("split/i2v.safetensors"),
    )
    .unwrap();
    let hub = Hub::start(served.path().into());
    assert_says(&fails(&mut hub.load(home.path(), &[])), &["`--expert high`"]);
    for (flags, file) in [
        (&["--expert", "low"][..], "low_noise_model/diffusion_pytorch_model.safetensors"),
        (&["--revision", "v2", "--model-file", "split/i2v.safetensors"], "split/i2v.safetensors"),
    ] {
        assert_says(&succeeds(&mut hub.load(home.path(), flags)), &["predicted [1, "]);
        let mut downloads = std::mem::take(&mut *hub.downloads.lock().unwrap());
        downloads.retain(|name| name.ends_with(".safetensors"));
        assert!(matches!(&downloads[..], [only] if only.ends_with(file)), "{downloads:?}");
    }
}

#[test]
fn new_weights_load_after_a_push_that_leaves_the_config_alone_and_a_bad_blob_is_replaced() {
    let ((folder, hub), served) = (serving_wan(), format!("main/{WEIGHTS}"));
    let home = folder.path("home");
    let is_current = || std::fs::read(cached(&home, WEIGHTS)).unwrap() == folder.bytes(&served);
    succeeds(&mut hub.load(&home, &[]));
    folder.change_tensors(&served, |all| {
        all.values_mut().for_each(|weight| *weight = (&*weight * 2.).unwrap())
    });
    folder.write("commit", "second");
    succeeds(&mut hub.load(&home, &[]));
    assert!(is_current() && cached(&home, WEIGHTS).is_symlink());
    std::fs::write(cached(&home, WEIGHTS), "<html>").unwrap();
    succeeds(&mut hub.load(&home, &[]));
    assert!(is_current());
}

#[test]
fn a_transfer_that_breaks_off_or_stalls_goes_on() {
    std::thread::scope(|scope| {
        for fault in ["cut", "stall", "no ranges"] {
            scope.spawn(move || {
                let (folder, hub) = serving_wan();
                folder.write("fault", fault);
                succeeds(hub.load(&folder.path("home"), &[]).env("HF_HUB_DOWNLOAD_TIMEOUT", "1"));
                assert_eq!(
                    std::fs::read(cached(&folder.path("home"), WEIGHTS)).unwrap(),
                    folder.bytes(&format!("main/{WEIGHTS}"))
                );
                let resumed =
                    hub.downloads.lock().unwrap().iter().filter(|file| file.contains(' ')).count();
                assert!(fault == "no ranges" || resumed >= 7, "{fault}: {resumed}");
            });
        }
    });
}

#[test]
fn a_cached_pipeline_loads_whatever_ails_the_hub_and_one_that_is_not_cached_says_what() {
    let folder = Folder::with("wan");
    copy_folder(&folder.path("model"), &folder.path("main/transformer"));
    folder.write(
        "main/model_index.json",
        r#"{"transformer": ["diffusers", "WanTransformer3DModel"]}"#,
    );
    let hub = Hub::start(folder.path(""));
    let load = |home: &str| {
        let mut command = hub.load(&folder.path(home), &[]);
        command.env("HF_HUB_ETAG_TIMEOUT", "1");
        command
    };
    succeeds(&mut hub.load(&folder.path("home"), &[]));
    for (down, cause) in
        [("429 Too Many Requests", "429"), ("403 Forbidden", "gated"), ("silence", "timeout")]
    {
        folder.write("down", down);
        assert_says(&succeeds(&mut load("home")), &["only the cache is used", cause, PREDICTED]);
        assert_says(&fails(&mut load("empty")), &["cannot download config.json", cause]);
    }
    assert!(!succeeds(load("home").env("TRANSFORMERS_OFFLINE", "1")).contains("only the cache"));
}

#[test]
fn a_job_waits_for_another_that_downloads_the_same_file() {
    let (folder, hub) = serving_wan();
    let etag = hash(Some(folder.bytes(&format!("main/{WEIGHTS}"))));
    let lock = format!("home/hub/.locks/models--owner--model/{etag}.lock");
    folder.write(&lock, "");
    let held = std::fs::File::open(folder.path(&lock)).unwrap();
    held.lock().unwrap();
    let mut job = crate::run::Started::new(
        hub.load(&folder.path("home"), &[]).stdout(std::process::Stdio::null()),
        &folder.path(""),
    );
    job.wait_until(|_| folder.read("log").contains("waits for it"));
    held.unlock().unwrap();
    let (status, printed) = job.end();
    assert!(status.success() && printed.contains("waits for it"), "{printed}");
}

#[test]
fn the_token_and_the_cache_are_found_as_python_finds_them() {
    let (folder, hub) = serving_wan();
    folder.write("secrets/token", format!("{TOKEN}\n"));
    let ways: [&[(&str, &str)]; 4] = [
        &[("HF_TOKEN", &format!("{TOKEN}\n"))],
        &[("HUGGING_FACE_HUB_TOKEN", TOKEN), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")],
        &[("HF_TOKEN_PATH", "~/secrets/token")],
        &[("HF_HOME", "${HOME}/secrets")],
    ];
    let load = |cache: &str| {
        let mut command = hub.load(&folder.path("home"), &[]);
        command
            .env_remove("HF_TOKEN")
            .env("HOME", folder.path(""))
            .env("HF_HUB_CACHE", format!("$HOME/{cache}"));
        command
    };
    for (cache, variables) in ["a", "b", "c", "d"].into_iter().zip(ways) {
        succeeds(load(cache).envs(variables.iter().copied()));
        assert!(folder.path(cache).join("models--owner--model/refs/main").exists());
    }
    assert_says(
        &fails(load("e").envs([("HF_TOKEN", TOKEN), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")])),
        &["401"],
    );
}
