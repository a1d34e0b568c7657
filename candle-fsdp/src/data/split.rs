//! From the batch of the whole job to one rank's micro-batches.

use std::cmp::Reverse;

use super::{Dataset, Draw};

/// Deals the samples of a batch out to the ranks in turn.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    pub rank: usize,
    pub ranks: usize,
    /// The most samples in a micro-batch.
    pub limit: usize,
}

impl Split {
    /// This rank's micro-batches of `batch`. Empty ones are added so that all ranks have equally many.
    pub fn micro_batches(self, batch: &[Draw], data: &impl Dataset) -> Vec<Vec<Draw>> {
        // Ranks meet in every micro-batch, so their n-th micro-batches should take equally long.
        let most_work_first = |draw: &Draw| Reverse(data.bucket(draw.sample));
        let mut batch = batch.to_vec();
        batch.sort_by_key(most_work_first);
        let most = (0..self.ranks).map(|rank| self.of_rank(rank, &batch, data).len()).max();
        let mut own = self.of_rank(self.rank, &batch, data);
        own.sort_by_key(|draws| most_work_first(&draws[0]));
        own.resize(most.unwrap_or(0), Vec::new());
        own
    }

    fn of_rank(self, rank: usize, batch: &[Draw], data: &impl Dataset) -> Vec<Vec<Draw>> {
        let (mut full, mut open) = (Vec::new(), Vec::<Vec<Draw>>::new());
        for draw in batch.iter().skip(rank).step_by(self.ranks) {
            let fitting =
                open.iter().position(|draws| data.fit_together(draws[0].sample, draw.sample));
            let at = fitting.unwrap_or_else(|| {
                open.push(Vec::new());
                open.len() - 1
            });
            open[at].push(*draw);
            if open[at].len() == self.limit {
                full.push(open.remove(at));
            }
        }
        full.extend(open);
        full
    }
}
