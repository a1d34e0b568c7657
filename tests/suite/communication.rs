//! fp8, offload and sub-groups, as a user meets them.

use anyhow::Result;
use candle_core::{Module, Tensor};
use candle_fsdp::{
    AutoWrap, Collective, CpuOffload, Fp8, Mesh, Policy, Reshard, ShardConfig, ShardedVarBuilder,
    Strategy, World, nn,
};
use candle_nn::{Optimizer, SGD};

use crate::support::*;

fn in_fp8(fp8: Fp8) -> ShardConfig {
    ShardConfig::new().policy(Policy::new().fp8(fp8))
}

#[test]
fn every_option_trains_on_cpu_ranks() -> Result<()> {
    World::threads(4, candle_fsdp_tests::options::check).map(drop)
}

#[test]
fn two_groups_train_different_models_at_once() -> Result<()> {
    let train = |mesh: &Mesh, layers: usize| {
        let model = seeded(mesh, ShardConfig::new(), linears(layers))?;
        let mut optimizer = SGD::new(model.vars(), 0.1)?;
        for step in 0..2 * layers as u64 {
            optimizer.backward_step(&model.forward(&noise((2, 4), step))?.sqr()?.mean_all()?)?;
        }
        anyhow::Ok(model.full_tensor("0.weight")?)
    };
    World::threads(6, |world| {
        let (members, layers): (&[usize], _) =
            if world.rank() % 3 == 1 { (&[4, 1], 1) } else { (&[0, 2, 3, 5], 3) };
        let got = train(&Mesh::hybrid(&world.subgroup(members)?, 2)?, layers)?;
        assert_close(&got, &train(&Mesh::sharded(&World::single()?)?, layers)?, 1e-5, "a weight");
        assert_eq!(world.traffic()?.total().calls, 0);
        anyhow::Ok(world.barrier()?)
    })
    .map(drop)
}

#[test]
fn fp8_spares_small_weights_and_the_gathers_of_embeddings() -> Result<()> {
    // A rank sends half of the 1,024 values: as f32, or a byte each and four scales.
    let (wide, narrow, any) = (2048, 528, Fp8::new().min_elements(1024));
    for (fp8, want) in [
        (any.min_elements(1025), [wide, wide]),
        (any, [wide, narrow]),
        (any.embeddings(true), [narrow, narrow]),
        (any.embeddings(true).gradients(false), [narrow, wide]),
    ] {
        on_mesh(2, 2, |mesh| {
            let table = ShardedVarBuilder::from_seed(0, mesh, in_fp8(fp8))
                .build_auto(AutoWrap::by_size(usize::MAX), |vb| nn::embedding(64, 16, vb))?;
            table.forward(&Tensor::new(&[3u32], &mesh.all().device())?)?.sum_all()?.backward()?;
            let sent = mesh.shard_group().traffic()?;
            assert_eq!(
                [Collective::AllGather, Collective::ReduceScatter].map(|kind| sent.of(kind).bytes),
                want,
                "{fp8:?}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn weights_in_fp8_are_rounded_once_however_they_are_kept_and_their_masters_not_at_all() -> Result<()>
{
    on_mesh(4, 4, |mesh| {
        let run = |config| {
            let model = seeded(mesh, config, linears(2))?;
            let gradients = model.forward(&noise((2, 4), 0))?.sqr()?.sum_all()?.backward()?;
            let gradient = model.full_gradient(&gradients, "0.weight")?.unwrap();
            anyhow::Ok([model.full_tensor("0.weight")?, gradient].map(|tensor| values(&tensor)))
        };
        let config = in_fp8(Fp8::new().min_elements(0).gradients(false));
        let ([exact, exact_gradient], [master, gradient]) =
            (run(ShardConfig::new())?, run(config.clone())?);
        assert!(master == exact && gradient != exact_gradient);
        for reshard in [Reshard::Never, Reshard::ToGroupOf(2)] {
            assert_eq!(
                run(config.clone().policy(Policy::new().reshard_after_forward(reshard)))?[1],
                gradient
            );
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn fp8_settings_that_cannot_apply_are_errors() {
    let unsharded = Policy::new().strategy(Strategy::None);
    for (config, complaint) in [
        (in_fp8(Fp8::new().block_size(0)), "8 to 65536 values, not 0"),
        (in_fp8(Fp8::new().gathers(false).gradients(false)), "neither gathers nor gradients"),
        (in_fp8(Fp8::new().gradients(false)).policy(unsharded), "no gathers for fp8"),
    ] {
        assert_fails(
            on_mesh(2, 2, |mesh| seeded(mesh, config.clone(), linears(1)).map(drop)),
            &[complaint],
        );
    }
}

#[test]
fn ranks_that_differ_on_fp8_or_offload_are_an_error() {
    for (odd, name) in [
        (Policy::new().fp8(Fp8::new()), "fp8"),
        (Policy::new().cpu_offload(CpuOffload::new()), "cpu_offload"),
    ] {
        let built = on_mesh(2, 2, |mesh| {
            let policy = if mesh.all().rank() == 1 { odd } else { Policy::new() };
            seeded(mesh, ShardConfig::new().policy(policy), linears(1)).map(drop)
        });
        assert_fails(
            built,
            &["ranks disagree", &format!("{name}: Some"), &format!("{name}: None")],
        );
    }
}
