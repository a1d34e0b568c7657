use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::{Error, Mesh, World};

use crate::support::*;

#[test]
fn each_collective_equals_the_serial_result() -> Result<()> {
    for (ranks, dtype) in
        [(1, DType::F32), (2, DType::BF16), (3, DType::F32), (5, DType::I64), (4, DType::F64)]
    {
        // Small whole numbers, so that every sum is exact in every dtype.
        let of = |rank: usize| (noise((ranks * 2, 7), rank as u64) * 20.)?.round()?.to_dtype(dtype);
        let all = (0..ranks).map(of).collect::<Result<Vec<_>, _>>()?;
        let (sum, root) = (Tensor::stack(&all, 0)?.sum(0)?, ranks - 1);
        World::threads(ranks, |world| {
            let (rank, own) = (world.rank(), &all[world.rank()]);
            let on_root = (rank == root).then_some(own);
            let cases = [
                (world.all_gather(own)?, Tensor::cat(&all, 0)?),
                (world.all_gather(&own.t()?)?, Tensor::stack(&all, 0)?.t()?.flatten_to(1)?),
                (world.all_reduce(own)?, sum.clone()),
                (world.reduce_scatter(own)?, sum.narrow(0, 2 * rank, 2)?),
                (world.broadcast(on_root, root)?, all[root].clone()),
                (world.scatter(on_root, root)?, all[root].narrow(0, 2 * rank, 2)?),
            ];
            for (at, (got, want)) in cases.iter().enumerate() {
                assert_eq!(
                    (got.dims(), got.dtype(), values(got)),
                    (want.dims(), dtype, values(want)),
                    "case {at}"
                );
            }
            anyhow::Ok(world.barrier()?)
        })?;
    }
    Ok(())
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
fn a_hybrid_mesh_has_consecutive_shard_groups() -> Result<()> {
    let groups = on_mesh(6, 3, |mesh| {
        let rank = Tensor::new(mesh.all().rank() as u32, &Device::Cpu)?;
        let members =
            |group: &candle_fsdp::Group| anyhow::Ok(group.all_gather(&rank)?.to_vec1::<u32>()?);
        Ok((members(mesh.shard_group())?, members(mesh.replicate_group())?))
    })?;
    assert_eq!(groups[4], (vec![3, 4, 5], vec![1, 4]));
    assert_eq!(groups[2], (vec![0, 1, 2], vec![2, 5]));
    assert_fails(
        World::threads(6, |world| Mesh::hybrid(world, 4)),
        &["shard size of 4", "6 rank(s)", "[1, 2, 3, 6]"],
    );
    assert_fails(World::threads(1, |world| Mesh::hybrid(world, 0)), &["shard size of 0"]);
    Ok(())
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
fn bad_arguments_are_errors_on_every_rank_and_the_job_goes_on() -> Result<()> {
    World::threads(2, |world| {
        assert_fails(world.reduce_scatter(&noise(3, 0)), &["[3]", "2 ranks"]);
        assert_fails(world.scatter(Some(&noise(3, 0)), 0), &["[3]", "2 ranks"]);
        assert_fails(world.broadcast(None, 1), &["needs a tensor", "member 1"]);
        assert_fails(world.broadcast(Some(&noise(3, 0)), 2), &["member 2", "group of 2"]);
        assert_fails(world.share(|| Err::<(), _>("no such file")), &["no such file"]);
        world.barrier()
    })?;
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
