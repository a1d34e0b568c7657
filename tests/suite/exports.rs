//! Writing and reading the Hub's layout: whole and split, of models and of optimizers.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::checkpoint::{Checkpoints, Import};
use candle_fsdp::{
    Export, Mesh, ModelFiles, ShardConfig, ShardedVarBuilder, Source, Strictness, World,
};
use serde_json::json;

use crate::support::*;
use crate::toy::*;

fn import(folder: &Path, mesh: &Mesh) -> Result<Import> {
    Ok(Import::new(&ModelFiles::open(Source::new(folder), mesh.all())?))
}

#[test]
fn an_import_finds_a_tied_weight_under_either_name_and_refuses_two_that_differ() -> Result<()> {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    let (folder, mesh) = (Folder::with("llama-tied"), Mesh::sharded(&World::single()?)?);
    let (_, model) = llama(&folder.path("model"), &mesh, ShardConfig::new())?;
    let table = read_weights(&folder.path("model"))[EMBEDDING].clone();
    let load = || {
        import(&folder.path("model"), &mesh)?
            .strictness(Strictness::Strict)
            .load(&model)
            .map_err(anyhow::Error::from)
    };
    folder.change_tensors("model/model.safetensors", |all| {
        drop(all.insert("lm_head.weight".into(), table.ones_like().unwrap()))
    });
    assert_says(&load().unwrap_err().to_string(), &["`lm_head.weight` with different values"]);
    folder.change_tensors("model/model.safetensors", |all| drop(all.remove(EMBEDDING)));
    load()?;
    assert_eq!(model.full_tensor(EMBEDDING)?.min_all()?.to_scalar::<f32>()?, 1.);
    Ok(())
}

#[test]
fn a_split_export_has_an_index_a_prefix_and_tied_weights_once() -> Result<()> {
    let (original, folder) = (fixture("llama-tied/model"), tempfile::tempdir()?);
    on_mesh(4, 2, |mesh| {
        let (files, model) = llama(&original, mesh, ShardConfig::new())?;
        let export = Export::like(&files, folder.path())?.max_file_size(1500).prefix("net.");
        Ok(export.dtype(DType::F16).save(&model)?)
    })?;
    let (want, index) =
        (read_weights(&original), read_json(&folder.path().join("model.safetensors.index.json")));
    let homes = index["weight_map"].as_object().unwrap();
    let (mut total, mut sizes) = (0, HashMap::<_, Vec<usize>>::new());
    for (name, want) in &want {
        let file = homes[&format!("net.{name}")].as_str().unwrap();
        let got = &candle_core::safetensors::load(folder.path().join(file), &Device::Cpu)?
            [&format!("net.{name}")];
        assert_eq!((values(got), got.dims()), (values(&want.to_dtype(DType::F16)?), want.dims()));
        total += 2 * got.elem_count();
        sizes.entry(file).or_default().push(2 * got.elem_count());
    }
    assert_eq!((homes.len(), &index["metadata"]["total_size"]), (want.len(), &json!(total)));
    assert!(sizes.values().all(|sizes| sizes.len() == 1 || sizes.iter().sum::<usize>() <= 1500));
    assert!(
        sizes.values().any(|sizes| sizes.len() > 1) && sizes.values().any(|sizes| sizes[0] > 1500)
    );
    assert!(sizes.contains_key(&*format!("model-00001-of-{:05}.safetensors", sizes.len())));
    assert_eq!(read_json(&folder.path().join("config.json"))["torch_dtype"], "float16");
    Ok(())
}

#[test]
fn a_note_that_cannot_be_a_file_is_refused_before_training() -> Result<()> {
    let folder = tempfile::tempdir()?;
    on_mesh(1, 1, |mesh| {
        let (files, model) = llama(&fixture("llama-tied/model"), mesh, ShardConfig::new())?;
        for name in ["", ".", "..", "a/b", "a/", "config.json"] {
            let export = Export::like(&files, folder.path())?.note(name, b"text");
            assert_fails(export.reserve(&model), &["cannot name a note"]);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_export_over_an_older_one_leaves_nothing_stale_that_would_be_loaded() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for name in ["adapter_config.json", "model-best.safetensors", "notes.txt"] {
        std::fs::write(folder.path().join(name), "not ours")?;
    }
    let two = [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
    ];
    let whole = ["model.safetensors"];
    for (step, size, names) in [
        (1, u64::MAX, &whole[..]),
        (2, 100, &[]),
        (3, 500, &two),
        (4, 500, &two),
        (5, 10_000, &whole),
    ] {
        on_mesh(2, 2, |mesh| {
            let mut run = Run::new(mesh)?;
            Export::new(folder.path(), mesh.all())?
                .max_file_size(size)
                .save(&run.train_to(step)?.model)?;
            let loaded =
                Run::of(ShardedVarBuilder::from_folder(folder.path(), mesh, frozen_base())?)?;
            assert_eq!(loaded.weights()?, run.weights()?);
            Ok(())
        })?;
        let mut want =
            [names, &["adapter_config.json.old", "model-best.safetensors", "notes.txt"]].concat();
        want.sort();
        assert!(
            names.is_empty() || names_in(folder.path()) == want,
            "{:?}",
            names_in(folder.path())
        );
    }
    Ok(())
}

#[test]
fn an_asynchronous_export_is_of_the_moment_of_the_call_and_equals_a_plain_one() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |kind: &str, step: u64| folder.path().join(format!("{kind}-{step}"));
    on_mesh(4, 2, |mesh| {
        let export = |folder| {
            anyhow::Ok(Export::new(folder, mesh.all())?.max_file_size(300).dtype(DType::BF16))
        };
        let (mut run, mut behind) = (Run::new(mesh)?, export(at("behind", 1))?.asynchronous()?);
        for step in [1, 2] {
            behind = behind.in_folder(at("behind", step))?;
            for export in [&export(at("plain", step))?, &behind] {
                export.save_state("optimizer", &run.train_to(step)?.optimizer)?;
                export.save(&run.model)?;
            }
            run.train_to(step + 1)?;
        }
        let own = Export::new(at("host", mesh.all().rank() as u64), mesh.all())?;
        assert_fails(own.asynchronous(), &["not on a disk that all ranks share"]);
        Ok(())
    })?;
    for step in [1, 2] {
        assert_same_files(&at("behind", step), &at("plain", step));
    }
    Ok(())
}

#[test]
fn an_export_clears_what_a_killed_one_left_but_not_a_checkpoint_in_flight() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (world, unfinished) = (World::single()?, folder.path().join(".candle-fsdp-partial-0"));
    let checkpoints = Checkpoints::create(folder.path(), &world)?;
    std::fs::create_dir(&unfinished)?;
    Export::new(folder.path(), &world)?;
    assert!(unfinished.exists());
    drop(checkpoints);
    Export::new(folder.path(), &world)?;
    assert!(!unfinished.exists());
    Ok(())
}

#[test]
fn nothing_is_cleared_while_an_export_is_in_flight() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let unfinished = folder.path().join(".candle-fsdp-partial-0");
    on_mesh(1, 1, |mesh| {
        let export = Export::new(folder.path(), mesh.all())?.asynchronous()?;
        export.save(&Run::new(mesh)?.model)?;
        std::fs::create_dir(&unfinished)?;
        Export::new(folder.path(), mesh.all())?;
        Checkpoints::create(folder.path(), mesh.all())?;
        assert!(unfinished.exists());
        export.wait()?;
        Ok(Export::new(folder.path(), mesh.all()).map(drop)?)
    })?;
    assert_eq!(names_in(folder.path()), ["model.safetensors"]);
    Ok(())
}

#[test]
fn the_files_of_another_model_are_set_aside_and_never_meet_the_wrong_weights() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |name| folder.path().join(name);
    std::fs::write(at("vocab.json"), "stale")?;
    std::fs::write(at("vocab.json.old"), "older")?;
    on_mesh(1, 1, |mesh| {
        let (files, model) = llama(&fixture("llama-tied/model"), mesh, ShardConfig::new())?;
        let export = Export::like(&files, folder.path())?;
        export.save(&model)?;
        assert!(!at("vocab.json").exists());
        assert_eq!(std::fs::read(at("vocab.json.old"))?, b"older");
        assert_eq!(std::fs::read(at("vocab.json.old-2"))?, b"stale");

        // This stops the next save among its renames, as a kill could.
        std::fs::remove_file(at("config.json"))?;
        std::fs::create_dir(at("config.json"))?;
        assert_fails(export.save(&model), &["config.json"]);
        assert!(!at("model.safetensors").exists());
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_failed_asynchronous_export_reaches_every_rank_and_leaves_no_scraps() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::create_dir_all(folder.path().join("model.safetensors/inside"))?;
    on_mesh(3, 3, |mesh| {
        let export = Export::new(folder.path(), mesh.all())?.asynchronous()?;
        export.save(&Run::new(mesh)?.model)?;
        assert_fails(export.wait(), &["an export failed", "model.safetensors"]);
        Ok(())
    })?;
    assert_eq!(names_in(folder.path()), ["model.safetensors"]);
    Ok(())
}

#[test]
fn a_model_an_optimizer_and_a_schedule_go_out_whole_or_split_and_come_back_on_another_mesh()
-> Result<()> {
    for size in [u64::MAX, 200] {
        let folder = tempfile::tempdir()?;
        let want = on_mesh(2, 2, |mesh| {
            let (mut run, export) = (Run::new(mesh)?, Export::new(folder.path(), mesh.all())?);
            let export = export.max_file_size(size).prefix("toy.");
            export.save(&run.train_to(3)?.model)?;
            export.save_state("optimizer", &run.optimizer)?;
            export.save_state("schedule", &run.position)?;
            for name in ["", "../up", "model", "config"] {
                assert_fails(export.save_state(name, &run.position), &["cannot name"]);
            }
            run.train_to(6)?.weights()
        })?;
        assert_eq!(read_weights(folder.path())["toy.layers.1.weight.velocity"].dims(), [7, 7]);
        assert_eq!(folder.path().join("optimizer.safetensors.index.json").exists(), size == 200);
        assert_eq!(read_json(&folder.path().join("schedule.json")), json!({"toy.steps": 3}));
        on_mesh(6, 3, |mesh| {
            let mut run = Run::of(ShardedVarBuilder::from_seed(8, mesh, frozen_base()))?;
            let import = import(folder.path(), mesh)?.prefix("toy.").strictness(Strictness::Strict);
            import.load(&run.model)?;
            import.load_state("optimizer", &mut run.optimizer)?;
            import.load_state("schedule", &mut run.position)?;
            assert_near(&run.train_to(6)?.weights()?, &want[0]);

            assert_fails(
                import.load_state("schedule", &mut run.optimizer),
                &["has no `gain.velocity`"],
            );
            run.optimizer.velocities.pop();
            assert_fails(
                import.load_state("optimizer", &mut run.optimizer),
                &["not loaded: layers.1.weight.velocity"],
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn loading_into_a_built_model_reports_names_and_changes_nothing_if_it_refuses() -> Result<()> {
    let (folder, run_folder) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let save = |name: &str, tensors: [(&str, Tensor); 2]| {
        std::fs::create_dir(folder.path().join(name))?;
        let path = folder.path().join(name).join("model.safetensors");
        anyhow::Ok(candle_core::safetensors::save(&HashMap::from(tensors), path)?)
    };
    save("some", [("base.weight", noise((7, 5), 1)), ("other", noise(2, 0))])?;
    save("misshapen", [("base.weight", noise((7, 5), 1)), ("gain", noise(2, 0))])?;
    save("foreign", [("a", noise(1, 1)), ("b", noise(2, 0))])?;
    on_mesh(3, 3, |mesh| {
        let mut run = Run::new(mesh)?;
        let load = |name, strictness| {
            anyhow::Ok(
                import(&folder.path().join(name), mesh)?.strictness(strictness).load(&run.model)?,
            )
        };
        let mut want = run.weights()?;
        assert_fails(
            load("some", Strictness::Strict),
            &["missing: [base.bias, gain,", "unexpected: [other]"],
        );
        assert_fails(load("some", Strictness::AllowUnexpected), &["missing: [base.bias"]);
        assert_fails(load("misshapen", Strictness::NonStrict), &["`gain` is [2]"]);
        assert_fails(load("foreign", Strictness::NonStrict), &["does not fit"]);
        assert_eq!(run.weights()?, want);

        let report = load("some", Strictness::NonStrict)?;
        assert_eq!((report.missing.len(), report.unexpected), (7, vec!["other".into()]));
        want.insert("base.weight", values(&noise((7, 5), 1)));
        assert_eq!(run.weights()?, want);

        // The frozen weight is no longer what the model was built with, so checkpoints must store it.
        run.save(&mut Checkpoints::create(run_folder.path(), mesh.all())?)?;
        for step in [1, 2] {
            let (mut run, mut checkpoints) =
                (Run::new(mesh)?, Checkpoints::open(run_folder.path(), mesh.all())?);
            checkpoints.resume(&mut run.states())?;
            assert_eq!(run.weights()?["base.weight"], want["base.weight"]);
            run.train_to(step)?.save(&mut checkpoints)?;
        }
        Ok(())
    })?;
    Ok(())
}
