//! What a steady step asks of the GPU: the host's waits, the bus, launches, and what may overlap.

use candle_core::DType;
use serde_json::json;

use super::trace::{self, Event};
use crate::support::*;

const WIDTH: u64 = 64;
/// The bytes of a clip's latents and of its text, in f32.
const CLIP_BYTES: i64 = 4 * (4 * 2 * 8 * 8 + 16 * 32);

#[derive(Clone, Copy, Debug)]
enum Model {
    Wan,
    Llama,
}

/// Rank 0's trace of a job in bf16, with one sample for each rank in a step.
fn train(model: Model, blocks: usize, steps: usize, flags: &str) -> Vec<Event> {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let (config, data, file, tensors) = match model {
        Model::Wan => (
            json!({
                "_class_name": "WanTransformer3DModel", "num_layers": blocks, "num_attention_heads": 2,
                "attention_head_dim": WIDTH / 2, "in_channels": 4, "out_channels": 4, "text_dim": 32,
                "freq_dim": 32, "ffn_dim": 128
            }),
            "clips",
            "clips/0.safetensors",
            vec![("latents", noise((4, 2, 8, 8), 0)), ("prompt_embeds", noise((16, 32), 1))],
        ),
        Model::Llama => (
            json!({
                "model_type": "llama", "num_hidden_layers": blocks, "vocab_size": 96, "hidden_size": WIDTH,
                "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2
            }),
            "rows.safetensors",
            "rows.safetensors",
            vec![(
                "input_ids",
                (noise((4, 40), 0).abs().unwrap() * 95.).unwrap().to_dtype(DType::U32).unwrap(),
            )],
        ),
    };
    ["model", "clips"].into_iter().for_each(|name| std::fs::create_dir(path(name)).unwrap());
    std::fs::write(path("model/config.json"), config.to_string()).unwrap();
    candle_core::safetensors::save(&tensors.into_iter().collect(), path(file)).unwrap();
    let flags =
        format!("--device cuda --random-init --nproc 2 --batch-size 2 --steps {steps} {flags}");
    let mut finetune = program("finetune");
    finetune.args(flags.split_whitespace()).arg("--model").arg(path("model"));
    succeeds(finetune.arg("--data").arg(path(data)).env("STAND_IN_TRACE", folder.path()));
    trace::read(folder.path(), 0)
}

/// The traces of two jobs, of which the second is a step longer.
struct SteadyStep([Vec<Event>; 2]);

impl SteadyStep {
    fn of(model: Model, blocks: usize, flags: &str) -> Self {
        Self([2, 3].map(|steps| train(model, blocks, steps, flags)))
    }

    fn sum(&self, term: impl Fn(&Event) -> u64) -> i64 {
        let [shorter, longer] =
            self.0.each_ref().map(|events| events.iter().map(&term).sum::<u64>());
        longer as i64 - shorter as i64
    }

    fn count(&self, counts: impl Fn(&Event) -> bool) -> i64 {
        self.sum(|event| counts(event).into())
    }

    fn bytes(&self, kind: &str) -> i64 {
        self.sum(|event| if event.kind == kind { event.bytes } else { 0 })
    }

    fn attention(&self, pass: &str) -> i64 {
        self.count(|event| event.kind == "attention" && event.name == pass)
    }
}

#[test]
fn at_any_depth_the_host_waits_twice_and_only_the_batch_crosses_the_bus() {
    for (model, flags) in [
        (Model::Wan, ""),
        (Model::Wan, "--nproc 1 --batch-size 1"),
        (Model::Wan, "--activation-checkpointing --ema-decay 0.9 --lora-rank 8"),
        (Model::Llama, "--activation-checkpointing --keep-attention"),
        (Model::Llama, "--nproc 4 --shard-size 2 --batch-size 4"),
    ] {
        let [shallow, deep] = [2, 7].map(|blocks| {
            let step = SteadyStep::of(model, blocks, flags);
            assert_eq!(step.count(|event| event.kind == "plan"), 0, "plans must be kept");
            // The watchdog polls beside the work, and holds nothing up.
            let waits = step.count(|event| event.kind == "wait" && event.thread != "nccl-watchdog");
            // Each weight's shard sends its sum of squares, as one f32.
            let sums = 4 * step.count(|event| event.name.contains("adamw"));
            let downloaded = step.bytes("download");
            assert!(downloaded <= sums + 16, "{model:?} {flags}: {downloaded} bytes came down");
            let uploaded = step.bytes("upload");
            assert!(uploaded <= 2 * CLIP_BYTES, "{model:?} {flags}: {uploaded} bytes went up");
            waits
        });
        assert_eq!([shallow, deep], [2, 2], "{model:?} {flags}");
    }
}

#[test]
fn offloaded_shards_cross_on_the_side_stream_through_pinned_memory_that_is_kept() {
    let [shallow, deep] =
        [2, 3].map(|blocks| SteadyStep::of(Model::Llama, blocks, "--cpu-offload"));
    let shard = (3 * WIDTH * WIDTH + 3 * WIDTH * 128 + 2 * WIDTH) as i64 / 2;
    let compute = deep.0[0].iter().find(|event| event.kind == "attention").unwrap().stream;
    let of_a_block = |kind: &str| {
        let bytes = |event: &Event| {
            let is_staged = event.kind == kind && event.name == "pinned" && event.stream != compute;
            if is_staged { event.bytes } else { 0 }
        };
        let staged = deep.sum(bytes) - shallow.sum(bytes);
        // Attention also uploads the lengths of its queries and keys, in each pass.
        assert!(deep.bytes(kind) - shallow.bytes(kind) - staged <= 16);
        staged
    };
    // The weights go up in bf16 for each pass, and their gradients come down in f32.
    assert_eq!([of_a_block("upload"), of_a_block("download")], [2 * 2 * shard, 4 * shard]);
    assert_eq!(deep.count(|event| event.kind == "pin" || event.name.contains("adamw")), 0);
}

#[test]
fn offloaded_activations_cross_once_each_way_and_the_host_does_not_wait_for_them() {
    let flags = "--offload-activations --sequence-parallel 2 --batch-size 1 --token-tiles 8";
    let [shallow, deep] = [3, 4].map(|blocks| SteadyStep::of(Model::Wan, blocks, flags));
    // A rank has 16 tokens in bf16.
    for kind in ["download", "upload"] {
        let pinned = |event: &Event| {
            if event.kind == kind && event.name == "pinned" { event.bytes } else { 0 }
        };
        assert_eq!(deep.sum(pinned) - shallow.sum(pinned), 16 * 2 * WIDTH as i64, "{kind}");
    }
    assert_eq!(deep.count(|event| event.kind == "wait" && event.thread != "nccl-watchdog"), 2);
    assert_eq!(deep.count(|event| event.kind == "pin"), 0);
}

#[test]
fn a_wan_block_takes_few_launches_and_with_kept_attention_attends_once() {
    for (flags, most_launches, forward_passes) in [
        ("", 340, 2),
        ("--activation-checkpointing", 370, 4),
        ("--activation-checkpointing --keep-attention", 370, 2),
    ] {
        let [two, three] = [2, 3].map(|blocks| SteadyStep::of(Model::Wan, blocks, flags));
        let launches = three.count(Event::is_launch) - two.count(Event::is_launch);
        assert!(launches <= most_launches, "{flags}: {launches} launches");
        assert_eq!(
            ["forward", "backward"].map(|pass| three.attention(pass)),
            [3 * forward_passes, 3 * 2]
        );
    }
}

/// A Llama layer is one unit, with one pass of attention each way.
#[test]
fn gathers_and_reductions_overlap_the_units_beside_them() {
    const LAYERS: usize = 5;
    let events = train(Model::Llama, LAYERS, 3, "");
    let all = |kind: &str, name: &str| {
        Vec::from_iter(events.iter().filter(|event| event.kind == kind && event.name == name))
    };
    let (gathers, reductions) =
        (all("collective", "all-gather"), all("collective", "reduce-scatter"));
    let (forward, backward) = (all("attention", "forward"), all("attention", "backward"));
    assert_eq!([forward.len(), backward.len()], [3 * LAYERS; 2]);
    // The first step learns the order of the units.
    for pass in [&forward, &backward].into_iter().flat_map(|all| all.chunks(LAYERS).skip(1)) {
        for (layer, pair) in pass.windows(2).enumerate() {
            let needed = gathers.iter().rfind(|gather| pair[1].follows(gather)).unwrap();
            assert!(
                needed.may_overlap(pair[0]),
                "{layer}: {needed:?} does not overlap {:?}",
                pair[0]
            );
        }
    }
    for pair in backward.chunks(LAYERS).skip(1).flat_map(|pass| pass.windows(2)) {
        let own = reductions.iter().find(|reduction| reduction.follows(pair[0])).unwrap();
        assert!(own.may_overlap(pair[1]), "{own:?} does not overlap {:?}", pair[1]);
    }
}
