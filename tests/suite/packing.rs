//! `--micro-batch-tokens`, which must not change the result.

use std::num::NonZeroUsize;

use anyhow::Result;
use candle_fsdp::World;
use candle_fsdp::data::{DataLoader, Dataset, Draw, LastBatch, Sampler};
use serde_json::Value;

use crate::clips::assert_alike;
use crate::support::*;

/// Samples that are their own lengths.
struct Lengths(Vec<usize>);

impl Dataset for Lengths {
    type MicroBatch = Vec<usize>;

    fn samples(&self) -> usize {
        self.0.len()
    }

    fn tokens(&self, sample: usize) -> usize {
        self.0[sample]
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Vec<usize>> {
        Ok(draws.iter().map(|draw| self.0[draw.sample]).collect())
    }
}

/// Each rank's micro-batches of one batch of all the `lengths`.
fn dealt(lengths: &[usize], ranks: usize, limit: usize) -> Result<Vec<Vec<Option<Vec<usize>>>>> {
    World::threads(ranks, |world| {
        let sampler = Sampler::new(lengths.len(), lengths.len(), LastBatch::Uneven)?;
        let mut loader = DataLoader::new(Lengths(lengths.into()), sampler, world)?
            .micro_batch_tokens(NonZeroUsize::new(limit).unwrap());
        let own = loader.next_batch()?.collect::<Result<Vec<_>, _>>()?;
        assert_eq!(loader.last_batch_tokens(), lengths.iter().sum::<usize>());
        Ok(own)
    })
}

#[test]
fn micro_batches_keep_to_the_limit_and_are_filled_evenly() -> Result<()> {
    let lengths = Vec::from_iter((0..40).map(|at| at * at % 61));
    for (ranks, limit) in [(1, 64), (3, 50), (4, 1), (7, 100), (3, 9999)] {
        let got = dealt(&lengths, ranks, limit)?;
        assert!(got.iter().all(|rank| rank.len() == got[0].len()) && !got[0].contains(&None));
        let all = Vec::from_iter(got.into_iter().flatten().flatten());
        assert!(all.iter().all(|own| own.len() == 1 || own.iter().sum::<usize>() <= limit));
        let [mut seen, mut want] = [all.concat(), lengths.clone()];
        [&mut seen, &mut want].into_iter().for_each(|all| all.sort());
        assert_eq!(seen, want);
    }
    assert_eq!(dealt(&[1, 9, 2, 3, 3], 2, 100)?, [[Some(vec![9])], [Some(vec![3, 3, 2, 1])]]);
    assert_eq!(dealt(&[5, 6, 7], 2, 8)?, [[Some(vec![7]), Some(vec![5])], [Some(vec![6]), None]]);
    Ok(())
}

/// The losses, gradient norms and validation losses of a run.
#[track_caller]
fn numbers(folder: &Folder, flags: &str) -> Vec<f64> {
    let common = "--metrics log --batch-size 5 --lr 1e-2 --adam-eps 1e-4 --validate-every 1";
    succeeds(&mut folder.finetune(&format!("{common} {flags}")));
    let steps = read_lines(&folder.path("log"));
    std::fs::remove_file(folder.path("log")).unwrap();
    let of = |step: &Value| {
        ["loss", "grad_norm", "validation_loss"].map(|key| step[key].as_f64().unwrap())
    };
    steps.iter().flat_map(of).collect()
}

#[test]
fn packed_conversations_train_as_unpacked_ones_on_any_mesh_and_after_a_resume() {
    let folder = Folder::with("chat");
    let data =
        ["chat/chats.jsonl", "formats/alpaca.json", "formats/completions.jsonl"].map(fixture);
    let data = Vec::from_iter(data.iter().map(|path| path.display().to_string())).join(" ");
    let run =
        |flags: &str| numbers(&folder, &format!("--data {data} --validation-split 0.3 {flags}"));
    let want = run("--steps 3");
    for flags in [
        "4096",
        "120 --nproc 3 --activation-checkpointing",
        "400 --nproc 4 --shard-size 2 --no-sync",
        "400 --nproc 4 --sequence-parallel 2 --token-tiles 16",
    ] {
        assert_alike(&run(&format!("--steps 3 --micro-batch-tokens {flags}")), &want);
    }
    let first = run("--steps 1 --checkpoint-dir run --micro-batch-tokens 150 --nproc 2");
    let rest = run("--steps 3 --checkpoint-dir run --resume --micro-batch-tokens 500 --nproc 3");
    assert_alike(&[first, rest].concat(), &want);
}

#[test]
fn packed_rows_train_as_padded_ones_with_experts_and_adapters() {
    let data = fixture("inputs/padded.safetensors");
    for (case, flags) in [("moe-smooth", "--expert-parallel 2"), ("llama-tied", "--lora-rank 2")] {
        let folder = Folder::with(case);
        let flags =
            format!("--data {0} --validation-data {0} --steps 2 --nproc 2 {flags}", data.display());
        let packed = numbers(&folder, &format!("{flags} --micro-batch-tokens 16"));
        assert_alike(&packed, &numbers(&folder, &flags));
    }
}

#[test]
fn a_plan_and_a_memory_limit_take_the_tokens_of_a_micro_batch() {
    let folder = Folder::with("llama-tied");
    let plan = |flags: &str| -> Value {
        let mut command = folder.finetune(&format!("--plan json --seq-len 100 {flags}"));
        serde_json::from_slice(&command.output().unwrap().stdout).unwrap()
    };
    let activations = |plan: &Value| plan["highest"]["activations"].as_f64().unwrap();
    let packed = plan("--micro-batch-tokens 250 --memory-limit 1");
    assert_eq!([&packed["micro_batch_tokens"], &packed["micro_batches"]], [250, 4]);
    assert!(!packed["advice"]["flags"].to_string().contains("--micro-batch-size"));
    let [two, three] = [2, 3].map(|rows| activations(&plan(&format!("--micro-batch-size {rows}"))));
    assert!((two..three).contains(&activations(&packed)), "{two} {three} {packed}");
    assert_eq!(plan("--micro-batch-tokens 9999")["micro_batch_tokens"], 800);

    let limited = folder.losses("--micro-batch-tokens 30 --memory-limit 1 --nproc 2");
    assert_alike(&limited, &folder.losses(""));
    let printed = succeeds(&mut folder.finetune("--micro-batch-tokens 2"));
    assert_says(&printed, &["more than --micro-batch-tokens"]);
    let both = fails(&mut folder.finetune("--micro-batch-tokens 64 --micro-batch-size 2"));
    assert_says(&both, &["cannot be used with"]);
}
