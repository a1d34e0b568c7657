//! The real cuDNN plans every kind of attention graph, for GPUs that are only described to it.
//!
//! A plan proves a graph's form, not its values. A process loads one cuDNN, so `.ci/cuda` runs these apart.

use candle_fsdp_kernels::gpu::cuda::cudnn::plan_for;
use candle_fsdp_kernels::gpu::{AttentionGraph, Pass};
use candle_fsdp_kernels::{Attention, Dropout, Float};
use serde_json::json;

/// Each option alone and with the others, and then the flagship's sizes. `true` gives the keys lengths.
fn cases(capability: u32) -> Vec<(Float, Attention, bool)> {
    let sizes = |queries, keys, key_heads, causal| Attention {
        batch: 2,
        queries,
        keys,
        heads: 6,
        key_heads,
        head_size: 64,
        causal,
        ..Attention::default()
    };
    let wan =
        |keys| Attention { batch: 1, heads: 12, head_size: 128, ..sizes(32_760, keys, 12, false) };
    let mut cases = vec![(Float::Bf16, wan(32_760), false), (Float::Bf16, wan(512), true)];
    // The backward pass of the 14B model takes some of its heads at a time.
    cases.push((Float::Bf16, Attention { heads: 40, key_heads: 40, ..wan(32_760) }, false));
    for (float, key_heads) in [(Float::F16, 6), (Float::Bf16, 2)] {
        cases.push((float, sizes(256, 256, key_heads, true), false));
        cases.push((float, sizes(200, 200, key_heads, true), true));
        for tokens in [256, 200] {
            let sizes = sizes(tokens, tokens, key_heads, true);
            cases.push((float, Attention { window: Some(70), ..sizes }, false));
        }
        cases.push((float, sizes(100, 300, key_heads, true), false));
    }
    cases.extend([false, true].map(|padded| (Float::Bf16, sizes(300, 77, 2, false), padded)));
    // These are BERT's and GPT-2's, and then Gemma 2's.
    let dropout = Some(Dropout { key: [0; 32], threshold: u32::MAX / 10, factor: 1. / 0.9 });
    cases.push((Float::Bf16, Attention { dropout, ..sizes(200, 200, 6, false) }, true));
    cases.push((Float::F16, Attention { dropout, ..sizes(256, 256, 6, true) }, false));
    if capability == 90 {
        let capped = Attention { window: Some(70), cap: Some(50.), ..sizes(200, 200, 2, true) };
        cases.push((Float::Bf16, Attention { head_size: 256, ..capped }, false));
        cases.push((Float::Bf16, Attention { dropout, ..capped }, false));
    }
    cases
}

fn plan_all(capability: u32, multiprocessors: usize, shared_bytes: usize) {
    let properties = json!({
        "deviceName": "described", "deviceVer": capability * 10, "multiProcessorCount": multiprocessors,
        "warpSize": 32, "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": shared_bytes,
        "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0, "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
        "totalGlobalMem": 85_000_000_000u64, "l2CacheSize": 40 << 20, "smClockRateKHz": 1_410_000,
        "memClockRateKHz": 1_593_000, "memoryBusWidth": 5120, "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [i32::MAX, 65535, 65535], "supportCoopLaunch": 1, "driverVer": 13000, "pciDeviceId": 0,
        "isTccDriver": 0, "cudaDeviceId": 0
    });
    let mut faults = Vec::new();
    for (float, sizes, has_key_lengths) in cases(capability) {
        for pass in [Pass::Forward, Pass::Backward, Pass::DeterministicBackward] {
            let graph = AttentionGraph::new(pass, float, &sizes, has_key_lengths);
            let expected = graph.expected_workspace();
            match plan_for(&graph, capability, &properties.to_string()) {
                // `--plan` counts on this much.
                Ok(bytes) if bytes <= expected + expected / 16 + (1 << 20) => {}
                Ok(bytes) => faults.push(format!("{graph:?} wants {bytes} bytes, not {expected}")),
                Err(cause) => faults.push(format!("{graph:?}: {cause}")),
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs the real cuDNN, which stand-in/for-planning gives it"]
fn for_an_a100() {
    plan_all(80, 108, 166_912);
}

#[test]
#[ignore = "needs the real cuDNN, which stand-in/for-planning gives it"]
fn for_an_h100() {
    plan_all(90, 132, 232_448);
}
