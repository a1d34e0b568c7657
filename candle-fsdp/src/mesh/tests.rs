//! Weights and gradients in each of their forms, on CPUs and, in a `cuda` build, on GPUs.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Fp8Format;
use crate::comm::{
    Collective, CpuOffload, Fp8, Gradient, Hardware, TransferOptions, Weight, World,
};
use crate::error::Result;
use crate::memory::{Accumulator, Buffer, Float, HostCopy, read, to_bytes, update};
use crate::mesh::Mesh;

/// What each rank returns: on CPUs, and then on GPUs if the build has them.
fn on_each<T: Send>(
    ranks: usize,
    shard_size: usize,
    body: impl Fn(&Mesh) -> Result<T> + Sync,
) -> Vec<Vec<T>> {
    let run = |world: &World| body(&Mesh::hybrid(world, shard_size)?);
    let all = [Hardware::Cpu].into_iter().chain(cfg!(feature = "cuda").then_some(Hardware::Cuda));
    all.map(|hardware| World::threads_on(hardware, ranks, run).unwrap()).collect()
}

fn noise(len: usize, seed: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
    (0..len).map(|_| random.random_range(-1.0..1.0)).collect()
}

fn in_fp8(fp8: Fp8) -> TransferOptions {
    TransferOptions { fp8: Some(fp8.min_elements(100)), offload: None }
}

fn floats(buffer: Buffer, len: usize) -> Result<Vec<f32>> {
    Ok(buffer.into_tensor(len).to_dtype(DType::F32)?.to_vec1()?)
}

fn gather(
    mesh: &Mesh,
    tensors: &[Vec<f32>],
    float: Float,
    transfer_options: TransferOptions,
) -> Result<Vec<Vec<f32>>> {
    let (group, mut weights) = (mesh.shard_group(), Vec::new());
    for unsharded in tensors {
        let len = unsharded.len().div_ceil(group.size());
        let own = unsharded
            .iter()
            .copied()
            .chain(std::iter::repeat(0.))
            .skip(group.rank() * len)
            .take(len);
        let shard = transfer_options.home(group.place()).zeros(len, DType::F32)?;
        let own = Tensor::from_iter(own, shard.device())?;
        update(&shard, |shard| candle_fsdp_kernels::copy(read(&own)?.input(), shard))?;
        weights.push(Weight {
            code: None,
            shard: shard.as_tensor().clone(),
            len: unsharded.len(),
            float,
            transfer_options,
        });
    }
    let gathered = mesh.start_gather("weights", weights)?.wait()?;
    gathered
        .into_iter()
        .zip(tensors)
        .map(|(buffer, unsharded)| floats(buffer, unsharded.len()))
        .collect()
}

/// Reduces the gradient `times` times, and returns the gathered sum of those means. Without `own`, this
/// rank has no gradient.
fn reduce(
    mesh: &Mesh,
    own: Option<&[f32]>,
    len: usize,
    reduce_dtype: Float,
    transfer_options: TransferOptions,
    times: usize,
) -> Result<Vec<f32>> {
    let group = mesh.shard_group();
    let shard = Arc::new(Accumulator::new(
        &transfer_options.home(group.place()),
        Float::F32,
        len.div_ceil(group.size()),
    ));
    for _ in 0..times {
        let unsharded =
            own.map(|own| Buffer::copy_of(&Tensor::new(own, &group.device())?)).transpose()?;
        let gradient = Gradient { unsharded, shard: shard.clone(), transfer_options };
        mesh.start_reduce("a gradient", reduce_dtype, mesh.all().size() as f64, vec![gradient])?;
    }
    group.flush()?;
    let sum = shard.take()?.unwrap().into_tensor(shard.len());
    Ok(group.all_gather(&sum)?.narrow(0, 0, len)?.to_vec1()?)
}

fn error(got: &[f32], want: &[f32]) -> f32 {
    let squares = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum::<f32>();
    (squares / want.iter().map(|want| want * want).sum::<f32>()).sqrt()
}

#[test]
fn every_rank_gets_the_weights_that_candles_e4m3_would_give() -> Result<()> {
    let tensors = [noise(3 * 200 - 1, 1), noise(99, 2)];
    let mut want = [Vec::new(), tensors[1].clone()];
    for block in tensors[0].chunks(200).flat_map(|shard| shard.chunks(32)) {
        let scale = block.iter().fold(0f32, |most, value| most.max(value.abs())) / 448.;
        let scaled =
            Tensor::from_iter(block.iter().map(|value| value * (1. / scale)), &Device::Cpu)?;
        let rounded = scaled.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        want[0].extend(rounded.iter().map(|value| value * scale));
    }
    for offload in [None, Some(CpuOffload::new())] {
        let transfer_options = TransferOptions { offload, ..in_fp8(Fp8::new().block_size(32)) };
        for ranks in on_each(3, 3, |mesh| gather(mesh, &tensors, Float::F32, transfer_options)) {
            assert!(ranks.iter().all(|got| *got == want));
        }
    }
    Ok(())
}

#[test]
fn blocks_keep_small_values_that_one_scale_loses_in_a_quarter_of_the_bytes() {
    // Long enough for the GPU to look for one scale in two stages.
    const LEN: usize = 2 * 128 * 140;
    let mut unsharded = noise(LEN, 1);
    unsharded[LEN - 1] = 1e12;
    let small = LEN / 2..LEN - 128;
    for (fp8, errors, bytes) in [
        (Fp8::new(), 0.01..0.03, LEN / 2 + 4 * 140),
        (Fp8::new().format(Fp8Format::E5m2), 0.03..0.06, LEN / 2 + 4 * 140),
        (Fp8::new().format(Fp8Format::E5m2).one_scale(), 0.9..1.1, LEN / 2 + 4),
        (Fp8::new().gathers(false), 0.0..1e-9, 4 * LEN / 2),
    ] {
        let all = on_each(2, 2, |mesh| {
            let got =
                gather(mesh, std::slice::from_ref(&unsharded), Float::F32, in_fp8(fp8))?.remove(0);
            Ok((got, mesh.shard_group().traffic()?.of(Collective::AllGather).bytes as usize))
        });
        let cpu = &all[0];
        assert!(all.iter().flatten().all(|rank| *rank == cpu[0]), "{fp8:?}");
        let error = error(&cpu[0].0[small.clone()], &unsharded[small.clone()]);
        assert!(errors.contains(&error) && cpu[0].1 == bytes, "{fp8:?}: {error}, {}", cpu[0].1);
    }
}

#[test]
fn gradients_in_fp8_are_near_the_mean_and_the_same_on_every_replica() {
    const LEN: usize = 3001;
    for (ranks, shard_size, offload) in
        [(3, 3, None), (3, 1, None), (6, 2, None), (4, 2, Some(CpuOffload::new()))]
    {
        let term = |rank: usize| (rank != 1).then(|| noise(LEN, rank));
        let terms: Vec<_> = (0..ranks).filter_map(term).collect();
        let twice_the_mean =
            |at: usize| 2. * terms.iter().map(|term| term[at]).sum::<f32>() / ranks as f32;
        let want: Vec<f32> = (0..LEN).map(twice_the_mean).collect();
        let all = on_each(ranks, shard_size, |mesh| {
            let (own, mut bytes) = (term(mesh.all().rank()), vec![[0; 2]]);
            let mut sum = Vec::new();
            for transfer_options in
                [TransferOptions::default(), TransferOptions { offload, ..in_fp8(Fp8::new()) }]
            {
                sum = reduce(mesh, own.as_deref(), LEN, Float::F32, transfer_options, 2)?;
                let within = mesh.shard_group().traffic()?.of(Collective::ReduceScatter);
                let between = mesh.replicate_group().traffic()?.of(Collective::AllReduce);
                bytes.push([within.bytes, between.bytes]);
            }
            for (stage, members) in [shard_size, ranks / shard_size].into_iter().enumerate() {
                let share = (bytes[2][stage] - bytes[1][stage]) as f64 / bytes[1][stage] as f64;
                assert!(members == 1 || (0.25..0.27).contains(&share), "{bytes:?}");
            }
            Ok(sum)
        });
        assert!(all.iter().flatten().all(|sum| *sum == all[0][0]));
        let error = error(&all[0][0], &want);
        assert!((0.005..0.05).contains(&error), "{ranks} ranks in groups of {shard_size}: {error}");
    }
}

#[test]
fn what_is_not_finite_survives_fp8_and_spares_its_neighbours() {
    let mut values = noise(600, 0);
    let odd = [(5, f32::NAN), (305, f32::INFINITY), (599, f32::NEG_INFINITY)];
    odd.into_iter().for_each(|(at, value)| values[at] = value);
    values[128..256].fill(0.);
    values[428..556].fill(1e-42);
    for format in [Fp8Format::E4m3, Fp8Format::E5m2] {
        let transfer_options = in_fp8(Fp8::new().format(format));
        let results = on_each(4, 2, |mesh| {
            let own = (mesh.all().rank() == 3).then_some(&values[..]);
            let weight =
                gather(mesh, std::slice::from_ref(&values), Float::Bf16, transfer_options)?
                    .remove(0);
            Ok([weight, reduce(mesh, own, 600, Float::F32, transfer_options, 4)?])
        });
        for got in results.iter().flatten().flatten() {
            for (got, want) in got.iter().zip(&values) {
                let is_lost = !want.is_finite()
                    && got.is_nan()
                    && (want.is_nan() || format == Fp8Format::E4m3);
                assert!(
                    is_lost
                        || got == want
                        || (got - want).abs() <= 0.4 * want.abs().max(1e-4) && want.is_finite(),
                    "{got} for {want}"
                );
            }
        }
    }
}

/// Dividing only the sum by four would overflow the first, and dividing only the terms would lose the second.
#[test]
fn f16_gradients_are_divided_partly_before_their_sum_and_partly_after() {
    let values = [30_000., 2f32.powi(-23)].repeat(4);
    for shard_size in [4, 2, 1] {
        let means = on_each(4, shard_size, |mesh| {
            reduce(mesh, Some(&values), 8, Float::F16, TransferOptions::default(), 1)
        });
        assert!(means.iter().flatten().all(|mean| *mean == values), "{means:?}");
    }
}

#[test]
fn offloaded_shards_give_what_resident_ones_do() {
    const LEN: usize = 1200;
    let tensors = [noise(LEN / 3, 1), noise(LEN - LEN / 3, 2)];
    for (ranks, shard_size, pinned) in [(1, 1, true), (2, 2, false), (4, 2, true)] {
        on_each(ranks, shard_size, |mesh| {
            let own = noise(LEN / 2, mesh.all().rank());
            let step = |offload| {
                let transfer_options = TransferOptions { fp8: None, offload };
                Result::Ok((
                    gather(mesh, &tensors, Float::Bf16, transfer_options)?,
                    reduce(mesh, Some(&own), LEN / 2, Float::F32, transfer_options, 2)?,
                ))
            };
            let resident = step(None)?;
            for _ in 0..3 {
                assert_eq!(step(Some(CpuOffload::new().pin_memory(pinned)))?, resident);
            }
            Ok(())
        });
    }
}

#[test]
fn a_host_copy_has_the_values_of_its_start() {
    on_each(1, 1, |mesh| {
        let (values, mut copy) =
            (Tensor::from_vec(noise(12, 0), (3, 4), &mesh.all().device())?, HostCopy::default());
        for tensor in [
            values.copy()?.t()?,
            values.to_dtype(DType::BF16)?,
            (&values * 99.)?.to_dtype(DType::U8)?,
            values,
        ] {
            let want = to_bytes(&tensor)?;
            copy.start(&tensor)?;
            tensor.zero_set()?;
            assert_eq!(copy.bytes()?, want);
        }
        Ok(())
    });
}
