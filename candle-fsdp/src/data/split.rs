//! From the batch of the whole job to one rank's micro-batches.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Dataset, Draw};

/// Deals the samples of a batch out to the ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    pub rank: usize,
    pub ranks: usize,
    pub limit: Limit,
}

/// The most that a micro-batch may have.
#[derive(Clone, Copy, Debug)]
pub(super) enum Limit {
    Samples(usize),
    Tokens(usize),
}

impl Split {
    /// This rank's micro-batches of `batch`. Empty ones are added so that all ranks have equally many.
    pub fn micro_batches(self, batch: &[Draw], data: &impl Dataset) -> Vec<Vec<Draw>> {
        match self.limit {
            Limit::Samples(limit) => self.in_turn(batch, data, limit),
            Limit::Tokens(limit) => self.by_tokens(batch, data, limit),
        }
    }

    /// Makes about as few micro-batches as will do, and fills them evenly, since ranks wait for each other in each.
    fn by_tokens(self, batch: &[Draw], data: &impl Dataset, limit: usize) -> Vec<Vec<Draw>> {
        let sized = |draw: &Draw| (data.tokens(draw.sample).clamp(1, limit), *draw);
        let mut batch = Vec::from_iter(batch.iter().map(sized));
        batch.sort_by_key(|(tokens, _)| Reverse(*tokens));
        let tokens: usize = batch.iter().map(|(tokens, _)| tokens).sum();
        let mut rounds = tokens.div_ceil(limit).div_ceil(self.ranks);
        let all = loop {
            match fill_evenly(&batch, rounds * self.ranks, limit) {
                Some(all) => break all,
                // Growing by a share keeps the tries few when a batch is a whole validation set.
                None => rounds += 1 + rounds / 16,
            }
        };
        let own = |round: &[Vec<Draw>]| round.get(self.rank).cloned().unwrap_or_default();
        all.chunks(self.ranks).map(own).collect()
    }

    fn in_turn(self, batch: &[Draw], data: &impl Dataset, limit: usize) -> Vec<Vec<Draw>> {
        // Ranks meet in every micro-batch, so their n-th micro-batches should take equally long.
        let most_work_first = |draw: &Draw| Reverse(data.bucket(draw.sample));
        let mut batch = batch.to_vec();
        batch.sort_by_key(most_work_first);
        let most = (0..self.ranks).map(|rank| self.of_rank(rank, &batch, data, limit).len()).max();
        let mut own = self.of_rank(self.rank, &batch, data, limit);
        own.sort_by_key(|draws| most_work_first(&draws[0]));
        own.resize(most.unwrap_or(0), Vec::new());
        own
    }

    fn of_rank(
        self,
        rank: usize,
        batch: &[Draw],
        data: &impl Dataset,
        limit: usize,
    ) -> Vec<Vec<Draw>> {
        let (mut full, mut open) = (Vec::new(), Vec::<Vec<Draw>>::new());
        for draw in batch.iter().skip(rank).step_by(self.ranks) {
            let fitting =
                open.iter().position(|draws| data.fit_together(draws[0].sample, draw.sample));
            let at = fitting.unwrap_or_else(|| {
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
    }
}

/// Adds each draw, given with its tokens and longest first, to the emptiest of `count` micro-batches. Returns those
/// that are not empty, fullest first, or `None` if one would have more than `limit` tokens.
fn fill_evenly(batch: &[(usize, Draw)], count: usize, limit: usize) -> Option<Vec<Vec<Draw>>> {
    let mut all = vec![Vec::new(); count];
    let mut loads = BinaryHeap::from_iter((0..count).map(|at| Reverse((0, at))));
    for (tokens, draw) in batch {
        let Reverse((load, at)) =
            loads.pop().filter(|Reverse((load, _))| load + tokens <= limit)?;
        all[at].push(*draw);
        loads.push(Reverse((load + tokens, at)));
    }
    let mut loads = Vec::from_iter(loads.into_iter().map(|Reverse(load)| load));
    loads.retain(|(load, _)| *load > 0);
    loads.sort_by_key(|(load, at)| (Reverse(*load), *at));
    Some(loads.into_iter().map(|(_, at)| std::mem::take(&mut all[at])).collect())
}
