//! `candle-fsdp-checkpoint`, and the committed checkpoint of format 1.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use candle_core::{DType, Shape, Tensor};
use candle_fsdp::checkpoint::{Checkpoint, Checkpoints};
use candle_fsdp::optim::Ema;
use candle_fsdp::{Export, Mesh, Placement, ShardConfig, Sharded, ShardedVarBuilder};
use serde_json::json;

use crate::support::*;
use crate::toy::*;

fn tool(verb: &str, paths: &[&Path]) -> Command {
    let mut command = program("candle-fsdp-checkpoint");
    command.arg(verb).args(paths);
    command
}

#[test]
fn a_converted_checkpoint_is_what_the_run_would_have_exported() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [original, other, run, want, got] =
        ["original", "other", "run", "want", "got"].map(|name| folder.path().join(name));
    llama_with_tokenizer(&original);
    llama_with_tokenizer(&other);
    for file in names_in(&other).iter().filter(|name| name.ends_with(".safetensors")) {
        flip_a_bit(&other.join(file), |len| len - 4);
    }
    on_mesh(3, 3, |mesh| {
        let (files, model) = llama(&original, mesh, ShardConfig::new())?;
        let (_, teacher) = llama(&original, mesh, ShardConfig::new().freeze("*"))?;
        let checkpoints = Checkpoints::create(&run, mesh.all())?.settings(&json!({"lr": 0.25}))?;
        let mut checkpoints = checkpoints.origin(&model, &files)?.origin(&teacher, &files)?;
        model.vars().iter().try_for_each(|var| var.set(&(var.detach() * 1.5)?))?;
        checkpoints.save(7, &[("model", &model), ("teacher", &teacher), ("data", &Position(7))])?;
        Ok(Export::like(&files, &want)?.dtype(DType::F32).prefix("a.").save(&model)?)
    })?;
    let described = succeeds(&mut tool("describe", &[&run]));
    assert_says(
        &described,
        &[
            "step 7, format 1",
            "3 rank(s)",
            "network `teacher`",
            "(21 frozen",
            "state `data`",
            "lr: 0.25",
        ],
    );

    let convert = |network| {
        let mut command = tool("convert", &[&run, &got]);
        command.args(["--network", network]);
        command
    };
    succeeds(convert("model").args(["--dtype", "f32", "--prefix", "a."]));
    assert!(got.join("tokenizer.json").exists());
    assert_same_files(&got, &want);

    assert_says(
        &fails(&mut tool("convert", &[&run, &got])),
        &["name one of its networks: [model, teacher]"],
    );
    assert_says(&fails(&mut convert("teacher")), &["give the base model", "original"]);
    assert_says(&fails(convert("teacher").arg("--base").arg(&other)), &["other values"]);
    assert_says(&fails(convert("model").arg("--adapter")), &["no LoRA adapters"]);
    assert_says(&fails(convert("model").args(["--weights", "data"])), &["no state `data`"]);
    assert_says(
        &fails(tool("convert", &[&run, &original]).args(["--network=model", "--overwrite"])),
        &["would overwrite the original"],
    );
    assert_says(
        &fails(&mut tool("convert", &[&run, &run.join("step-00000007")])),
        &["is a checkpoint"],
    );
    assert_same_files(&got, &want);

    succeeds(convert("teacher").arg("--base").arg(&original));
    let (got, want) = (read_weights(&got), read_weights(&original));
    assert!(
        got.len() == want.len()
            && want.iter().all(|(name, want)| values(&got[name]) == values(want))
    );
    Ok(())
}

#[test]
fn verifying_finds_a_flipped_bit_anywhere() -> Result<()> {
    let folder = saved_run(&[1])?;
    let checkpoint = folder.path().join("step-00000001");
    assert_says(&succeeds(&mut tool("verify", &[&checkpoint])), &["step 1 is whole"]);
    for name in names_in(&checkpoint) {
        let path = checkpoint.join(&name);
        for at in (0..path.metadata()?.len() as usize).step_by(23) {
            flip_a_bit(&path, |_| at);
            assert_fails(
                Checkpoint::open(&checkpoint).and_then(|opened| opened.verify()),
                &[&name],
            );
            flip_a_bit(&path, |_| at);
        }
    }
    flip_a_bit(&checkpoint.join("part-00001.safetensors"), |len| len - 1);
    assert_says(
        &fails(&mut tool("verify", &[folder.path()])),
        &["part-00001", "does not match its checksum"],
    );
    assert_says(&fails(&mut tool("verify", &[&checkpoint.join("manifest.json")])), &["is a file"]);
    assert_says(
        &fails(&mut tool("verify", &[&fixture("wan")])),
        &["neither a manifest.json nor checkpoints"],
    );
    Ok(())
}

/// Edits a manifest and gives it a checksum again, as the format's page describes.
fn rewrite(manifest: &Path, edit: impl FnOnce(&mut serde_json::Value)) -> Result<()> {
    let mut fields = read_json(manifest);
    fields.as_object_mut().unwrap().remove("crc32");
    edit(&mut fields);
    let rest = &fields.to_string()[1..];
    let bit = |crc: u32, _| (crc >> 1) ^ (0xedb8_8320 * (crc & 1));
    let crc32 = !rest.bytes().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(byte), bit));
    Ok(std::fs::write(manifest, format!("{{\"crc32\": {crc32},\n{rest}"))?)
}

#[test]
fn a_later_format_is_refused_and_not_skipped() -> Result<()> {
    let folder = saved_run(&[1, 2])?;
    rewrite(&folder.path().join("step-00000002/manifest.json"), |fields| {
        *fields = json!({"format": 2})
    })?;
    let outcome = on_mesh(2, 2, |mesh| Ok(Run::new(mesh)?.resume(folder.path())?));
    assert_fails(outcome, &["has format 2", "reads only format 1"]);
    Ok(())
}

#[test]
fn a_manifest_that_contradicts_its_parts_is_an_error() -> Result<()> {
    for (pointer, value) in [
        ("/tensors/model~1gain/shape", json!([1u64 << 40, 1u64 << 40])),
        ("/tensors/model~1gain/shape", json!([2])),
        ("/tensors/model~1gain/dtype", json!("F4")),
        ("/tensors/model~1running_sum/part_of_rank", json!([0, 5])),
        ("/networks/model/weights/gain/shape", json!([1u64 << 40, 1u64 << 40])),
        ("/parts", json!([])),
    ] {
        let folder = saved_run(&[1])?;
        let manifest = folder.path().join("step-00000001/manifest.json");
        rewrite(&manifest, |fields| *fields.pointer_mut(pointer).unwrap() = value)?;
        assert_fails(Checkpoint::open(folder.path()), &["manifest.json"]);
    }
    Ok(())
}

#[test]
fn a_moving_average_resumes_on_another_mesh_and_converts_to_a_model() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [run_folder, want, got] = ["run", "want", "got"].map(|name| folder.path().join(name));
    let start = |mesh: &Mesh| {
        let run = Run::with(mesh, ShardConfig::new())?;
        anyhow::Ok((Ema::new(&run.model, 0.75)?, run))
    };
    let saved = on_mesh(2, 2, |mesh| {
        let (mut ema, mut run) = start(mesh)?;
        run.train_to(2)?;
        ema.update()?;
        Checkpoints::create(&run_folder, mesh.all())?
            .save(2, &[("model", &run.model), ("ema", &ema)])?;
        ema.with_average(|| Export::new(&want, mesh.all())?.save(&run.model))?;
        ema.update()?;
        ema.with_average(|| run.weights())
    })?;
    on_mesh(3, 3, |mesh| {
        let (mut ema, mut run) = start(mesh)?;
        Checkpoint::load(
            &run_folder,
            mesh.all(),
            &mut [("model", &mut run.model), ("ema", &mut ema)],
        )?;
        ema.update()?;
        assert_eq!(ema.with_average(|| run.weights())?, saved[0]);
        assert_ne!(run.weights()?, saved[0]);
        Ok(())
    })?;
    succeeds(tool("convert", &[&run_folder, &got]).args(["--weights", "ema"]));
    assert_same_files(&got, &want);
    Ok(())
}

/// A weight of each kind that format 1 knows. Its values are in `format-1/trained`, and before that in `model`.
fn sample(folder: &str, mesh: &Mesh, placement: Placement) -> Result<Sharded<Whole<Vec<Tensor>>>> {
    let place =
        move |name: &str, _: &Shape| if name == "matrix" { placement } else { Placement::Elements };
    let config = ShardConfig::new().freeze("frozen").placement(place);
    let builder = ShardedVarBuilder::from_folder(fixture("format-1").join(folder), mesh, config)?;
    Ok(builder.build(|vb| {
        Ok(Whole(vec![
            vb.get((3, 5), "matrix")?,
            vb.get((), "scalar")?,
            vb.get(7, "frozen")?,
            vb.get((3, 2), "experts.{}.bias")?,
            vb.to_dtype(DType::I64).get(2, "counts")?,
        ]))
    })?)
}

/// The first release wrote it. If this fails, mend the reader: the fixture must never change.
#[test]
fn the_committed_checkpoint_of_format_1_loads_on_any_mesh_and_converts() -> Result<()> {
    let (checkpoint, trained) = (fixture("format-1/run"), fixture("format-1/trained"));
    for (ranks, shard_size, placement) in [
        (1, 1, Placement::Elements),
        (2, 2, Placement::Dimension(0)),
        (3, 3, Placement::Elements),
        (4, 2, Placement::Dimension(1)),
    ] {
        on_mesh(ranks, shard_size, |mesh| {
            let (mut model, want) =
                (sample("model", mesh, placement)?, sample("trained", mesh, placement)?);
            let (mut optimizer, mut position) = (Momentum::new(model.vars())?, Position(0));
            let resumed = Checkpoint::load(
                &checkpoint,
                mesh.all(),
                &mut [
                    ("model", &mut model),
                    ("optimizer", &mut optimizer),
                    ("data", &mut position),
                ],
            )?;
            assert_eq!((resumed.step, optimizer.lr), (12, 0.1 / 3.));
            assert_eq!(position.0, 100 + mesh.all().rank() as u64 % 4);
            for name in ["matrix", "scalar", "frozen", "experts.{}.bias", "counts"] {
                assert_eq!(values(&model.full_tensor(name)?), values(&want.full_tensor(name)?));
            }
            for (var, velocity) in &optimizer.velocities {
                assert_eq!(values(velocity), values(&(var.detach() * 2.)?));
            }
            Ok(())
        })?;
    }
    let converted = tempfile::tempdir()?;
    Checkpoint::open(&checkpoint)?.verify()?;
    succeeds(
        tool("convert", &[&checkpoint, converted.path()])
            .arg("--base")
            .arg(fixture("format-1/model")),
    );
    let (got, want) = (read_weights(converted.path()), read_weights(&trained));
    assert_eq!(got.len(), want.len());
    for (name, want) in want {
        assert_eq!(
            (values(&got[&name]), got[&name].dtype()),
            (values(&want), want.dtype()),
            "{name}"
        );
    }
    Ok(())
}
