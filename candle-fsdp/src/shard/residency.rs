//! Which weights are gathered now, and which are on their way.
//!
//! Every decision here follows from the order of unit calls alone, which all ranks share, so all
//! start the same gathers.

use std::collections::{HashMap, VecDeque};

use candle_core::Result;

use super::engine::Engine;
use crate::comm::Gathering;

/// Prefetch goes past units this small, such as a block that has only its norms left...
const SMALL: usize = 4 << 20;
/// ...but never more than this many units ahead.
const MAX_AHEAD: usize = 3;

/// The forward or the backward of an outermost call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    Forward(usize),
    Backward(usize),
}

#[derive(Default)]
pub(super) struct Residency {
    /// For each weight, how many running units use it.
    users: Vec<u32>,
    /// The units that each pass gathered, the last time that it ran.
    orders: HashMap<Pass, Vec<usize>>,
    /// What is left of this pass's last order, and the gathers that have been started for its front.
    expected: VecDeque<usize>,
    ahead: VecDeque<Gathering>,
    max_ahead: usize,
    seen: Vec<usize>,
    gathered_bytes: usize,
    pub counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub gathers: usize,
    pub prefetched: usize,
    pub peak_bytes: usize,
}

impl Residency {
    pub fn new(params: usize, prefetch: bool) -> Self {
        Self {
            users: vec![0; params],
            max_ahead: if prefetch { MAX_AHEAD } else { 0 },
            ..Self::default()
        }
    }
}

impl Engine {
    /// Nothing gathered outlives a pass, so a shard that is changed between passes is always seen.
    pub fn in_pass<T>(&self, pass: Option<Pass>, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(pass) = pass else { return work() };
        {
            let residency = &mut *self.residency.lock();
            residency.expected = residency.orders.remove(&pass).unwrap_or_default().into();
        }
        let result = work();
        let residency = &mut *self.residency.lock();
        residency.ahead.clear();
        residency.orders.insert(pass, std::mem::take(&mut residency.seen));
        result
    }

    /// Gives the unit's weights their data, until a matching [`Self::reshard`].
    pub fn unshard(&self, unit: usize) -> Result<()> {
        let (residency, params) = (&mut *self.residency.lock(), &self.units[unit].params);
        if params.iter().any(|param| residency.users[*param] == 0) {
            let wholes = self.next_gather(residency, unit)?.wait()?;
            for (&param, whole) in
                params.iter().zip(wholes).filter(|(param, _)| residency.users[**param] == 0)
            {
                self.params[param].set_whole(Some(whole))?;
                residency.gathered_bytes += self.params[param].whole_bytes();
            }
            let arriving: usize = residency
                .expected
                .iter()
                .take(residency.ahead.len())
                .map(|unit| self.bytes_of(*unit))
                .sum();
            residency.counts.peak_bytes =
                residency.counts.peak_bytes.max(residency.gathered_bytes + arriving);
        }
        params.iter().for_each(|param| residency.users[*param] += 1);
        Ok(())
    }

    pub fn reshard(&self, unit: usize) -> Result<()> {
        let residency = &mut *self.residency.lock();
        for &param in &self.units[unit].params {
            residency.users[param] -= 1;
            if residency.users[param] == 0 {
                self.params[param].set_whole(None)?;
                residency.gathered_bytes -= self.params[param].whole_bytes();
            }
        }
        Ok(())
    }

    /// The gather of `unit`, behind which those of the units expected next are queued.
    fn next_gather(&self, residency: &mut Residency, unit: usize) -> Result<Gathering> {
        residency.seen.push(unit);
        let mut prefetched = None;
        if let Some(at) = residency.expected.iter().position(|expected| *expected == unit) {
            residency.expected.drain(..=at);
            prefetched = residency.ahead.drain(..residency.ahead.len().min(at + 1)).nth(at);
        }
        residency.counts.prefetched += usize::from(prefetched.is_some());
        let gather =
            prefetched.map_or_else(|| self.start_gather(&mut residency.counts, unit), Ok)?;
        let mut bytes = 0;
        for (at, &next) in residency.expected.iter().enumerate().take(residency.max_ahead) {
            if at == residency.ahead.len() {
                residency.ahead.push_back(self.start_gather(&mut residency.counts, next)?);
            }
            bytes += self.bytes_of(next);
            if bytes >= SMALL {
                break;
            }
        }
        Ok(gather)
    }

    fn start_gather(&self, counts: &mut Counts, unit: usize) -> Result<Gathering> {
        counts.gathers += 1;
        let weights = self.units[unit].params.iter().map(|&at| {
            let param = &self.params[at];
            param.layout.piece(param.shard.as_tensor().clone(), param.float)
        });
        self.mesh.start_gather(&format!("unit `{}`", self.units[unit].name), weights.collect())
    }

    fn bytes_of(&self, unit: usize) -> usize {
        self.units[unit].params.iter().map(|param| self.params[*param].whole_bytes()).sum()
    }
}
