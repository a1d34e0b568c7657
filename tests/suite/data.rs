//! The sampler and the loader.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};

use anyhow::Result;
use candle_fsdp::World;
use candle_fsdp::data::{DataLoader, Dataset, Draw, LastBatch, Sampler};

use crate::support::*;

/// Samples that are their own numbers. Only those of one parity fit together.
struct Numbers {
    count: usize,
    read: fn(usize) -> candle_core::Result<usize>,
}

impl Dataset for Numbers {
    type MicroBatch = Vec<usize>;

    fn samples(&self) -> usize {
        self.count
    }

    fn fit_together(&self, sample: usize, other: usize) -> bool {
        sample % 2 == other % 2
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Vec<usize>> {
        draws.iter().map(|draw| (self.read)(draw.sample)).collect()
    }
}

fn batches(sampler: &mut Sampler, count: usize) -> Vec<Vec<usize>> {
    (0..count).map(|_| sampler.next_batch().iter().map(|draw| draw.sample).collect()).collect()
}

fn sorted(mut samples: Vec<usize>) -> Vec<usize> {
    samples.sort();
    samples
}

#[test]
fn the_last_batch_is_uneven_dropped_or_filled() -> Result<()> {
    let four = |last| Sampler::new(5, 2, last).map(|mut sampler| batches(&mut sampler, 4));
    assert_eq!(four(LastBatch::Uneven)?, [&[0, 1][..], &[2, 3], &[4], &[0, 1]]);
    assert_eq!(four(LastBatch::Drop)?, [[0, 1], [2, 3], [0, 1], [2, 3]]);
    assert_eq!(four(LastBatch::Fill)?, [[0, 1], [2, 3], [4, 0], [1, 2]]);
    assert_eq!(batches(&mut Sampler::new(2, 5, LastBatch::Fill)?, 1), [[0, 1, 0, 1, 0]]);
    assert_fails(Sampler::new(0, 1, LastBatch::Fill), &["empty"]);
    assert_fails(Sampler::new(1, 0, LastBatch::Fill), &["at least one"]);
    assert_fails(Sampler::new(3, 4, LastBatch::Drop), &["3 sample(s)", "batch is 4"]);
    Ok(())
}

#[test]
fn an_epochs_order_depends_on_the_seed_and_its_number_alone() -> Result<()> {
    let sampler = |seed, last| Sampler::new(23, 4, last).unwrap().shuffle(seed);
    let mut unbroken = sampler(1, LastBatch::Uneven);
    let epochs = [(); 3].map(|()| batches(&mut unbroken, 6).concat());
    assert!(epochs.iter().all(|epoch| sorted(epoch.clone()) == Vec::from_iter(0..23)));
    assert!(epochs[0] != epochs[1] && unbroken.epoch() == 3);
    assert_ne!(batches(&mut sampler(2, LastBatch::Uneven), 6).concat(), epochs[0]);
    unbroken.seek(23);
    assert_eq!(batches(&mut unbroken, 6).concat(), epochs[1]);

    for last in [LastBatch::Uneven, LastBatch::Drop, LastBatch::Fill] {
        let mut unbroken = sampler(1, last);
        for _ in 0..14 {
            let mut resumed = sampler(1, last);
            resumed.seek(unbroken.position());
            assert_eq!(resumed.next_batch(), unbroken.next_batch());
        }
    }
    Ok(())
}

/// A checkpoint holds only a position, so a release of `rand` that shuffled otherwise would change resumed runs.
#[test]
fn the_order_of_a_seed_stays_that_of_the_first_release() -> Result<()> {
    let mut sampler = Sampler::new(10, 10, LastBatch::Uneven)?.shuffle(1);
    assert_eq!(
        batches(&mut sampler, 2),
        [[5, 6, 8, 0, 3, 9, 7, 4, 1, 2], [8, 0, 5, 6, 9, 2, 7, 3, 4, 1]]
    );
    Ok(())
}

#[test]
fn ranks_get_equally_many_micro_batches_with_no_sample_lost_or_repeated() -> Result<()> {
    let sampler = Sampler::new(23, 7, LastBatch::Uneven)?.shuffle(3);
    let want = batches(&mut sampler.clone(), 8);
    for (ranks, limit, prefetch) in [(1, 3, 0), (3, 2, 1), (4, 1, 5), (9, 2, 2)] {
        let got = World::threads(ranks, |world| {
            let mut loader =
                DataLoader::new(Numbers { count: 23, read: Ok }, sampler.clone(), world)?
                    .micro_batch_size(NonZeroUsize::new(limit).unwrap())
                    .prefetch(prefetch);
            want.iter().map(|_| loader.next_batch()?.collect()).collect::<Result<Vec<Vec<_>>, _>>()
        })?;
        for (step, want) in want.iter().enumerate() {
            assert!(got.iter().all(|rank| rank[step].len() == got[0][step].len()));
            let all: Vec<_> = got.iter().flat_map(|rank| rank[step].clone()).flatten().collect();
            assert!(all.iter().all(|samples| (1..=limit).contains(&samples.len())));
            assert!(all.iter().all(|samples| samples.iter().all(|at| at % 2 == samples[0] % 2)));
            assert_eq!(sorted(all.concat()), sorted(want.clone()));
        }
    }
    Ok(())
}

#[test]
fn the_loader_reads_ahead_by_a_bounded_amount_that_its_position_ignores() -> Result<()> {
    struct Watched(Sender<usize>, &'static AtomicUsize);

    impl Dataset for Watched {
        type MicroBatch = usize;

        fn samples(&self) -> usize {
            100
        }

        fn load(&self, draws: &[Draw]) -> candle_core::Result<usize> {
            self.1.fetch_add(1, Ordering::SeqCst);
            self.0.send(draws[0].sample).unwrap();
            Ok(draws[0].sample)
        }
    }

    static READS: AtomicUsize = AtomicUsize::new(0);
    let ((sender, read), world) = (channel(), World::single()?);
    let sampler = Sampler::new(100, 1, LastBatch::Uneven)?;
    let mut loader = DataLoader::new(Watched(sender, &READS), sampler, &world)?.prefetch(3);
    assert_eq!(loader.next_batch()?.next().unwrap()?, Some(0));
    assert_eq!(Vec::from_iter(read.iter().take(4)), [0, 1, 2, 3]);
    assert_eq!(loader.sampler().position(), 1);

    loader.sampler_mut().seek(50);
    assert_eq!(READS.load(Ordering::SeqCst), 4);
    assert_eq!(loader.next_batch()?.next().unwrap()?, Some(50));
    drop(loader.next_batch()?);
    assert_eq!(loader.next_batch()?.next().unwrap()?, Some(52), "51 was given up");
    Ok(())
}

#[test]
fn a_failed_read_comes_in_its_turn_and_a_panic_does_not_hang() -> Result<()> {
    let read = |sample| match sample {
        1 => Err(candle_core::Error::Msg("unreadable".into())),
        3 => panic!("a bug in the data set"),
        _ => Ok(sample),
    };
    let (sampler, world) = (Sampler::new(5, 1, LastBatch::Uneven)?, World::single()?);
    assert_fails(
        DataLoader::new(Numbers { count: 4, read }, sampler.clone(), &world),
        &["5 sample(s)", "of 4"],
    );
    let mut loader = DataLoader::new(Numbers { count: 5, read }, sampler, &world)?;
    let mut next = || loader.next_batch()?.next().unwrap();
    assert_eq!(next()?, Some(vec![0]));
    assert_fails(next(), &["unreadable"]);
    assert_eq!(next()?, Some(vec![2]));
    assert_fails(next(), &["panicked"]);
    assert_fails(loader.next_batch()?.next().unwrap(), &["panicked"]);
    Ok(())
}

#[test]
fn buckets_make_batches_of_like_samples_and_lose_none() -> Result<()> {
    let bucket = |sample: usize| sample % 3;
    let plain = |last| Sampler::new(62, 4, last).unwrap().shuffle(1);
    for (last, start) in
        [(LastBatch::Fill, 0), (LastBatch::Fill, 62), (LastBatch::Uneven, 0), (LastBatch::Drop, 0)]
    {
        let mut sampler = plain(last).bucket(bucket);
        sampler.seek(start);
        let got = batches(&mut sampler.clone(), 62);
        let mixed =
            got.iter().filter(|batch| batch.iter().any(|at| bucket(*at) != bucket(batch[0])));
        assert!(
            mixed.count() <= 2 * 5,
            "{last:?}: at most one for each border of an epoch's buckets"
        );
        assert!(!got[..15].is_sorted_by_key(|batch| bucket(batch[0])), "the batches are shuffled");
        let all = got.concat();
        for epoch in all.chunks_exact(if last == LastBatch::Drop { 60 } else { 62 }) {
            assert!(sorted(epoch.into()).is_sorted_by(|a, b| a < b), "{last:?}: {epoch:?}");
        }
        for _ in 0..40 {
            let mut resumed = plain(last).bucket(bucket);
            resumed.seek(sampler.position());
            assert_eq!(resumed.next_batch(), sampler.next_batch());
        }
    }
    let last = LastBatch::Fill;
    assert_eq!(batches(&mut plain(last).bucket(|_| 7), 40), batches(&mut plain(last), 40));
    assert_eq!(batches(&mut Sampler::new(5, 3, last)?.bucket(bucket), 2), [[0, 1, 2], [3, 4, 0]]);
    Ok(())
}

#[test]
fn ranks_work_on_like_samples_at_the_same_time() -> Result<()> {
    struct Sizes(&'static [usize]);

    impl Dataset for Sizes {
        type MicroBatch = usize;

        fn samples(&self) -> usize {
            self.0.len()
        }

        fn bucket(&self, sample: usize) -> usize {
            self.0[sample]
        }

        fn load(&self, draws: &[Draw]) -> candle_core::Result<usize> {
            Ok(self.0[draws[0].sample])
        }
    }

    let got = World::threads(2, |world| {
        let sampler = Sampler::new(7, 7, LastBatch::Uneven)?;
        let mut loader = DataLoader::new(Sizes(&[9, 1, 9, 1, 5, 1, 5]), sampler, world)?;
        loader.next_batch()?.collect::<Result<Vec<_>, _>>()
    })?;
    assert_eq!(got, [[Some(9), Some(5), Some(1), Some(1)], [Some(9), Some(5), Some(1), None]]);
    Ok(())
}
