//! What every back end must do, on a world of any size. Nothing here fails the job on purpose.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use candle_fsdp::{Collective, Group, Mesh, World};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const DTYPES: [DType; 5] = [DType::F32, DType::BF16, DType::F16, DType::F64, DType::I64];
/// Several chunks of any back end, and not a round number of them.
const LONG: usize = 1_200_007;

/// Every rank must call it.
pub fn run(world: &World) -> Result<()> {
    for dtype in DTYPES {
        collectives_equal_the_serial_result(world, 2, 7, dtype)?;
    }
    collectives_equal_the_serial_result(world, 1, LONG / world.size(), DType::F32)?;
    for dtype in DTYPES {
        rows_reach_their_ranks(world, 3, dtype)?;
    }
    rows_reach_their_ranks(world, LONG / 3 / world.size(), DType::F32)?;
    traffic_is_counted(world)?;
    disjoint_groups_work_at_their_own_pace(world)?;
    scalars_and_empty_tensors_travel(world)?;
    a_sum_is_the_same_to_the_bit_on_every_rank(world)?;
    bad_arguments_are_errors_and_the_job_goes_on(world)?;
    for shard_size in (1..=world.size()).filter(|size| world.size().is_multiple_of(*size)) {
        the_groups_of_a_mesh_work_apart(world, shard_size)
            .with_context(|| format!("with a shard size of {shard_size}"))?;
    }
    Ok(world.barrier()?)
}

/// On tensors of `rows` for each member.
fn collectives_equal_the_serial_result(
    group: &Group,
    rows: usize,
    columns: usize,
    dtype: DType,
) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    // Whole numbers whose sums are exact in every dtype and in any order.
    let largest = (256 / size).max(1) as f64;
    let of = |rank| (noise((size * rows, columns), rank)? * largest)?.round()?.to_dtype(dtype);
    let all = (0..size).map(of).collect::<Result<Vec<_>, _>>()?;
    let (own, root) = (&all[rank], size - 1);
    let (sum, on_root) = (Tensor::stack(&all, 0)?.sum(0)?, (rank == root).then_some(own));
    let own_part = |whole: &Tensor| whole.narrow(0, rows * rank, rows);

    same("all_gather", group.all_gather(own)?, Tensor::cat(&all, 0)?)?;
    let transposes = Tensor::stack(&all, 0)?.t()?.flatten_to(1)?;
    same("all_gather of a transpose", group.all_gather(&own.t()?)?, transposes)?;
    same("reduce_scatter", group.reduce_scatter(own)?, own_part(&sum)?)?;
    same("all_reduce", group.all_reduce(own)?, sum)?;
    same("broadcast", group.broadcast(on_root, root)?, all[root].clone())?;
    same("scatter", group.scatter(on_root, root)?, own_part(&all[root])?)
}

/// Some pairs have no rows, member 1 sends none and member 2 gets none.
fn rows_reach_their_ranks(group: &Group, width: usize, dtype: DType) -> Result<()> {
    let (rank, members) = (group.rank(), 0..group.size());
    let count =
        |from: usize, to: usize| if from == 1 || to == 2 { 0 } else { (2 + 3 * from + to) % 4 };
    let rows = |from: usize, to: usize| {
        (noise((count(from, to), width), 100 * from + to)? * 99.)?.round()?.to_dtype(dtype)
    };
    let joined = |parts: Vec<candle_core::Result<Tensor>>| {
        Tensor::cat(&parts.into_iter().collect::<Result<Vec<_>, _>>()?, 0)
    };
    let own = joined(members.clone().map(|to| rows(rank, to)).collect())?;
    let want = joined(members.clone().map(|from| rows(from, rank)).collect())?;
    let counts: Vec<usize> = members.clone().map(|to| count(rank, to)).collect();
    let (got, received) = group.all_to_all(&own.to_device(&group.device())?, &counts)?;
    ensure!(
        received.iter().copied().eq(members.map(|from| count(from, rank))),
        "{received:?} rows came"
    );
    same("all_to_all", got.to_device(&Device::Cpu)?, want)?;
    let (back, _) = group.all_to_all(&got, &received)?;
    same("all_to_all, there and back", back.to_device(&Device::Cpu)?, own.clone())?;
    let nothing = own.narrow(0, 0, 0)?;
    same("all_to_all of nothing", group.all_to_all(&nothing, &vec![0; counts.len()])?.0, nothing)
}

fn traffic_is_counted(group: &Group) -> Result<()> {
    let (before, size) = (group.traffic()?, group.size());
    // 64 bytes for each member.
    let tensor = noise((size, 16), 0)?.to_device(&group.device())?;
    group.all_gather(&tensor)?;
    group.reduce_scatter(&tensor)?;
    group.all_reduce(&tensor)?;
    group.all_to_all(&tensor, &vec![1; size])?;
    let (sent, peers) = (group.traffic()? - before, size as u64 - 1);
    for (kind, parts) in [
        (Collective::AllGather, peers + 1),
        (Collective::ReduceScatter, 1),
        (Collective::AllReduce, 2),
        (Collective::AllToAll, 1),
    ] {
        let sent = sent.of(kind);
        ensure!(
            (sent.calls, sent.bytes) == (peers.min(1), parts * peers * 64),
            "{kind:?}: {sent:?}"
        );
    }
    Ok(())
}

/// The odd ranks and the even ones, each backwards.
fn disjoint_groups_work_at_their_own_pace(world: &World) -> Result<()> {
    let side = world.rank() % 2;
    let members: Vec<usize> = (0..world.size()).rev().filter(|rank| rank % 2 == side).collect();
    let (group, before) = (world.subgroup(&members)?, world.traffic()?);
    let ranks =
        group.all_gather(&Tensor::new(world.rank() as u32, &Device::Cpu)?)?.to_vec1::<u32>()?;
    ensure!(ranks.iter().map(|rank| *rank as usize).eq(members), "a sub-group has ranks {ranks:?}");
    for _ in 0..=side {
        collectives_equal_the_serial_result(&group, 1 + side, 7, DType::F32)?;
        rows_reach_their_ranks(&group, 5, DType::BF16)?;
    }
    ensure!(world.traffic()? == before, "a sub-group's traffic was counted as the world's");
    Ok(())
}

fn scalars_and_empty_tensors_travel(group: &Group) -> Result<()> {
    let (one, size) = (Tensor::new(1f64, &Device::Cpu)?, group.size() as f64);
    same("all_reduce of a scalar", group.all_reduce(&one)?, (&one * size)?)?;
    let empty = Tensor::zeros((0, 3), DType::F32, &Device::Cpu)?;
    same("all_gather of nothing", group.all_gather(&empty)?, empty.clone())?;
    same("all_reduce of nothing", group.all_reduce(&empty)?, empty)?;
    let shared = group.share(|| anyhow::Ok(format!("from member {}", group.rank())))?;
    ensure!(shared == "from member 0", "share gave {shared:?}");
    Ok(())
}

fn a_sum_is_the_same_to_the_bit_on_every_rank(group: &Group) -> Result<()> {
    let sum = group.all_reduce(&noise(1001, group.rank())?)?;
    same("a sum of fractions", group.broadcast(Some(&sum), 0)?, sum)
}

fn bad_arguments_are_errors_and_the_job_goes_on(group: &Group) -> Result<()> {
    let (size, last) = (group.size(), group.size() - 1);
    let uneven = noise(size + 1, 0)?;
    if size > 1 {
        let complaint =
            format!("[{}] f32 needs a first dimension that {size} ranks divide", size + 1);
        refused(group.reduce_scatter(&uneven), &complaint)?;
        refused(group.scatter(Some(&uneven), 0), &complaint)?;
    }
    refused(group.broadcast(None, last), &format!("needs a tensor on its root, member {last}"))?;
    refused(group.broadcast(Some(&uneven), size), &format!("member {size} of a group of {size}"))?;
    refused(group.all_to_all(&uneven, &vec![1; size]), "add up to its first dimension")?;
    refused(
        group.all_to_all(&uneven, &vec![1; size + 1]),
        &format!("a count for each of {size} rank(s)"),
    )?;
    for members in [vec![], vec![group.rank(); 2], vec![group.rank(), size]] {
        refused(group.subgroup(&members), &format!("among them, not {members:?}"))?;
    }
    refused(group.share(|| Err::<(), _>("no such file")), "no such file")?;
    Ok(group.barrier()?)
}

fn the_groups_of_a_mesh_work_apart(world: &World, shard_size: usize) -> Result<()> {
    let mesh = Mesh::hybrid(world, shard_size)?;
    let (rank, size, step) = (world.rank() as u32, world.size() as u32, shard_size as u32);
    let (own, first) = (Tensor::new(rank, &Device::Cpu)?, rank - rank % step);
    for (group, members) in [
        (mesh.shard_group(), Tensor::arange(first, first + step, &Device::Cpu)?),
        (mesh.replicate_group(), Tensor::arange_step(rank % step, size, step, &Device::Cpu)?),
    ] {
        same("the members of a group", group.all_gather(&own)?, members)?;
        collectives_equal_the_serial_result(group, 2, 7, DType::F32)?;
    }
    // One group runs ahead, and the others must not need to know.
    if first == 0 {
        mesh.shard_group().barrier()?;
    }
    Ok(())
}

/// Repeatable values in [-1, 1).
fn noise(shape: impl Into<Shape>, seed: usize) -> candle_core::Result<Tensor> {
    let (shape, mut random) = (shape.into(), ChaCha8Rng::seed_from_u64(seed as u64));
    Tensor::from_iter(
        (0..shape.elem_count()).map(|_| random.random_range(-1f32..1.)),
        &Device::Cpu,
    )?
    .reshape(shape)
}

fn same(what: &str, got: Tensor, want: Tensor) -> Result<()> {
    let kind = |tensor: &Tensor| format!("{:?} {}", tensor.dims(), tensor.dtype().as_str());
    ensure!(kind(&got) == kind(&want), "{what} gave {}, not {}", kind(&got), kind(&want));
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_dtype(DType::F64)?.to_vec1::<f64>();
    let mut pairs = values(&got)?.into_iter().zip(values(&want)?).enumerate();
    match pairs.find(|(_, (got, want))| got != want) {
        Some((at, (is, due))) => bail!("{what}, {}: element {at} is {is}, not {due}", kind(&want)),
        None => Ok(()),
    }
}

fn refused<T>(result: candle_fsdp::Result<T>, complaint: &str) -> Result<()> {
    let error = result.err().with_context(|| format!("no error said {complaint:?}"))?.to_string();
    ensure!(error.contains(complaint), "expected {complaint:?} in: {error}");
    Ok(())
}
