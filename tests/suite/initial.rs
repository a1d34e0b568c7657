//! Sources other than safetensors, and checkpoints whose names are not the model's.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};
use candle_fsdp::{
    Initial, Lora, Mesh, MixedPrecision, ShardConfig, Sharded, ShardedVarBuilder, Strictness, nn,
};
use candle_nn::{Init, VarBuilder, VarMap};

use crate::support::*;

const HINT: Init = Init::Randn { mean: 0., stdev: 1. };

/// Asks for a `[3, 5]` under each name.
fn build(builder: ShardedVarBuilder, names: &[&str]) -> Result<Sharded<Whole<Vec<Tensor>>>> {
    Ok(builder.build(|vb| {
        names
            .iter()
            .map(|name| vb.get_with_hints((3, 5), name, HINT))
            .collect::<Result<_, _>>()
            .map(Whole)
    })?)
}

/// Only rank 0 has any.
fn holding(names: &[&str], mesh: &Mesh) -> ShardedVarBuilder {
    let tensors = names.iter().zip(0..).map(|(name, seed)| (name.to_string(), noise((3, 5), seed)));
    let tensors = tensors.filter(|_| mesh.all().rank() == 0).collect();
    ShardedVarBuilder::from_tensors(tensors, mesh, ShardConfig::new())
}

#[test]
fn rank_0s_model_in_memory_reaches_every_rank_with_its_buffers() -> Result<()> {
    let construct = |vb: VarBuilder| {
        let linear = candle_nn::linear(5, 7, vb.pp("linear"))?;
        Ok(Whole((linear, candle_nn::batch_norm(7, 1e-5, vb.pp("norm"))?)))
    };
    let ranks = on_mesh(4, 2, |mesh| {
        // Each rank draws another model.
        let mut map = VarMap::new();
        construct(VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
        map.set_one("norm.running_mean", noise(7, mesh.all().rank() as u64))?;
        let model =
            ShardedVarBuilder::from_var_map(&map, mesh, ShardConfig::new()).build(construct)?;
        let (mut own, mut loaded) = (Vec::new(), Vec::new());
        for name in ["linear.weight", "linear.bias", "norm.running_mean"] {
            own.push(values(&map.data().lock().unwrap()[name]));
            loaded.push(values(&model.full_tensor(name)?));
        }
        Ok((own, loaded))
    })?;
    assert_ne!(ranks[0].0, ranks[1].0);
    assert!(ranks.iter().all(|(_, loaded)| *loaded == ranks[0].0));
    Ok(())
}

#[test]
fn strictness_decides_which_differences_are_errors_and_the_report_lists_both() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let load = |strictness, names: &[&str]| {
            build(holding(&["a", "b"], mesh).strictness(strictness), names)
        };
        assert_eq!(*load(Strictness::Strict, &["b", "a"])?.load_report(), Default::default());
        assert_fails(load(Strictness::Strict, &["a"]), &["does not use: b"]);
        assert_eq!(load(Strictness::AllowUnexpected, &["a"])?.load_report().unexpected, ["b"]);
        assert_fails(load(Strictness::AllowUnexpected, &["a", "c"]), &["has no tensor `c`"]);

        let model = load(Strictness::NonStrict, &["d", "a", "c"])?;
        assert_eq!(model.load_report().missing, ["c", "d"]);
        assert_eq!(model.load_report().unexpected, ["b"]);
        assert_eq!(values(&model.full_tensor("a")?), values(&noise((3, 5), 0)));
        let drawn = build(ShardedVarBuilder::from_seed(0, mesh, ShardConfig::new()), &["c"])?;
        assert_eq!(values(&model.full_tensor("c")?), values(&drawn.full_tensor("c")?));

        assert_fails(load(Strictness::NonStrict, &["c"]), &["none of the model's tensors", "a, b"]);
        // A table that a checkpoint omits must not silently become its hint.
        assert_fails(
            load(Strictness::NonStrict, &["a", "running_var"]),
            &["has no tensor `running_var`"],
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_prefix_picks_one_model_of_a_checkpoint() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        let load = |prefix| {
            build(
                holding(&["vae.a", "model.a"], mesh).prefix(prefix).strictness(Strictness::Strict),
                &["a"],
            )
        };
        assert_eq!(values(&load("model.")?.full_tensor("a")?), values(&noise((3, 5), 1)));
        assert_fails(load("unet."), &["prefix `unet.`", "one is `model.a`"]);
        assert_fails(load("model"), &["under `model`, has no tensor `a`"]);
        let seeded = || ShardedVarBuilder::from_seed(0, mesh, ShardConfig::new());
        assert_fails(build(seeded().prefix("model."), &["a"]), &["no checkpoint"]);
        assert_fails(build(seeded().strictness(Strictness::Strict), &["a"]), &["no checkpoint"]);
        assert_fails(build(holding(&["a"], mesh).shared_disk(true), &["a"]), &["reads no disk"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn the_init_callback_starts_what_the_checkpoint_lacks_alike_on_every_rank() -> Result<()> {
    const NAMES: [&str; 6] = ["kept", "copy", "constant", "hinted", "random", "running_random"];
    let init = |name: &str, _: &Shape| match name {
        "kept" | "constant" => Some(Initial::Drawn(Init::Const(2.))),
        "copy" => Some(Initial::CopyOf("original".into())),
        "bad_copy" => Some(Initial::CopyOf("absent".into())),
        "hinted" => Some(Initial::Hinted),
        "misshapen" => Some(Initial::computed(|_| Ok(noise(2, 0)))),
        _ if name.ends_with("random") => {
            Some(Initial::computed(|shape| Tensor::rand(1f32, 2., shape, &Device::Cpu)))
        }
        _ => None,
    };
    let load = |mesh: &Mesh, names: &[&str]| {
        build(holding(&["kept", "original"], mesh).init(init).seed(3), names)
    };
    let ranks = on_mesh(4, 2, |mesh| {
        assert_fails(load(mesh, &["kept", "other"]), &["has no tensor `other`"]);
        assert_fails(load(mesh, &["bad_copy"]), &["`bad_copy` is to start as a copy", "`absent`"]);
        let model = load(mesh, &NAMES)?;
        assert!(
            model.load_report().missing.len() == 5 && model.load_report().unexpected.is_empty()
        );
        let tensors = NAMES.map(|name| values(&model.full_tensor(name).unwrap()));
        let drawn = build(ShardedVarBuilder::from_seed(3, mesh, ShardConfig::new()), &["hinted"])?;
        let want = [
            values(&noise((3, 5), 0)),
            values(&noise((3, 5), 1)),
            vec![2.; 15],
            values(&drawn.full_tensor("hinted")?),
        ];
        assert_eq!(tensors[..4], want);
        assert!(tensors[4..].concat().iter().all(|value| (1. ..=2.).contains(value)));
        Ok(tensors)
    })?;
    assert!(ranks.iter().all(|tensors| *tensors == ranks[0]));
    let misshapen = on_mesh(2, 2, |mesh| load(mesh, &["kept", "misshapen"]).map(drop));
    assert_fails(misshapen, &["`misshapen` is [2] in what the init callback computed"]);
    Ok(())
}

#[test]
fn pytorchs_bin_files_load_whole_or_indexed_and_damaged_ones_are_named() -> Result<()> {
    let want: HashMap<_, _> = read_weights(&fixture("pickles"));
    let mut names: Vec<_> = want.keys().collect();
    names.sort();
    let load = |folder: &std::path::Path, mesh: &Mesh, shared_disk| {
        let builder = ShardedVarBuilder::from_folder(folder, mesh, ShardConfig::new())?;
        builder.shared_disk(shared_disk).dither(false).strictness(Strictness::Strict).build(|vb| {
            let get = |name: &&String| vb.get_unchecked_dtype(name, want[*name].dtype());
            names.iter().map(get).collect::<Result<Vec<_>, _>>().map(Whole)
        })
    };
    for (folder, shared_disk) in [("whole", false), ("indexed", false), ("indexed", true)] {
        on_mesh(3, 3, |mesh| {
            let model = load(&fixture("pickles").join(folder), mesh, shared_disk)?;
            for name in &names {
                assert_eq!(values(&model.full_tensor(name)?), values(&want[*name]), "{name}");
            }
            Ok(())
        })?;
    }
    let (folder, whole) =
        (tempfile::tempdir()?, std::fs::read(fixture("pickles/whole/pytorch_model.bin"))?);
    for damaged in [&whole[..whole.len() / 2], b"", b"\x80\x02}q\x00."] {
        std::fs::write(folder.path().join("pytorch_model.bin"), damaged)?;
        let loaded = on_mesh(2, 2, |mesh| Ok(load(folder.path(), mesh, false).map(drop)?));
        assert_fails(loaded, &["pytorch_model.bin is not a whole state dict"]);
    }
    // A change to the pickle, which comes first in the file, may be harmless, but must not be a panic.
    let refused = (0..900).step_by(3).filter(|at| {
        let mut damaged = whole.clone();
        damaged[*at] = b"t)0R"[at % 4];
        std::fs::write(folder.path().join("pytorch_model.bin"), damaged).unwrap();
        on_mesh(1, 1, |mesh| Ok(load(folder.path(), mesh, false).is_err())).unwrap()[0]
    });
    assert!(refused.count() > 100);
    Ok(())
}

#[test]
fn adapters_are_drawn_from_the_seed_alike_on_every_mesh_unless_the_checkpoint_has_them()
-> Result<()> {
    const ADAPTER: &str = "0.lora_A.weight";
    let adapter = |mesh: &Mesh, seed, stored: Option<Tensor>| -> Result<_> {
        let mut tensors = HashMap::from([("0.weight".into(), noise((3, 5), 0))]);
        tensors.extend(stored.map(|stored| (ADAPTER.to_owned(), stored)));
        let config = ShardConfig::new().lora(Lora::new(2).target("0"));
        let builder = ShardedVarBuilder::from_tensors(tensors, mesh, config)
            .seed(seed)
            .strictness(Strictness::Strict);
        let model = builder.build(|vb| Chain::new(1, vb, |vb| nn::linear_no_bias(5, 3, vb)))?;
        assert_eq!(*model.load_report(), Default::default());
        Ok(values(&model.full_tensor(ADAPTER)?))
    };
    let alone = on_mesh(1, 1, |mesh| adapter(mesh, 1, None))?.remove(0);
    on_mesh(4, 2, |mesh| {
        assert_eq!(adapter(mesh, 1, None)?, alone);
        assert_ne!(adapter(mesh, 2, None)?, alone);
        assert_eq!(adapter(mesh, 1, Some(noise((2, 5), 9)))?, values(&noise((2, 5), 9)));
        assert_fails(adapter(mesh, 1, Some(noise((4, 5), 9))), &[ADAPTER, "is [4, 5]"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn dithered_masters_round_to_the_stored_weights_and_follow_a_small_update() -> Result<()> {
    let in_bf16 = |tensor: &Tensor| values(&tensor.to_dtype(DType::BF16).unwrap());
    let mut stored = vec![1.5f32; 20_001];
    stored[..5].copy_from_slice(&[0., 1., -2., f32::INFINITY, f32::MIN_POSITIVE]);
    let stored = Tensor::new(stored, &Device::Cpu)?.to_dtype(DType::BF16)?;
    let masters = |mesh: &Mesh, compute| {
        let config = ShardConfig::new().mixed_precision(MixedPrecision::new(compute));
        let model =
            ShardedVarBuilder::from_tensors([("w".into(), stored.clone())].into(), mesh, config)
                .dither(true)
                .build(|vb| vb.get(stored.shape(), "w").map(Whole))?;
        anyhow::Ok(model.full_tensor("w")?)
    };
    let alone = on_mesh(1, 1, |mesh| masters(mesh, DType::BF16))?.remove(0);
    for sharded in on_mesh(6, 3, |mesh| masters(mesh, DType::BF16))? {
        assert_eq!(values(&sharded), values(&alone));
    }
    assert_eq!(in_bf16(&alone), values(&stored));

    // A tenth of the step from 1.5 to the next bf16.
    let moved = in_bf16(&(alone.narrow(0, 5, 19_996)? + 0.1 / 128.)?);
    let share = moved.iter().filter(|weight| **weight > 1.5).count() as f64 / moved.len() as f64;
    assert!((0.09..0.11).contains(&share), "{share}");

    let error = on_mesh(2, 2, |mesh| masters(mesh, DType::F32)).unwrap_err();
    assert!(format!("{error:#}").contains("but there are none"), "{error:#}");
    Ok(())
}
