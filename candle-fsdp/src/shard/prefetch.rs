//! Starting gathers: a unit's own, and those of the units that followed it on the last step.

use std::collections::{HashMap, HashSet, VecDeque};

use candle_core::Result;

use super::engine::Engine;
use super::residency::{Origin, Residency};
use crate::comm::{Gathering, TransferOptions, Weight};

/// By default prefetch goes past units this small, such as a block that has only its norms left...
const SMALL: usize = 4 << 20;
/// ...but never more than this many units ahead.
const MAX_AHEAD: usize = 3;
/// It also goes past this many that need no gather.
const MAX_PASSED: usize = 16;

/// The forward or the backward of an outermost call of a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    Forward { unit: usize, recorded: bool },
    Backward(usize),
}

#[derive(Default)]
pub(super) struct Prefetcher {
    /// The units that each pass used, the last time that it ran.
    orders: HashMap<Pass, Vec<usize>>,
    /// What is left of this pass's last order, with what has been started for each.
    expected: VecDeque<(usize, Vec<Fetch>)>,
    seen: Vec<usize>,
}

/// One all-gather on its way.
struct Fetch {
    params: Vec<usize>,
    from_parts: bool,
    among_ranks: bool,
    gathering: Gathering,
}

impl Prefetcher {
    pub fn begin(&mut self, pass: Pass) {
        let order = self.orders.remove(&pass).unwrap_or_default();
        self.expected = order.into_iter().map(|unit| (unit, Vec::new())).collect();
    }

    /// Nothing that was started outlives its pass.
    pub fn end(&mut self, pass: Pass) {
        self.expected.clear();
        self.orders.insert(pass, std::mem::take(&mut self.seen));
    }

    /// What has been started for `unit`. Units that were expected before it are given up.
    fn arrive_at(&mut self, unit: usize) -> Vec<Fetch> {
        self.seen.push(unit);
        let at = self.expected.iter().position(|(expected, _)| *expected == unit);
        at.and_then(|at| self.expected.drain(..=at).next_back())
            .map_or(Vec::new(), |(_, started)| started)
    }
}

impl Engine {
    /// Gathers what the unit lacks, and queues behind that the gathers of the next `ahead` units.
    pub fn fetch(
        &self,
        residency: &mut Residency,
        unit: usize,
        ahead: Option<usize>,
    ) -> Result<()> {
        let params = &self.units[unit].params;
        if params.is_empty() {
            return Ok(());
        }
        let mut fetches = if residency.pass.is_some() {
            residency.prefetcher.arrive_at(unit)
        } else {
            Vec::new()
        };
        residency.counts.prefetched += fetches.iter().filter(|fetch| fetch.among_ranks).count();
        let coming = fetches.iter().flat_map(|fetch| &fetch.params).copied().collect();
        fetches.extend(self.start_fetches(residency, unit, &coming)?);
        let arriving = self.prefetch(residency, params, ahead)?;
        let _span = (!fetches.is_empty()).then(|| self.span("wait for the weights of", unit));
        for Fetch { params, from_parts, gathering, .. } in fetches {
            for (at, joined) in params.into_iter().zip(gathering.wait()?) {
                let param = &self.params[at];
                residency.receive(
                    at,
                    param,
                    if from_parts { joined } else { param.layout.local().whole_from(joined)? },
                );
            }
        }
        let counts = &mut residency.counts;
        counts.peak_bytes = counts.peak_bytes.max(counts.bytes + arriving);
        Ok(())
    }

    /// Sees to it that the next `ahead` units that need a gather have one started, less the weights
    /// `in_use`. Returns their bytes.
    pub fn prefetch(
        &self,
        residency: &mut Residency,
        in_use: &[usize],
        ahead: Option<usize>,
    ) -> Result<usize> {
        let (limit, enough) = ahead.map_or((MAX_AHEAD, SMALL), |units| (units, usize::MAX));
        let (mut coming, mut started, mut bytes): (HashSet<usize>, _, _) =
            (in_use.iter().copied().collect(), 0, 0);
        for at in 0..residency.prefetcher.expected.len().min(limit.saturating_add(MAX_PASSED)) {
            let (unit, fetches) = &residency.prefetcher.expected[at];
            if fetches.is_empty() && started < limit && bytes < enough {
                residency.prefetcher.expected[at].1 =
                    self.start_fetches(residency, *unit, &coming)?;
            }
            let fetches = &residency.prefetcher.expected[at].1;
            started += usize::from(!fetches.is_empty());
            for &param in fetches.iter().flat_map(|fetch| &fetch.params) {
                coming.insert(param);
                bytes += self.params[param].whole_bytes();
            }
        }
        Ok(bytes)
    }

    /// One gather for each group of ranks that holds some of what the unit lacks and is not `coming`.
    fn start_fetches(
        &self,
        residency: &mut Residency,
        unit: usize,
        coming: &HashSet<usize>,
    ) -> Result<Vec<Fetch>> {
        let lacking =
            self.units[unit].params.iter().filter(|at| !coming.contains(at)).filter_map(|&at| {
                let param = &self.params[at];
                Some(match residency.origin(at, param)? {
                    Origin::Shards => (
                        at,
                        param.layout.local().mesh.shard_group(),
                        false,
                        param.layout.local().piece(
                            param.shard.as_tensor().clone(),
                            param.compute_dtype,
                            param.rules.transfer_options(),
                        ),
                    ),
                    Origin::Parts(part, group) => (
                        at,
                        group,
                        true,
                        Weight {
                            shard: part.clone(),
                            len: param.whole.elem_count(),
                            float: param.compute_dtype,
                            // Parts are on the device, and in fp8 they have been rounded once already.
                            transfer_options: TransferOptions::default(),
                        },
                    ),
                })
            });
        let mut fetches = Vec::new();
        for batch in self.fused(lacking, |(_, group, from_parts, _)| {
            (group.members().ranks.clone(), *from_parts)
        }) {
            let (first, group, from_parts, _) = batch[0];
            let (params, weights) =
                batch.into_iter().map(|(at, _, _, weight)| (at, weight)).unzip();
            let gathering = group.start_gather(self.describe(unit, first), weights)?;
            fetches.push(Fetch { params, from_parts, among_ranks: group.size() > 1, gathering });
        }
        residency.counts.gathers += fetches.iter().filter(|fetch| fetch.among_ranks).count();
        Ok(fetches)
    }
}
