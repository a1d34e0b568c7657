use anyhow::Result;
use candle_core::Tensor;
use candle_fsdp::{Error, Mesh, World};
use candle_fsdp_tests::conformance;

use crate::support::*;

#[test]
fn threads_conform() -> Result<()> {
    [1, 2, 3, 6].into_iter().try_for_each(|ranks| World::threads(ranks, conformance::run).map(drop))
}

#[test]
fn a_tensor_larger_than_the_segment_is_summed_in_rank_order() -> Result<()> {
    let all: Vec<Tensor> = (0..3).map(|rank| noise(9_000_001, rank)).collect();
    let want = ((&all[0] + &all[1])? + &all[2])?.to_vec1::<f32>()?;
    let sums = World::threads(3, |world| {
        anyhow::Ok(world.all_reduce(&all[world.rank()])?.to_vec1::<f32>()?)
    })?;
    assert!(sums.iter().all(|sum| *sum == want));
    Ok(())
}

#[test]
fn a_shard_size_must_divide_the_world() {
    assert_fails(
        World::threads(6, |world| Mesh::hybrid(world, 4)),
        &["shard size of 4", "6 rank(s)", "[1, 2, 3, 6]"],
    );
    assert_fails(World::threads(1, |world| Mesh::hybrid(world, 0)), &["shard size of 0"]);
}

#[test]
fn ranks_that_disagree_all_get_an_error_that_names_both_sides() -> Result<()> {
    type Call = fn(&World) -> candle_fsdp::Result<Tensor>;
    let cases: [(Call, [&str; 2]); 3] = [
        (
            |world| world.all_gather(&noise(3 + world.rank() / 2, 0)),
            ["all-gather of [3] f32", "all-gather of [4] f32"],
        ),
        (
            |world| world.broadcast(Some(&noise(3, 0)), world.rank() / 2),
            ["from member 0", "from member 1"],
        ),
        (
            |world| {
                if world.rank() < 2 {
                    world.all_reduce(&noise(3, 0))
                } else {
                    world.all_gather(&noise(3, 0))
                }
            },
            ["all-reduce", "all-gather"],
        ),
    ];
    for (call, [one, other]) in cases {
        for result in World::threads(3, |world| anyhow::Ok(call(world)))? {
            assert_fails(result, &["ranks disagree", "rank 2", one, other]);
        }
    }
    Ok(())
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    let result =
        World::threads(2, |world| if world.rank() == 1 { Ok(()) } else { world.barrier() });
    assert!(matches!(result, Err(Error::PeerGone { rank: 0, peer: 1, .. })), "{result:?}");
}

#[test]
fn the_first_cause_reaches_every_rank() -> Result<()> {
    let results = World::threads(3, |world| {
        if world.rank() == 2 {
            world.abort("out of tea");
        }
        anyhow::Ok(world.barrier())
    })?;
    results.into_iter().for_each(|result| assert_fails(result, &["rank 2 failed: out of tea"]));
    Ok(())
}
