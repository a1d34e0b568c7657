//! Saving and resuming a run: exactly, on other meshes, and when things go wrong.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use candle_core::{DType, Device, Module, Shape, Tensor, Var};
use candle_fsdp::checkpoint::{Checkpoints, Loader, Saver, State};
use candle_fsdp::{
    Mesh, Placement, Policy, RandomState, ShardConfig, ShardedVarBuilder, Strategy, World,
};

use candle_fsdp_tests::full_disk::Filler;
use serde_json::json;

use crate::support::*;
use crate::toy::*;

#[test]
fn on_the_same_mesh_a_resumed_run_is_the_unbroken_one_to_the_last_bit() -> Result<()> {
    for (ranks, shard_size, asynchronous) in
        [(1, 1, false), (3, 3, true), (4, 2, false), (2, 1, true)]
    {
        let folder = tempfile::tempdir()?;
        let unbroken = on_mesh(ranks, shard_size, |mesh| {
            let mut run = Run::new(mesh)?;
            assert!(run.resume(folder.path())?.is_none());
            let mut checkpoints =
                Checkpoints::create(folder.path(), mesh.all())?.asynchronous(asynchronous);
            run.train_to(2)?.save(&mut checkpoints)?;
            run.train_to(3)?.save(&mut checkpoints)?;
            // Training goes on during the write, and only the drop waits for it.
            run.train_to(6)?.everything()
        })?;
        let resumed = on_mesh(ranks, shard_size, |mesh| {
            let mut run = Run::new(mesh)?;
            let resumed = run.resume(folder.path())?.unwrap();
            assert_eq!((resumed.step, resumed.warnings), (3, vec![]));
            run.train_to(6)?.everything()
        })?;
        assert_eq!(resumed, unbroken);
        assert!(ranks == 1 || unbroken[0] != unbroken[1]);
    }
    Ok(())
}

#[test]
fn a_run_saved_on_two_ranks_goes_on_on_any_mesh_with_scalars_and_empty_shards() -> Result<()> {
    let (at_3, at_6) = on_mesh(2, 2, |mesh| {
        let mut run = Run::new(mesh)?;
        Ok((run.train_to(3)?.weights()?, run.train_to(6)?.weights()?))
    })?
    .remove(0);
    for (ranks, shard_size) in [(1, 1), (3, 3), (4, 2), (2, 1), (12, 12)] {
        let folder = saved_run(&[3])?;
        on_mesh(ranks, shard_size, |mesh| {
            let mut run = Run::new(mesh)?;
            let warnings = run.resume(folder.path())?.unwrap().warnings.join("\n");
            assert_eq!(warnings.contains("differed in model/running_sum"), ranks != 2);
            assert_eq!(run.weights()?, at_3);
            assert!(run.model.full_tensor("gain")?.dims().is_empty());
            let mut checkpoints = Checkpoints::open(folder.path(), mesh.all())?;
            checkpoints.resume(&mut run.states())?;
            Ok(run.train_to(4)?.save(&mut checkpoints)?)
        })?;
        on_mesh(2, 2, |mesh| {
            let mut run = Run::new(mesh)?;
            assert_eq!(run.resume(folder.path())?.unwrap().step, 4);
            assert_near(&run.train_to(6)?.weights()?, &at_6);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn every_placement_and_strategy_resumes_from_every_other() -> Result<()> {
    let along = |dim| {
        let place = move |_: &str, shape: &Shape| match shape.rank() {
            0 => Placement::Replicated,
            rank => Placement::Dimension(dim % rank),
        };
        frozen_base().placement(place)
    };
    let strategy = |strategy| frozen_base().policy(Policy::new().strategy(strategy));
    let legs = [
        (3, 3, along(1)),
        (2, 2, along(1)),
        (4, 2, along(0)),
        (3, 3, strategy(Strategy::None)),
        (4, 4, along(1)),
        (2, 2, strategy(Strategy::GradOp)),
        (6, 3, along(1)),
    ];
    let folder = tempfile::tempdir()?;
    let mut last = None;
    for (step, (ranks, shard_size, config)) in (1..).zip(legs) {
        last = on_mesh(ranks, shard_size, |mesh| {
            let mut run = Run::with(mesh, config.clone())?;
            let mut checkpoints = Checkpoints::open(folder.path(), mesh.all())?.asynchronous(true);
            if checkpoints.resume(&mut run.states())?.is_some() {
                assert_eq!(Some(run.weights()?), last);
            }
            run.train_to(step)?.save(&mut checkpoints)?;
            run.weights()
        })?
        .pop();
    }
    assert_near(&last.unwrap(), &on_mesh(1, 1, |mesh| Run::new(mesh)?.train_to(7)?.weights())?[0]);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn gpu_ranks_save_and_resume_and_cpu_ranks_go_on_from_there() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at_4 = on_gpus(2, 2, |mesh| {
        let (mut first, mut second) = (Run::new(mesh)?, Run::new(mesh)?);
        let mut checkpoints = Checkpoints::create(folder.path(), mesh.all())?.asynchronous(true);
        first.train_to(2)?.save(&mut checkpoints)?;
        first.train_to(4)?;
        checkpoints.resume(&mut second.states())?;
        assert_eq!(second.train_to(4)?.everything()?, first.everything()?);
        first.weights()
    })?;
    on_mesh(3, 3, |mesh| {
        let mut run = Run::new(mesh)?;
        assert_eq!(run.resume(folder.path())?.unwrap().step, 2);
        assert_near(&run.train_to(4)?.weights()?, &at_4[0]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn replicas_equal_buffers_and_frozen_weights_are_not_stored_twice() -> Result<()> {
    let folder = tempfile::tempdir()?;
    on_mesh(4, 2, |mesh| {
        Ok(Run::new(mesh)?.save(&mut Checkpoints::create(folder.path(), mesh.all())?)?)
    })?;
    let parts = (0..4).map(|rank| {
        let path = folder.path().join(format!("step-00000000/part-0000{rank}.safetensors"));
        Ok(candle_core::safetensors::load(path, &Device::Cpu)?
            .values()
            .map(Tensor::elem_count)
            .sum())
    });
    let parts: Vec<usize> = parts.collect::<Result<_>>()?;
    let trained = 2 * (7 * 7 + 7) + 1;
    assert_eq!(parts.iter().sum::<usize>(), 2 * trained + 5);
    assert!(parts.iter().all(|len| *len > 0), "replicas take turns: {parts:?}");
    Ok(())
}

#[test]
fn each_rank_reads_little_more_than_its_share() -> Result<()> {
    const BYTES: u64 = 4 * 1500 * 1000;
    let folder = tempfile::tempdir()?;
    let wide = |mesh: &Mesh, seed| {
        let builder = ShardedVarBuilder::from_seed(seed, mesh, ShardConfig::new());
        let hint = candle_nn::Init::Const(seed as f64);
        builder.build(|vb| vb.get_with_hints((1500, 1000), "w", hint).map(Whole))
    };
    let want = noise(1500 * 1000, 0);
    on_mesh(2, 2, |mesh| {
        let model = wide(mesh, 0)?;
        model.vars()[0].set(&want.chunk(2, 0)?[mesh.all().rank()])?;
        Ok(Checkpoints::create(folder.path(), mesh.all())?.save(1, &[("model", &model)])?)
    })?;
    on_mesh(5, 5, |mesh| {
        let mut model = wide(mesh, 1)?;
        let resumed =
            Checkpoints::open(folder.path(), mesh.all())?.resume(&mut [("model", &mut model)])?;
        let read = resumed.unwrap().bytes_read;
        assert!((BYTES / 5..=BYTES / 5 + (512 << 10)).contains(&read), "{read}");
        assert!(
            model.vars()[0].to_vec1::<f32>()?
                == want.chunk(5, 0)?[mesh.all().rank()].to_vec1::<f32>()?
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_damaged_newest_checkpoint_is_skipped_with_a_warning_and_its_step_can_be_saved_again()
-> Result<()> {
    let want = on_mesh(2, 2, |mesh| Run::new(mesh)?.train_to(1)?.everything())?;
    type Harm = fn(&Path);
    let harms: [(&str, Harm); 9] = [
        ("part-00001.safetensors", |path| flip_a_bit(path, |len| len - 1)),
        ("part-00000.safetensors", |path| flip_a_bit(path, |_| 20)),
        ("part-00001.safetensors", |path| std::fs::write(path, b"short").unwrap()),
        ("part-00000.safetensors", |path| std::fs::remove_file(path).unwrap()),
        ("part-00001.json", |path| flip_a_bit(path, |len| len / 2)),
        ("part-00001.json", |path| {
            std::fs::copy(path.parent().unwrap().join("../step-00000001/part-00001.json"), path)
                .unwrap();
        }),
        ("manifest.json", |path| flip_a_bit(path, |len| len / 2)),
        ("manifest.json", |path| std::fs::write(path, b"").unwrap()),
        ("manifest.json", |path| std::fs::remove_file(path).unwrap()),
    ];
    for (file, harm) in harms {
        let folder = saved_run(&[1, 2])?;
        harm(&folder.path().join("step-00000002").join(file));
        let got = on_mesh(2, 2, |mesh| {
            let (mut run, mut checkpoints) =
                (Run::new(mesh)?, Checkpoints::open(folder.path(), mesh.all())?);
            let resumed = checkpoints.resume(&mut run.states())?.unwrap();
            assert_says(&resumed.warnings[0], &["damaged checkpoint of step 2", file]);
            let got = run.everything();
            run.train_to(2)?.save(&mut checkpoints)?;
            got
        })?;
        assert_eq!(got, want);
        assert_eq!(
            names_in(folder.path()),
            ["step-00000001", "step-00000002", "step-00000002.damaged"]
        );
    }
    Ok(())
}

#[test]
fn if_all_are_damaged_the_run_stops_and_nothing_is_touched() -> Result<()> {
    let folder = saved_run(&[1, 2])?;
    let names = names_in(folder.path());
    for name in &names {
        flip_a_bit(&folder.path().join(name).join("part-00001.safetensors"), |len| len - 1);
    }
    on_mesh(2, 2, |mesh| {
        assert_fails(
            Run::new(mesh)?.resume(folder.path()),
            &["every checkpoint", &names[0], &names[1]],
        );
        Ok(())
    })?;
    assert_eq!(names_in(folder.path()), names);
    Ok(())
}

#[test]
fn a_checkpoint_that_cannot_be_reached_is_an_error_and_not_damage() -> Result<()> {
    let folder = saved_run(&[1, 2])?;
    // Permissions would not stop root.
    let part = folder.path().join("step-00000002/part-00001.safetensors");
    std::fs::remove_file(&part)?;
    symlink(&part, &part)?;
    on_mesh(2, 2, |mesh| {
        assert_fails(Run::new(mesh)?.resume(folder.path()), &["part-00001", "symbolic links"]);
        Ok(())
    })?;
    assert_eq!(names_in(folder.path()), ["step-00000001", "step-00000002"]);
    Ok(())
}

#[test]
fn a_resume_prunes_what_a_killed_job_did_not() -> Result<()> {
    let folder = saved_run(&[1, 2])?;
    on_mesh(2, 2, |mesh| {
        let mut checkpoints = Checkpoints::open(folder.path(), mesh.all())?.keep(1)?;
        Ok(checkpoints.resume(&mut Run::new(mesh)?.states())?)
    })?;
    assert_eq!(names_in(folder.path()), ["step-00000002"]);
    Ok(())
}

#[test]
fn another_model_or_base_is_refused() -> Result<()> {
    let folder = saved_run(&[1])?;
    on_mesh(3, 3, |mesh| {
        let other_base =
            Run::of(ShardedVarBuilder::from_seed(8, mesh, frozen_base()))?.resume(folder.path());
        assert_fails(other_base, &["another model", "frozen weights", "base.weight"]);
        let mut checkpoints = Checkpoints::open(folder.path(), mesh.all())?;
        let mut other = seeded(mesh, ShardConfig::new(), linears(1))?;
        assert_fails(
            checkpoints.resume(&mut [("model", &mut other)]),
            &["another model", "lacks 0.bias"],
        );
        assert_fails(checkpoints.resume(&mut [("critic", &mut other)]), &["has no `critic`"]);
        let mut fewer = seeded(mesh, ShardConfig::new(), |vb| {
            candle_nn::linear(5, 7, vb.pp("base")).map(Whole)
        })?;
        assert_fails(checkpoints.resume(&mut [("model", &mut fewer)]), &["also has gain"]);
        assert_fails(checkpoints.save(2, &[("model", &other)]), &["checkpoints of an earlier run"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_model_of_the_same_shapes_is_refused_if_its_config_or_its_first_weights_differ() -> Result<()> {
    let (folder, original) = (tempfile::tempdir()?, fixture("llama-tied/model"));
    let [run, moved, config, weights] =
        ["run", "moved", "config", "weights"].map(|name| folder.path().join(name));
    for copy in [&moved, &config, &weights] {
        copy_folder(&original, copy);
    }
    for (folder, key, value) in
        [(&moved, "transformers_version", json!("9")), (&config, "rms_norm_eps", json!(0.5))]
    {
        let mut fields = read_json(&folder.join("config.json"));
        fields[key] = value;
        std::fs::write(folder.join("config.json"), fields.to_string())?;
    }
    flip_a_bit(&weights.join("model.safetensors"), |len| len - 4);
    let start = |source: &Path, ranks| {
        on_mesh(ranks, ranks, |mesh| {
            let (files, mut model) = llama(source, mesh, ShardConfig::new())?;
            let mut checkpoints = Checkpoints::open(&run, mesh.all())?.origin(&model, &files)?;
            match checkpoints.resume(&mut [("model", &mut model)])? {
                Some(resumed) => assert!(resumed.warnings.is_empty(), "{resumed:?}"),
                None => checkpoints.save(1, &[("model", &model)])?,
            }
            Ok(())
        })
    };
    start(&original, 2)?;
    start(&moved, 3)?;
    assert_fails(start(&config, 2), &["another model", "rms_norm_eps was", "is 0.5"]);
    assert_fails(start(&weights, 2), &["another model", "other weights"]);
    Ok(())
}

#[test]
fn a_resume_names_the_settings_that_differ_and_the_state_that_it_leaves() -> Result<()> {
    let folder = tempfile::tempdir()?;
    on_mesh(2, 2, |mesh| {
        let open = |settings| Checkpoints::open(folder.path(), mesh.all())?.settings(&settings);
        let (mut run, third) = (Run::new(mesh)?, 1e-4 / 3.);
        run.save(&mut open(json!({"lr": 0.1, "decay": third, "data": {"seed": 1}}))?)?;
        let mut checkpoints =
            open(json!({"lr": 0.2, "decay": third, "data": {"seed": 2}, "new": true}))?;
        let warnings = checkpoints.resume(&mut run.states()[..2])?.unwrap().warnings;
        assert_says(&warnings[0], &["not loaded: data/steps"]);
        assert_eq!(
            warnings[1],
            "the settings differ from those of step 0: lr was 0.1 and is 0.2, data.seed was 1 and is 2, new was unset and is true"
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn pruning_keeps_the_last_ones_and_whatever_is_not_ours() -> Result<()> {
    let (folder, elsewhere) = (saved_run(&[2, 3, 4])?, saved_run(&[1])?);
    let at = |name| folder.path().join(name);
    symlink(elsewhere.path().join("step-00000001"), at("step-00000001"))?;
    std::fs::write(at("step-00000002/notes.txt"), "the best so far")?;
    std::fs::create_dir(at("step-3"))?;
    on_mesh(2, 2, |mesh| {
        let (mut run, mut checkpoints) =
            (Run::new(mesh)?, Checkpoints::open(folder.path(), mesh.all())?.keep(2)?);
        checkpoints.resume(&mut run.states())?;
        assert_fails(run.save(&mut checkpoints), &["already has step 4"]);
        run.train_to(5)?.save(&mut checkpoints)?;
        Ok(run.train_to(6)?.save(&mut checkpoints)?)
    })?;
    assert_eq!(
        names_in(folder.path()),
        ["step-00000001", "step-00000002", "step-00000005", "step-00000006", "step-3"]
    );
    assert_eq!(
        (names_in(&at("step-00000001")).len(), names_in(&at("step-00000002")).len()),
        (5, 6)
    );
    Ok(())
}

#[test]
fn an_asynchronous_save_is_published_without_another_call() -> Result<()> {
    let folder = tempfile::tempdir()?;
    on_mesh(3, 3, |mesh| {
        let mut checkpoints = Checkpoints::create(folder.path(), mesh.all())?.asynchronous(true);
        Run::new(mesh)?.save(&mut checkpoints)?;
        let published = (0..6000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            folder.path().join("step-00000000/manifest.json").exists()
        });
        assert!(published);
        Ok(checkpoints.wait()?)
    })?;
    Ok(())
}

#[test]
fn a_folder_that_cannot_be_used_is_refused_before_training() -> Result<()> {
    let (folder, used) = (tempfile::tempdir()?, saved_run(&[1])?);
    std::fs::write(folder.path().join("file"), "")?;
    on_mesh(2, 2, |mesh| {
        let create = |path: &Path| Checkpoints::create(path, mesh.all());
        assert_fails(create(&folder.path().join("file")), &["file is a file"]);
        assert_fails(create(&folder.path().join("file/inside")), &["file is a file"]);
        assert_fails(create(Path::new("")), &["name is empty"]);
        assert_fails(create(used.path()), &["checkpoints of an earlier run"]);
        assert_fails(create(&used.path().join("step-00000001")), &["is one checkpoint"]);
        let own = folder.path().join(format!("host-{}", mesh.all().rank()));
        assert_fails(create(&own), &["not on a disk that all ranks share", "rank 1"]);
        let first = create(&folder.path().join("run"))?;
        assert_fails(create(&folder.path().join("run")), &["another job"]);
        assert_fails(first.keep(0), &["at least one"]);
        Ok(())
    })?;
    Ok(())
}

fn meet_a_full_disk(folder: &Path, prelude: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        &format!("{prelude} exec \"$0\" full-disk 2"),
        env!("CARGO_BIN_EXE_test-rank"),
    ]);
    shell.env("CHECKPOINTS", folder);
    shell
}

fn assert_resumes_at(folder: &Path, step: u64) -> Result<()> {
    World::threads(2, |world| {
        let mut filler = Filler::of(0, world)?;
        let resumed =
            Checkpoints::open(folder, world)?.resume(&mut [("filler", &mut filler)])?.unwrap();
        assert_eq!((resumed.step, resumed.warnings), (step, vec![]));
        assert!(values(&filler.0) == values(&Filler::of(step, world)?.0));
        anyhow::Ok(())
    })?;
    assert_eq!(names_in(folder), [format!("step-{step:08}")]);
    Ok(())
}

#[test]
fn a_full_disk_on_one_rank_reaches_all_and_loses_nothing() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let printed = succeeds(&mut meet_a_full_disk(folder.path(), "trap '' XFSZ;"));
    assert_says(
        &printed,
        &["rank 0 is told: saving step 2 failed", "rank 1 is told", "part-00001", "too large"],
    );
    assert_resumes_at(folder.path(), 3)
}

#[test]
fn a_rank_that_dies_in_the_middle_of_a_write_leaves_the_one_checkpoint_that_was_kept() -> Result<()>
{
    let folder = tempfile::tempdir()?;
    assert!(!meet_a_full_disk(folder.path(), "").output()?.status.success());
    assert!(names_in(folder.path()).iter().any(|name| name.contains("partial")));
    assert_resumes_at(folder.path(), 1)
}

/// State of every kind that is no model's.
struct Odds {
    var: Var,
    moment: Tensor,
    counts: Tensor,
    floats: Vec<f64>,
    random: RandomState,
}

impl State for Odds {
    fn save(&self, to: &mut Saver) -> candle_fsdp::Result<()> {
        to.shard(&self.var, "moment", &self.moment)?;
        to.value_for(&self.var, "floats", &self.floats)?;
        to.tensor("counts", &self.counts)?;
        to.state("random", &self.random)
    }

    fn load(&mut self, from: &mut Loader) -> candle_fsdp::Result<()> {
        assert!(from.has("random") && !from.has("rand") && !from.has_for(&self.var, "other"));
        self.moment = from.shard(&self.var, "moment")?;
        self.floats = from.value_for(&self.var, "floats")?;
        self.counts = from.tensor("counts")?;
        from.state("random", &mut self.random)
    }
}

#[test]
fn a_users_own_state_comes_back_exactly_on_each_rank() -> Result<()> {
    let folder = tempfile::tempdir()?;
    World::threads(2, |world| {
        let odds = |seed: u64| {
            anyhow::Ok(Odds {
                var: Var::zeros((2, 3), DType::F32, &Device::Cpu)?,
                moment: noise((3, 2), seed).to_dtype(DType::BF16)?.t()?,
                counts: Tensor::new(&[i64::MAX, seed as i64], &Device::Cpu)?,
                floats: values(&noise(200, seed)).iter().map(|x| (x * 300.).exp()).collect(),
                random: RandomState::new(seed).at_step(5),
            })
        };
        let (mut saved, mut loaded) = (odds(world.rank() as u64)?, odds(9)?);
        let mut checkpoints = Checkpoints::create(folder.path(), world)?;
        checkpoints.save(1, &[("odds", &saved)])?;
        checkpoints.resume(&mut [("odds", &mut loaded)])?;
        assert_eq!(
            (values(&loaded.moment), loaded.moment.dtype()),
            (values(&saved.moment), DType::BF16)
        );
        assert_eq!(loaded.counts.to_vec1::<i64>()?, saved.counts.to_vec1::<i64>()?);
        assert_eq!((&loaded.floats, RandomState::current()), (&saved.floats, saved.random));

        assert_fails(
            checkpoints.save(2, &[("a", &saved), ("a", &saved)]),
            &["`a/#0.moment` is saved twice"],
        );
        assert_fails(checkpoints.save(2, &[("a/b", &saved)]), &["slash"]);
        saved.floats.push(f64::INFINITY);
        assert_fails(checkpoints.save(2, &[("odds", &saved)]), &["`odds/#0.floats`", "finite"]);
        anyhow::Ok(())
    })?;
    Ok(())
}

#[test]
fn several_networks_keep_apart_and_ranks_that_save_different_things_are_told() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let outcome = on_mesh(2, 2, |mesh| {
        let net =
            |seed| ShardedVarBuilder::from_seed(seed, mesh, ShardConfig::new()).build(linears(1));
        let (student, critic, first, second) = (net(1)?, net(2)?, net(3)?, net(3)?);
        let mut checkpoints = Checkpoints::create(folder.path(), mesh.all())?;
        checkpoints.save(1, &[("student", &student), ("critic", &critic)])?;
        checkpoints.resume(&mut [("critic", &mut &second), ("student", &mut &first)])?;
        for (loaded, saved) in [(&first, &student), (&second, &critic)] {
            assert_eq!(
                values(&loaded.forward(&noise((1, 4), 0))?),
                values(&saved.forward(&noise((1, 4), 0))?)
            );
        }
        Ok(checkpoints.save(2, &[(["student", "critic"][mesh.all().rank()], &student)])?)
    });
    assert_fails(outcome, &["ranks disagree", "saving step 2"]);
    Ok(())
}
