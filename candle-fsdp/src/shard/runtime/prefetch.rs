//! Which units come next, going by the order of the last step.

use std::collections::{HashMap, VecDeque};

use super::call_stack::Pass;

/// `T` is a gather that has been started.
pub(crate) struct Prefetcher<T> {
    /// The units that each pass used, the last time that it ran.
    orders: HashMap<Pass, Vec<usize>>,
    /// What is left of this pass's last order, with the gathers that have been started for each unit.
    pub expected: VecDeque<(usize, Vec<T>)>,
    /// The units that this pass has used so far.
    seen: Vec<usize>,
}

impl<T> Prefetcher<T> {
    pub fn new() -> Self {
        Self { orders: HashMap::new(), expected: VecDeque::new(), seen: Vec::new() }
    }

    pub fn begin(&mut self, pass: Pass) {
        let order = self.orders.remove(&pass).unwrap_or_default();
        self.expected = order.into_iter().map(|unit| (unit, Vec::new())).collect();
    }

    /// No gather that was started outlives its pass.
    pub fn end(&mut self, pass: Pass) {
        self.expected.clear();
        self.orders.insert(pass, std::mem::take(&mut self.seen));
    }

    /// Returns the gathers that have been started for `unit`. Units that were expected before it are given up.
    pub fn arrive_at(&mut self, unit: usize) -> Vec<T> {
        self.seen.push(unit);
        let at = self.expected.iter().position(|(expected, _)| *expected == unit);
        at.and_then(|at| self.expected.drain(..=at).next_back())
            .map_or(Vec::new(), |(_, started)| started)
    }
}
