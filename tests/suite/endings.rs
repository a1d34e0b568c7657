//! However a run of `finetune` ends, its last good step is saved.

use std::process::{Command, Stdio};
use std::time::Duration;

use candle_core::Tensor;
use rustix::process::{Signal, kill_process};

use crate::run::{Run, Started};
use crate::support::*;
use crate::toy::names_in;

const ENDLESS: &str = "--steps 1000000 --batch-size 2 --metrics metrics.jsonl";

fn start(folder: &Folder, command: &mut Command) -> Started {
    let mut job = Started::new(command, &folder.path(""));
    job.wait_for_step(2);
    job
}

/// The weights in `saved` must be those of a run with these `flags` that ended by itself.
#[track_caller]
fn assert_is_result_of(folder: &Folder, saved: &str, flags: &str) {
    succeeds(&mut folder.finetune(&format!("--batch-size 2 --output unbroken {flags}")));
    let [got, want] = [saved, "unbroken"].map(|name| read_weights(&folder.path(name)));
    assert!(!want.is_empty() && want.iter().all(|(name, want)| values(&got[name]) == values(want)));
}

#[test]
fn every_stop_signal_saves_and_is_not_restarted() {
    for (signal, flags) in [
        (Signal::HUP, "--nproc 1"),
        (Signal::USR1, "--nproc 2"),
        (Signal::USR2, "--nproc 2 --max-restarts 1"),
    ] {
        let run = Run::new("llama-tied", flags);
        // A job keeps ignoring a signal that it inherits as ignored, as under `nohup cargo test`.
        let (finetune, mut env) = (run.command(ENDLESS), Command::new("env"));
        env.arg("--default-signal").arg(finetune.get_program()).args(finetune.get_args());
        let mut job = Started::new(env.current_dir(run.path("")), &run.path(""));
        job.wait_for_step(2);
        match signal {
            Signal::USR2 => assert!(job.signal_rank(1, signal)),
            _ => kill_process(job.launcher(), signal).unwrap(),
        }
        let (status, printed) = job.end();
        assert_eq!(status.code(), Some(128 + signal.as_raw()), "{printed}");
        assert_eq!(run.saved(), [format!("step-{:08}", run.logged_steps())]);
    }
}

#[test]
fn nohup_keeps_a_job_going_and_a_signal_with_no_checkpoints_saves_the_weights() {
    let folder = Folder::with("llama-tied");
    let (finetune, mut nohup) =
        (folder.finetune(&format!("{ENDLESS} --nproc 2 --output out")), Command::new("nohup"));
    nohup
        .current_dir(folder.path(""))
        .arg(finetune.get_program())
        .args(finetune.get_args())
        .stdout(Stdio::null());
    let mut job = start(&folder, &mut nohup);
    job.signal_all(Signal::HUP);
    job.wait_for_step(job.logged_steps() + 10);
    job.signal_all(Signal::TERM);
    let (status, printed) = job.end();
    assert_eq!(status.code(), Some(143), "{printed}");
    assert_eq!(names_in(&folder.path("out")), ["interrupted"]);
    let steps = read_lines(&folder.path("metrics.jsonl")).len();
    assert_is_result_of(&folder, "out/interrupted", &format!("--nproc 2 --steps {steps}"));
}

#[test]
fn a_closed_stderr_ends_nothing() {
    let run = Run::new("llama-tied", "--nproc 2 --seed 1");
    // The second run has a warning to print too.
    for flags in ["", "--resume --lr 1e-3"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let (mut command, before) =
            (run.command(&format!("{ENDLESS} {flags}")), run.logged_steps());
        let mut job = Started::as_it_is(command.stderr(writer), &run.path(""));
        job.wait_for_step(before + 2);
        job.signal_all(Signal::INT);
        assert_eq!(job.end().0.code(), Some(130));
        assert_eq!(run.saved().last(), Some(&format!("step-{:08}", run.logged_steps())));
    }
}

#[test]
fn a_loss_that_is_not_finite_saves_the_step_before_it() {
    let (folder, flags) = (Folder::with("wan"), "--nproc 2 --no-shuffle --steps 3 --batch-size 2");
    let good = folder.bytes("clips/5.safetensors");
    folder.change_tensors("clips/5.safetensors", |clip| {
        clip.insert(
            "latents".into(),
            (Tensor::ones_like(&clip["latents"]).unwrap() * f64::NAN).unwrap(),
        );
    });
    assert_says(
        &fails(&mut folder.finetune(&format!("{flags} --output out"))),
        &["in step 3", "step 2 are saved"],
    );
    assert_is_result_of(&folder, "out/interrupted", "--nproc 2 --no-shuffle --steps 2");

    let resumable = format!("{flags} --checkpoint-dir run --resume --accept-changes --output out");
    assert_says(&fails(&mut folder.finetune(&resumable)), &["saved step 2;"]);
    folder.write("clips/5.safetensors", good);
    assert_says(&succeeds(&mut folder.finetune(&resumable)), &["resuming after step 2"]);
    assert_is_result_of(&folder, "out", flags);
}

#[test]
fn a_clip_that_is_moved_away_saves_the_last_whole_step() {
    let (folder, flags) = (Folder::with("wan"), "--nproc 2 --batch-size 3 --no-sync");
    let resumable = format!("{flags} --checkpoint-dir run --resume --output out");
    let job = start(&folder, &mut folder.finetune(&format!("{ENDLESS} {resumable}")));
    std::fs::rename(folder.path("clips/3.safetensors"), folder.path("away")).unwrap();
    let ((status, printed), steps) = (job.end(), read_lines(&folder.path("metrics.jsonl")).len());
    assert_eq!(status.code(), Some(1));
    assert_says(&printed, &["clips/3.safetensors", &format!("saved step {steps};")]);
    std::fs::rename(folder.path("away"), folder.path("clips/3.safetensors")).unwrap();
    succeeds(&mut folder.finetune(&format!("{resumable} --steps {}", steps + 2)));
    assert_is_result_of(&folder, "out", &format!("{flags} --steps {}", steps + 2));
}

#[test]
fn a_log_that_cannot_be_written_does_not_stop_training() {
    let folder = Folder::with("llama-tied");
    let printed =
        succeeds(&mut folder.finetune("--nproc 2 --steps 3 --metrics /dev/full --output out"));
    assert_eq!(printed.matches("No space left").count(), 1, "{printed}");
    assert_says(&printed, &["step 3/3", "saved in out"]);
}

#[test]
fn checkpoints_are_saved_by_the_clock_unless_steps_are_given() {
    for (flags, kept) in [("", 1), ("--checkpoint-minutes 0", 3), ("--checkpoint-every 2", 2)] {
        let run = Run::new("llama-tied", "--nproc 2 --steps 3");
        run.finish(flags);
        assert_eq!(run.saved().len(), kept, "{flags}");
    }
}

#[test]
fn a_job_that_was_suspended_for_longer_than_its_timeout_goes_on() {
    let folder = Folder::with("llama-tied");
    let mut job = start(&folder, &mut folder.finetune(&format!("{ENDLESS} --nproc 4 --timeout 5")));
    // The others are then surely waiting for the last rank, and look at the time before it runs again.
    assert!(job.signal_rank(3, Signal::STOP));
    std::thread::sleep(Duration::from_millis(300));
    job.signal_all(Signal::STOP);
    std::thread::sleep(Duration::from_secs(6));
    (0..3).for_each(|rank| assert!(job.signal_rank(rank, Signal::CONT)));
    std::thread::sleep(Duration::from_millis(300));
    job.signal_all(Signal::CONT);
    let goal = job.logged_steps() + 5;
    job.wait_for_step(goal);
    assert!(job.logged_steps() >= goal, "{}", job.end().1);
}
