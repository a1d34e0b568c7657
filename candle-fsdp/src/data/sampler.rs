//! The order of the samples.

use std::sync::Arc;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::buckets;
use crate::error::{Error, Result};

/// One use of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Draw {
    /// The sample's number in the data set.
    pub sample: usize,
    /// The draw's place in the run, which no other draw has. Noise that is seeded with this is the same on
    /// every mesh, and after a resume.
    pub position: u64,
}

/// What becomes of the samples that are left over at the end of an epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LastBatch {
    /// They make a smaller batch, so each epoch has every sample exactly once.
    #[default]
    Uneven,
    /// They are left out of this epoch.
    Drop,
    /// The first samples of the next epoch fill their batch up.
    Fill,
}

/// Goes through a data set again and again, in batches of the whole job. Every rank has one, and all
/// give the same batches.
#[derive(Clone, Debug)]
pub struct Sampler {
    pub(super) samples: usize,
    batch_size: usize,
    seed: Option<u64>,
    last_batch: LastBatch,
    position: u64,
    /// The bucket of each sample; `None` if all are in the same one.
    buckets: Option<Arc<[usize]>>,
    /// The last shuffled order, cached under its epoch and that epoch's [`head_of`](Self::head_of).
    pub(super) order: Option<((u64, usize), Vec<usize>)>,
}

impl Sampler {
    /// Takes `samples` in order, `batch_size` at a time over all ranks, which need not divide it.
    pub fn new(samples: usize, batch_size: usize, last_batch: LastBatch) -> Result<Self> {
        let complaint = if samples == 0 {
            "the data set is empty".into()
        } else if batch_size == 0 {
            "a batch needs at least one sample".into()
        } else if last_batch == LastBatch::Drop && samples < batch_size {
            format!(
                "dropping the last batch leaves none: there are {samples} sample(s), and a batch is {batch_size}"
            )
        } else {
            return Ok(Self {
                samples,
                batch_size,
                seed: None,
                last_batch,
                position: 0,
                buckets: None,
                order: None,
            });
        };
        Err(Error::Invalid(complaint))
    }

    /// Gives each epoch an order of its own, which depends on `seed` and the epoch's number alone.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), order: None, ..self }
    }

    /// Makes shuffled batches of samples in the same or neighbouring [buckets](super::Dataset::bucket), so
    /// that no rank waits long for another. An epoch still has each sample once. The order then depends
    /// on the batch size too, but not on the mesh. Without [`shuffle`](Self::shuffle) it changes nothing.
    pub fn bucket(self, bucket_of: impl FnMut(usize) -> usize) -> Self {
        let buckets: Arc<[usize]> = (0..self.samples).map(bucket_of).collect();
        let differ = buckets.iter().any(|bucket| *bucket != buckets[0]);
        Self { buckets: differ.then_some(buckets), order: None, ..self }
    }

    /// How many batches it takes to get through an epoch from its start.
    pub fn batches_in_an_epoch(&self) -> usize {
        match self.last_batch {
            LastBatch::Drop => self.samples / self.batch_size,
            LastBatch::Uneven | LastBatch::Fill => self.samples.div_ceil(self.batch_size),
        }
    }

    /// The epoch that the next batch starts in, from 0.
    pub fn epoch(&self) -> u64 {
        self.position / self.samples as u64
    }

    /// How many samples have been drawn or dropped. This does not depend on the mesh.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Goes on from a [`position`](Self::position), which may come from a run with another batch size.
    pub fn seek(&mut self, position: u64) {
        self.position = position;
        if self.last_batch == LastBatch::Drop && self.left_in_epoch() < self.batch_size {
            self.position += self.left_in_epoch() as u64;
        }
    }

    /// The draws of all ranks for one step.
    pub fn next_batch(&mut self) -> Vec<Draw> {
        let len = match self.last_batch {
            LastBatch::Uneven => self.batch_size.min(self.left_in_epoch()),
            LastBatch::Drop | LastBatch::Fill => self.batch_size,
        };
        let positions = self.position..self.position + len as u64;
        self.seek(positions.end);
        positions.map(|position| Draw { sample: self.sample_at(position), position }).collect()
    }

    fn left_in_epoch(&self) -> usize {
        self.samples - (self.position % self.samples as u64) as usize
    }

    /// How many samples of an epoch fill the last batch of the one before. After a [`seek`](Self::seek),
    /// batches need not start at multiples of their size.
    fn head_of(&self, epoch: u64) -> usize {
        let (start, size) = (epoch * self.samples as u64, self.batch_size as u64);
        match self.last_batch {
            LastBatch::Fill => ((self.position % size + size - start % size) % size) as usize,
            LastBatch::Uneven | LastBatch::Drop => 0,
        }
    }

    fn sample_at(&mut self, position: u64) -> usize {
        let samples = self.samples as u64;
        let (epoch, at) = (position / samples, (position % samples) as usize);
        let Some(seed) = self.seed else { return at };
        let head = self.head_of(epoch);
        self.order.take_if(|(shuffled_for, _)| *shuffled_for != (epoch, head));
        let (_, order) = self.order.get_or_insert_with(|| {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            // Epochs take the seed's streams from the last one down, so a data set may use
            // a draw's position as its stream.
            random.set_stream(!epoch);
            let mut order: Vec<usize> = (0..self.samples).collect();
            order.shuffle(&mut random);
            if let Some(buckets) = &self.buckets {
                // The dropped samples are set aside before sorting, or they would always be the lowest bucket's.
                let kept = match self.last_batch {
                    LastBatch::Drop => self.samples - self.samples % self.batch_size,
                    LastBatch::Uneven | LastBatch::Fill => self.samples,
                };
                let dropped = order.split_off(kept);
                buckets::arrange(&mut order, buckets, head, self.batch_size, &mut random);
                order.extend(dropped);
            }
            ((epoch, head), order)
        });
        order[at]
    }
}
