//! `finetune --config`, the settings that a run saves, and `--help`.

use crate::run::Run;
use crate::support::*;

const CASE: &str = "llama-tied";
const FLAGS: &str = "--nproc 2 --steps 2 --batch-size 3 --lr 2e-3 --no-shuffle --fp8-communication \
    --lora-rank 2 --lora-target *.q_proj,*.v_proj --param-group *.q_proj.*,lr=1e-2 --param-group *,weight-decay=0.5";
const SAME_AS_FILE: &str = r#"
nproc = 2
steps = 0x2
batch_size = 3 # either spelling
lr = 2e-3
no-shuffle = true
no-sync = false
fp8-communication = true
lora-rank = "2"
lora-target = ["*.q_proj", '*.v_proj']
param-group = ["*.q_proj.*,lr=1e-2", "*,weight-decay=0.5"]
"#;

fn with_file(content: &str, flags: &str) -> Run {
    let run = Run::new(CASE, &format!("--config run.toml {flags}"));
    std::fs::write(run.path("run.toml"), content).unwrap();
    run
}

fn finished(run: Run) -> Run {
    run.finish("");
    run
}

#[test]
fn a_file_trains_as_its_flags_do_and_so_do_the_saved_settings() {
    let typed = finished(Run::new(CASE, FLAGS));
    let windows = format!("\u{feff}{}", SAME_AS_FILE.replace('\n', "\r\n"));
    finished(with_file(&windows, "")).assert_equals(&typed);

    let settings = |run: &Run| std::fs::read_to_string(run.path("out/finetune.toml")).unwrap();
    assert_says(&settings(&typed), &["\nlr = 2e-3\n", "\n# max-grad-norm = 1\n"]);
    let again = Run::new(CASE, "");
    succeeds(
        program("finetune")
            .current_dir(again.path(""))
            .arg("--config")
            .arg(typed.path("out/finetune.toml")),
    );
    again.assert_equals(&typed);
    assert!(settings(&again).lines().skip(2).eq(settings(&typed).lines().skip(2)));
}

#[test]
fn a_run_that_resumes_is_repeated_with_another_folder_of_checkpoints() {
    let run = finished(Run::new(CASE, "--steps 2 --resume"));
    let again = "--config out/finetune.toml --checkpoint-dir run-again --output again".split(' ');
    let printed = succeeds(program("finetune").current_dir(run.path("")).args(again));
    assert_says(&printed, &["step 1/2"]);
    let weights = |name: &str| std::fs::read(run.path(name).join("model.safetensors")).unwrap();
    assert!(weights("again") == weights("out"));
}

#[test]
fn flags_override_the_file_and_replace_its_lists() {
    let file = "steps = 9\nlr = 1\nno-shuffle = true\nlora-rank = 2\nlora-target = ['*.k_proj']\n";
    let flags = "--steps 1 --lr 1e-3 --lora-target *.q_proj";
    finished(with_file(file, &format!("{flags} --unset no_shuffle")))
        .assert_equals(&finished(Run::new(CASE, &format!("{flags} --lora-rank 2"))));
}

#[test]
fn saved_settings_replace_an_earlier_runs_but_not_the_users_own() {
    let (run, own) = (Run::new(CASE, ""), "# Worth keeping.\nsteps = 3\n");
    let path = run.path("out/finetune.toml");
    run.finish("--steps 1");
    run.finish("--steps 2 --resume");
    assert_says(&std::fs::read_to_string(&path).unwrap(), &["\nsteps = 2\n"]);
    std::fs::write(&path, own).unwrap();
    assert_says(&run.finish("--config out/finetune.toml --resume"), &["settings are not saved"]);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), own);
}

#[test]
fn saved_text_stays_text() {
    for name in ["007", "1_0", "1e3", "true", "'a'", "a \"b\"\\\n\u{7f}é"] {
        let run = Run::new(CASE, "--steps 1");
        succeeds(run.command("--metrics").arg(name));
        std::fs::remove_file(run.path(name)).unwrap();
        let again = "--config out/finetune.toml --unset checkpoint-dir".split(' ');
        succeeds(program("finetune").current_dir(run.path("")).args(again));
        assert!(run.path(name).is_file(), "{name:?}");
    }
}

#[test]
fn a_wrong_key_or_value_is_refused_with_its_line() {
    for (line, cause) in [
        ("bach-size = 2", "did you mean `batch-size`?"),
        ("learning_rate = 1", "did you mean `lr`?"),
        ("max_train_epochs = 1", "the flags that --help lists"),
        ("config = 'other.toml'", "`config` is not a setting"),
        ("[optimizer]\nlr = 1", "move `lr` out of it"),
        ("[[dataset]]\nbatch_size = 1", "move `batch_size` out of it"),
        ("lora.rank = 1", "did you mean `lora-rank`?"),
        ("warmup_steps = 2", "given twice"),
        ("lr = -1", "a number of at least 0"),
        ("lr = [1, 2]", "takes a string or a number"),
        ("lr-schedule = 'cosin'", "cosine"),
        ("no-shuffle = 'false'", "true or false"),
        ("steps 3", "expected `=`, in `steps 3`"),
    ] {
        let run = with_file(&format!("# A run.\nwarmup-steps = 1\n{line}\n"), "");
        assert_says(&fails(&mut run.command("")), &["run.toml", "line 3", cause]);
    }
    let run = with_file("lora-alpha = 2", "");
    for (flags, cause) in [
        ("", "--lora-rank"),
        ("--unset lr", "--unset names `lr`"),
        ("--config absent.toml", "absent.toml"),
        ("--config /dev/null", "regular file"),
    ] {
        assert_says(&fails(&mut run.command(flags)), &[cause]);
    }
}

#[test]
fn ranks_that_read_different_files_stop() {
    let run = with_file("lr = 1", "");
    std::fs::rename(run.path("run.toml"), run.path("0.toml")).unwrap();
    std::fs::write(run.path("1.toml"), "lr = 2").unwrap();
    let mut job = program("candle-fsdp-run");
    job.current_dir(run.path(""))
        .args(["--nproc", "2", "sh", "-c", r#"exec "$0" --model m --data d --config $RANK.toml"#])
        .arg(program("finetune").get_program());
    assert_says(&fails(&mut job), &["differs between ranks", "--lr=1", "--lr=2"]);
}

#[test]
fn help_has_every_flag_under_a_topic() {
    let help = succeeds(program("finetune").arg("-h"));
    let topic = |heading: &str| {
        let section = help.split("\n\n").find(|section| section.starts_with(heading)).unwrap();
        let words =
            section.lines().filter_map(|line| line.split(' ').find(|word| word.starts_with("--")));
        Vec::from_iter(words)
    };
    assert_eq!(topic("Options:"), ["--help", "--version"]);
    assert_eq!(topic("Config file:"), ["--config", "--unset"]);
    assert!(
        topic("Model:").contains(&"--random-init") && topic("Data:").contains(&"--chat-template")
    );
}
