//! The stand-ins find each kind of fault, in the programs of `stand-in/planted.cpp`.

use std::path::Path;
use std::process::Command;

use crate::support::*;

#[test]
fn each_planted_fault_is_found_and_none_once_it_is_mended() {
    let folder = std::env::var_os("STAND_IN").expect("run this test with .ci/on-stand-in");
    for (name, report) in [
        ("read-before-write", "race"),
        ("write-during-read", "race"),
        ("early-free", "use after free"),
        ("use-after-free", "use after free"),
        ("unwritten-in-a-kernel", "unwritten memory"),
        ("unwritten-in-a-product", "unwritten memory"),
        ("out-of-bounds", "out of bounds"),
        ("misaligned", "misaligned"),
        ("empty-grid", "empty grid"),
        ("no-context", "no context"),
        ("short-stride", "leading dimension"),
        ("pinned-memory-reused", "pinned memory changed"),
        ("upload-during-download", "uploaded during a download"),
        ("other-count", "mismatched collectives"),
        ("other-collective", "mismatched collectives"),
        ("event-before-collective", "race"),
    ] {
        let mut planted = Command::new(Path::new(&folder).join("planted"));
        planted.env_remove("STAND_IN_FAULTS").arg(name);
        let printed = succeeds(&mut planted);
        // Which stream runs first decides whether an early free is seen before it happens or after.
        assert!(
            printed.contains(report) || name == "early-free" && printed.contains("race"),
            "{name}: {printed}"
        );
        assert_eq!(succeeds(planted.arg("mended")), "", "{name}");
    }
}

#[test]
fn a_fault_fails_the_run_whatever_the_program_returns() {
    let planted = Path::new(&std::env::var_os("STAND_IN").unwrap()).join("planted");
    let mut run = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.ci/on-stand-in"));
    assert_says(&fails(run.arg(planted).arg("use-after-free")), &["saw 1 fault(s)"]);
}
