//! Which samples each step takes, and which rank takes them when.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use crate::args::DataArgs;

/// One use of a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    pub sample: usize,
    /// How many draws the run made before it. Random choices depend on this, not on the rank.
    pub position: u64,
}

/// Goes through the data again and again. Every rank has one, and all give the same batches.
pub struct Sampler {
    order: Vec<usize>,
    shuffler: Option<ChaCha8Rng>,
    batch_size: usize,
    position: u64,
}

impl Sampler {
    pub fn new(samples: usize, args: &DataArgs) -> Self {
        let shuffler = (!args.no_shuffle).then(|| ChaCha8Rng::seed_from_u64(args.seed));
        Self {
            order: (0..samples).collect(),
            shuffler,
            batch_size: args.batch_size as usize,
            position: 0,
        }
    }

    pub fn steps_in_a_pass(&self) -> usize {
        self.order.len().div_ceil(self.batch_size)
    }

    pub fn next_batch(&mut self) -> Vec<Draw> {
        let next = |_| {
            let at = (self.position % self.order.len() as u64) as usize;
            if let Some(shuffler) = self.shuffler.as_mut().filter(|_| at == 0) {
                self.order.shuffle(shuffler);
            }
            self.position += 1;
            Draw { sample: self.order[at], position: self.position - 1 }
        };
        (0..self.batch_size).map(next).collect()
    }
}

/// The micro-batches of one rank: each of at most `limit` samples of one size. Empty ones are added so
/// that all ranks have equally many.
pub fn micro_batches<S: PartialEq>(
    batch: &[Draw],
    rank: usize,
    ranks: usize,
    limit: usize,
    size_of: impl Fn(usize) -> S,
) -> Vec<Vec<Draw>> {
    let of_rank = |rank: usize| {
        let (mut full, mut open) = (Vec::new(), Vec::<Vec<Draw>>::new());
        for draw in batch.iter().skip(rank).step_by(ranks) {
            let at = open
                .iter()
                .position(|draws| size_of(draws[0].sample) == size_of(draw.sample))
                .unwrap_or_else(|| {
                    open.push(Vec::new());
                    open.len() - 1
                });
            open[at].push(*draw);
            if open[at].len() == limit {
                full.push(open.remove(at));
            }
        }
        full.extend(open);
        full
    };
    let mut own = of_rank(rank);
    own.resize((0..ranks).map(|rank| of_rank(rank).len()).max().unwrap_or(0), Vec::new());
    own
}
