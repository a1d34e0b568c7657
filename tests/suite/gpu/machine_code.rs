//! What NVIDIA's own compilers make of our kernels and graphs, which takes no GPU.

use std::collections::BTreeSet;
use std::process::Command;

use candle_fsdp_kernels::gpu::SOURCE;
use candle_fsdp_kernels::gpu::cuda::nvrtc;

use super::trace;
use crate::support::*;

const MAX_REGISTERS: usize = 64;
/// These write a few numbers for a whole block, or a byte for each element.
const NO_VECTOR_STORE: [&str; 4] = ["digest", "largest_finite", "sum_pieces", "fp8_encode"];
/// A thread of these takes one element from each of many places. Its neighbours take the elements beside those.
const NO_VECTORS: [&str; 5] = ["unfold", "fold", "filter_points", "input_points", "tile_outputs"];

/// `kernel__gelu__8__Bf16__F32` has `gelu` and 8.
fn name_and_lanes(entry: &str) -> (&str, &str) {
    let mut parts = entry.split("__").skip(1);
    (parts.next().unwrap(), parts.next().unwrap())
}

/// The number before `unit` in each line of the assembler's report that has one.
fn numbers(report: &str, unit: &str) -> Vec<usize> {
    let number = |line: &str| line.split_once(unit)?.0.rsplit(' ').next()?.parse().ok();
    report.lines().filter_map(number).collect()
}

/// Returns what is wrong with them.
fn faults(entries: &[String], capability: u32) -> Vec<String> {
    let compiled =
        nvrtc::compile(entries, capability, &["--ptxas-options=-v", "--no-cache"]).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), compiled.cubin).unwrap();
    let listing = succeeds(Command::new("nvdisasm").arg("-c").arg(file.path()));
    let mut faults = Vec::new();
    for entry in entries {
        let mut expect = |holds: bool, what: &str| {
            faults.extend((!holds).then(|| format!("{entry} for sm_{capability}: {what}")));
        };
        let part = |text: &str, start: String, next: &str| {
            text.split_once(&start).unwrap().1.split(next).next().unwrap().to_owned()
        };
        let report = part(&compiled.log, format!("entry function '{entry}'"), "entry function");
        for unit in [" bytes stack frame", " bytes spill stores", " bytes spill loads"] {
            expect(numbers(&report, unit) == [0], &report);
        }
        expect(matches!(numbers(&report, " registers")[..], [..=MAX_REGISTERS]), &report);

        let (code, (name, lanes)) =
            (part(&listing, format!("\n{entry}:"), ".section"), name_and_lanes(entry));
        let has_vector =
            |op: &str| code.lines().any(|line| line.contains(op) && line.contains(".128"));
        if lanes != "1" && !NO_VECTORS.contains(&name) {
            expect(has_vector("LDG"), "no 128-bit load");
            expect(has_vector("STG") || NO_VECTOR_STORE.contains(&name), "no 128-bit store");
        }
    }
    faults
}

/// The instantiations are those that `gpu-check` runs.
#[test]
fn gpu_check_passes_and_its_kernels_use_vectors_and_do_not_spill() {
    let folder = tempfile::tempdir().unwrap();
    let printed =
        succeeds(program("gpu-check").arg("--small").env("STAND_IN_TRACE", folder.path()));
    assert_says(&printed, &["13 passed, 0 failed"]);
    let names = trace::read(folder.path(), 0).into_iter().map(|event| event.name);
    let entries = BTreeSet::from_iter(names.filter(|name| name.starts_with("kernel__")));
    let entries = Vec::from_iter(entries);

    let kernels = SOURCE.split("\nKERNEL(").skip(1).map(|text| text.split_once(')').unwrap().0);
    let in_vectors =
        entries.iter().map(|entry| name_and_lanes(entry)).filter(|(_, lanes)| *lanes != "1");
    let in_vectors = BTreeSet::from_iter(in_vectors.map(|(name, _)| name));
    assert_eq!(Vec::from_iter(kernels.filter(|name| !in_vectors.contains(name))), [""; 0]);

    // This test ends last, so it would otherwise leave the other cores idle.
    let faults = std::thread::scope(|scope| {
        let entries = &entries;
        let threads =
            [80, 90, 120].map(|capability| scope.spawn(move || faults(entries, capability)));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
