use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Module, Shape, Tensor};
use candle_fsdp::{
    Export, Mesh, ModelFiles, Placement, ShardConfig, Sharded, ShardedVarBuilder, Source,
};
use candle_fsdp_models::llama::{Llama, LlamaConfig};
use candle_nn::VarBuilder;

use crate::support::*;

/// Asks for each of `tensors` by its name and shape.
fn load(
    builder: ShardedVarBuilder,
    tensors: &[(&str, Tensor)],
) -> Result<Sharded<Whole<Vec<Tensor>>>> {
    let get = |vb: &VarBuilder, (name, like): &(&str, Tensor)| match like.dtype().is_int() {
        true => vb.get_with_hints_dtype(like.shape(), name, Default::default(), like.dtype()),
        false => vb.get(like.shape(), name),
    };
    Ok(builder.build(|vb| {
        tensors.iter().map(|tensor| get(&vb, tensor)).collect::<Result<_, _>>().map(Whole)
    })?)
}

fn save(folder: &Path, tensors: &[(&str, Tensor)]) -> Result<()> {
    Ok(candle_core::safetensors::save(
        &tensors.iter().cloned().collect::<HashMap<_, _>>(),
        folder.join("model.safetensors"),
    )?)
}

fn from_folder(folder: &Path, mesh: &Mesh) -> Result<ShardedVarBuilder> {
    // The other ranks are given a folder that does not exist.
    let folder = if mesh.all().rank() == 0 { folder.into() } else { folder.join("not-here") };
    Ok(ShardedVarBuilder::from_folder(folder, mesh, ShardConfig::new())?)
}

fn awkward_tensors() -> Result<Vec<(&'static str, Tensor)>> {
    Ok(vec![
        ("large", noise((1501, 1003), 0).to_dtype(DType::BF16)?),
        ("odd", noise((7, 15), 1).to_dtype(DType::F16)?),
        ("tiny", noise(2, 2)),
        ("scalar", noise((), 3)),
        ("empty", noise((0, 3), 4)),
        ("positions", Tensor::new(&[5i64, -6, 7], &Device::Cpu)?),
    ])
}

#[test]
fn every_mesh_loads_every_value_and_only_rank_0_reads_unless_the_disk_is_shared() -> Result<()> {
    let (folder, tensors) = (tempfile::tempdir()?, awkward_tensors()?);
    save(folder.path(), &tensors)?;
    let bytes: usize = tensors
        .iter()
        .map(|(_, tensor)| tensor.elem_count() * tensor.dtype().size_in_bytes())
        .sum();
    for (ranks, shard_size, shared_disk) in
        [(1, 1, false), (5, 5, false), (4, 2, false), (2, 1, false), (3, 3, true)]
    {
        let read = on_mesh(ranks, shard_size, |mesh| {
            let model = load(from_folder(folder.path(), mesh)?.shared_disk(shared_disk), &tensors)?;
            for (name, want) in &tensors {
                let got = model.full_tensor(name)?;
                assert!(
                    got.dims() == want.dims() && values(&got) == values(want),
                    "`{name}` differs"
                );
            }
            Ok(model.stats().bytes_read as usize)
        })?;
        assert_eq!(read.iter().sum::<usize>(), bytes);
        assert!(
            if shared_disk {
                read.iter().all(|read| read.abs_diff(bytes / ranks) < 100)
            } else {
                read[0] == bytes
            },
            "{read:?}"
        );
    }
    Ok(())
}

#[test]
fn an_export_is_the_checkpoint_that_came_in() -> Result<()> {
    let (folder, tensors) = (tempfile::tempdir()?, awkward_tensors()?);
    save(folder.path(), &tensors)?;
    let (same, wide) = (folder.path().join("same"), folder.path().join("a/wide"));
    on_mesh(4, 2, |mesh| {
        let model = load(from_folder(folder.path(), mesh)?, &tensors)?;
        Export::new(&same, mesh.all())?.save(&model)?;
        Ok(Export::new(&wide, mesh.all())?.dtype(DType::F32).save(&model)?)
    })?;
    assert_eq!(same.read_dir()?.count(), 1, "a temporary file was left");
    let (same, wide) = (read_weights(&same), read_weights(&wide));
    for (name, want) in &tensors {
        assert!(
            same[*name].dims() == want.dims()
                && values(&same[*name]) == values(want)
                && values(&wide[*name]) == values(want),
            "`{name}`"
        );
        assert_eq!(
            (same[*name].dtype(), wide[*name].dtype()),
            (want.dtype(), if want.dtype().is_int() { want.dtype() } else { DType::F32 })
        );
    }
    Ok(())
}

#[test]
fn a_failed_export_reaches_every_rank_and_can_be_tried_elsewhere() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::create_dir_all(folder.path().join("blocked/model.safetensors/inside"))?;
    on_mesh(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(1))?;
        assert_fails(
            Export::new(folder.path().join("blocked"), mesh.all())?.save(&model),
            &["blocked/model.safetensors"],
        );
        Ok(Export::new(folder.path().join("free"), mesh.all())?.save(&model)?)
    })?;
    assert_eq!(read_weights(&folder.path().join("free")).len(), 2);
    Ok(())
}

#[test]
fn a_missing_or_misshapen_tensor_is_an_error_by_name_on_every_rank() -> Result<()> {
    let folder = tempfile::tempdir()?;
    save(folder.path(), &[("w", noise((2, 3), 0)), ("wide", noise(2, 0).to_dtype(DType::F64)?)])?;
    on_mesh(2, 2, |mesh| {
        let asking = |name, like| load(from_folder(folder.path(), mesh)?, &[(name, like)]);
        assert_fails(asking("v", noise(2, 0)), &["has no tensor `v`"]);
        assert_fails(
            asking("norm.running_var", noise(2, 0)),
            &["has no tensor `norm.running_var`"],
        );
        assert_fails(asking("w", noise((3, 2), 0)), &["`w` is [2, 3]", "needs [3, 2]"]);
        assert_fails(asking("wide", noise(2, 0)), &["`wide` is stored as F64"]);
        assert_fails(
            from_folder(folder.path(), mesh)?.model_config::<serde_json::Value>(),
            &["has no config.json"],
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_indexed_model_and_its_config_come_from_rank_0_and_run_as_they_do_unsharded() -> Result<()> {
    let (folder, ids) =
        (fixture("llama-indexed/model"), Tensor::new(&[[3u32, 1, 4, 1, 5]], &Device::Cpu)?);
    let config: LlamaConfig = serde_json::from_value(read_json(&folder.join("config.json")))?;
    let want = Llama::new(
        &config,
        VarBuilder::from_tensors(read_weights(&folder), DType::F32, &Device::Cpu),
    )?
    .forward(&ids)?;
    on_mesh(3, 3, |mesh| {
        let builder = from_folder(&folder, mesh)?;
        let config = builder.model_config()?;
        assert_eq!(
            values(&builder.build(|vb| Llama::new(&config, vb))?.forward(&ids)?),
            values(&want)
        );
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_pipeline_means_its_transformer() -> Result<()> {
    let folder = tempfile::tempdir()?;
    copy_folder(&fixture("wan/model"), &folder.path().join("transformer"));
    copy_folder(&fixture("llama-tied/model"), &folder.path().join("text_encoder"));
    std::fs::write(folder.path().join("model_index.json"), "{}")?;
    on_mesh(2, 2, |mesh| {
        let config = |source| ModelFiles::open(source, mesh.all())?.config::<serde_json::Value>();
        assert_eq!(config(Source::new(folder.path()))?["_class_name"], "WanTransformer3DModel");
        assert_eq!(
            config(Source::new(folder.path()).subfolder("text_encoder/"))?["model_type"],
            "llama"
        );
        assert_fails(
            config(Source::new(folder.path()).subfolder("..")),
            &["outside the model's folder"],
        );
        assert_fails(config(Source::new(folder.path()).revision("v1")), &["no revision `v1`"]);
        Ok(())
    })?;
    Ok(())
}

const PLACEMENTS: [fn(&str, &Shape) -> Placement; 4] = [
    |_, _| Placement::Replicated,
    |_, shape| if shape.rank() > 0 { Placement::Dimension(0) } else { Placement::Elements },
    |_, shape| if shape.rank() > 1 { Placement::Dimension(1) } else { Placement::Elements },
    |_, shape| shape.rank().checked_sub(1).map_or(Placement::Elements, Placement::Dimension),
];

#[test]
fn every_placement_loads_every_value_from_files_and_a_shared_disk() -> Result<()> {
    let (folder, mut tensors) = (tempfile::tempdir()?, awkward_tensors()?);
    // Rows that are longer than a read may skip, and a stack that the file has in layers.
    tensors.push(("wide", noise((3, 2, 20_001), 5)));
    let stack = noise((3, 5, 4), 6);
    let layers =
        ["0.w", "1.w", "2.w"].into_iter().zip(0..).map(|(name, at)| (name, stack.get(at).unwrap()));
    save(folder.path(), &[tensors.clone(), layers.collect()].concat())?;
    tensors.push(("{}.w", stack));
    tensors.retain(|(name, _)| *name != "large");
    for (placement, (ranks, shard_size, shared_disk)) in
        PLACEMENTS.into_iter().flat_map(|placement| {
            [(3, 3, false), (4, 2, false), (3, 3, true)].map(|mesh| (placement, mesh))
        })
    {
        on_mesh(ranks, shard_size, |mesh| {
            let builder = ShardedVarBuilder::from_folder(
                folder.path(),
                mesh,
                ShardConfig::new().placement(placement),
            )?;
            let model = load(builder.shared_disk(shared_disk), &tensors)?;
            for (name, want) in &tensors {
                assert!(values(&model.full_tensor(name)?) == values(want), "`{name}` differs");
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The `read` calls that this thread has made.
fn reads() -> Result<usize> {
    let counts = std::fs::read_to_string("/proc/thread-self/io")?;
    Ok(counts.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse()?)
}

#[test]
fn a_weight_that_is_cut_along_its_last_dimension_takes_few_reads() -> Result<()> {
    let (folder, tensors) = (tempfile::tempdir()?, [("tall", noise((220_000, 5), 0))]);
    save(folder.path(), &tensors)?;
    for shared_disk in [false, true] {
        on_mesh(2, 2, |mesh| {
            let builder = ShardedVarBuilder::from_folder(
                folder.path(),
                mesh,
                ShardConfig::new().placement(PLACEMENTS[3]),
            )?;
            let before = reads()?;
            let model = load(builder.shared_disk(shared_disk), &tensors)?;
            assert!(reads()? - before < 50, "{} reads", reads()? - before);
            assert!(values(&model.full_tensor("tall")?) == values(&tensors[0].1));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn drawn_values_depend_on_the_seed_and_the_name_but_not_on_where_they_live() -> Result<()> {
    let drawn = |seed, mesh: &Mesh, config| -> Result<_> {
        let model = ShardedVarBuilder::from_seed(seed, mesh, config).build(|vb| {
            let get = |name| {
                vb.get_with_hints((7, 3, 3331), name, candle_nn::init::DEFAULT_KAIMING_NORMAL)
            };
            Ok(Whole([get("a")?, get("b")?]))
        })?;
        Ok([values(&model.full_tensor("a")?), values(&model.full_tensor("b")?)])
    };
    let [want, other_seed] = [1, 2]
        .map(|seed| on_mesh(1, 1, |mesh| drawn(seed, mesh, ShardConfig::new())).unwrap().remove(0));
    assert!(want[0] != want[1] && want[0] != other_seed[0]);
    for placement in PLACEMENTS {
        let ranks = on_mesh(4, 2, |mesh| drawn(1, mesh, ShardConfig::new().placement(placement)))?;
        assert!(ranks.iter().all(|got| *got == want));
    }
    Ok(())
}
