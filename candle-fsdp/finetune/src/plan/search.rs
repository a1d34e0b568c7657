//! The fastest settings that fit in a limit, among those that leave the result alone.
//!
//! No machine is known, so speed is an order: offload costs more than recomputation, that costs more
//! than bytes between hosts, and those cost more than bytes within one.

use anyhow::Result;
use candle_fsdp::Hardware;
use candle_fsdp::train::Forecast;

use super::{MAX_TOKENS, Planner};
use crate::task::Task;

/// The choices of recomputation, from the fastest to the leanest.
const RECOMPUTATION: [&[&str]; 5] = [
    &[],
    &["--activation-checkpointing-every", "4"],
    &["--activation-checkpointing-every", "2"],
    &["--activation-checkpointing"],
    &["--activation-checkpointing", "--no-prefetch"],
];
const STRATEGIES: [&[&str]; 2] =
    [&["--sharding-strategy", "grad-op"], &["--sharding-strategy", "none"]];
const ACCUMULATIONS: [&[&str]; 2] = [&["--defer-all-reduce"], &["--no-sync"]];

/// The best settings that fit or, if none does, the leanest.
pub struct Advice {
    pub limit: usize,
    pub forecast: Forecast,
    /// Whether the command has these settings already.
    pub is_given: bool,
    settings: Settings,
}

#[derive(Clone, Copy, Default)]
struct Settings {
    offload: &'static [&'static str],
    recomputation: &'static [&'static str],
    attention: &'static [&'static str],
    strategy: &'static [&'static str],
    accumulation: &'static [&'static str],
    shard_size: Option<usize>,
    micro_batch_size: usize,
}

impl Settings {
    fn sharding_flags(&self) -> Vec<&'static str> {
        [self.offload, self.recomputation, self.attention, self.strategy, self.accumulation]
            .concat()
    }
}

/// Whether the peak fits in `limit`, with a tenth left for what a plan does not count.
pub fn fits(forecast: &Forecast, limit: usize) -> bool {
    forecast.peak.total() <= limit - limit / 10
}

impl Advice {
    pub fn fits(&self) -> bool {
        fits(&self.forecast, self.limit)
    }

    pub fn flags(&self) -> Vec<String> {
        let Settings { shard_size, micro_batch_size, .. } = self.settings;
        let mut flags = vec!["--micro-batch-size".into(), micro_batch_size.to_string()];
        flags.extend(shard_size.iter().flat_map(|size| ["--shard-size".into(), size.to_string()]));
        flags.extend(self.settings.sharding_flags().into_iter().map(String::from));
        flags
    }

    fn bytes_sent(&self) -> [u64; 2] {
        [self.forecast.traffic_between_hosts, self.forecast.traffic].map(|sent| sent.total().bytes)
    }
}

impl<T: Task> Planner<'_, T> {
    pub(super) fn search(&self, limit: usize) -> Result<Advice> {
        let mut advice = self.fastest(limit)?;
        // Unless the advice names another, the command's own --shard-size would stay in force.
        if self.args.ranks.shard_size.is_some() {
            advice.settings.shard_size.get_or_insert(self.ranks);
        }
        Ok(advice)
    }

    fn fastest(&self, limit: usize) -> Result<Advice> {
        let mut best = self.least_slowed(limit)?;
        if !best.fits() {
            return Ok(best);
        }
        // What memory is left goes to saving traffic.
        let (host, may_resplit) = (self.args.ranks.nproc, !self.task.depends_on_split());
        if host < self.ranks && self.args.experts.can_shard_over(host) {
            self.improve(&mut best, |now| Settings { shard_size: Some(host), ..now })?;
        }
        while let split = self.split(best.settings.micro_batch_size)
            && may_resplit
            && split.micro_batches > 1
        {
            let micro_batch_size = self.split(2 * split.samples).samples;
            if micro_batch_size * self.inputs.tokens.unwrap_or(0) > MAX_TOKENS
                || !self.improve(&mut best, |now| Settings { micro_batch_size, ..now })?
            {
                break;
            }
        }
        if self.split(best.settings.micro_batch_size).micro_batches > 1 {
            let has_replicas = best.settings.shard_size.is_some();
            for accumulation in ACCUMULATIONS.into_iter().skip(usize::from(!has_replicas)) {
                self.improve(&mut best, |now| Settings { accumulation, ..now })?;
            }
        }
        for strategy in STRATEGIES {
            self.improve(&mut best, |now| Settings { strategy, ..now })?;
        }
        Ok(best)
    }

    /// The fully sharded settings with the least offload and recomputation that fit.
    fn least_slowed(&self, limit: usize) -> Result<Advice> {
        let micro_batch_size =
            if self.task.depends_on_split() { self.args.data.micro_batch_size.get() } else { 1 };
        let mut settings = Settings { micro_batch_size, ..Settings::default() };
        let [ref faster @ .., leanest] = RECOMPUTATION;
        let (faster, leanest, mut best): (&[_], &[_], _) =
            match self.try_out(Settings { recomputation: leanest, ..settings }, limit) {
                Ok(best) => (faster, leanest, best),
                // A user's model may have no block to recompute. Any other error comes again without it.
                Err(_) => (&[], &[], self.try_out(settings, limit)?),
            };
        if !best.fits() && self.args.ranks.hardware() != Hardware::Cpu {
            settings.offload = &["--cpu-offload"];
            best = self.try_out(Settings { recomputation: leanest, ..settings }, limit)?;
        }
        for recomputation in faster.iter().rev() {
            match best.fits().then(|| self.try_out(Settings { recomputation, ..settings }, limit)) {
                Some(Ok(faster)) if faster.fits() => best = faster,
                Some(Err(error)) => return Err(error),
                _ => break,
            }
        }
        if best.fits() && !best.settings.recomputation.is_empty() {
            let keeping = Settings { attention: &["--keep-attention"], ..best.settings };
            best = Some(self.try_out(keeping, limit)?).filter(Advice::fits).unwrap_or(best);
        }
        Ok(best)
    }

    /// Keeps a change if it fits and sends less, and says whether it did.
    fn improve(&self, best: &mut Advice, change: impl Fn(Settings) -> Settings) -> Result<bool> {
        let changed = self.try_out(change(best.settings), best.limit)?;
        let is_better = changed.fits() && changed.bytes_sent() < best.bytes_sent();
        if is_better {
            *best = changed;
        }
        Ok(is_better)
    }

    fn try_out(&self, settings: Settings, limit: usize) -> Result<Advice> {
        let sharding = self.args.sharding.with_flags(&settings.sharding_flags())?;
        let (args, split) = (self.args, self.split(settings.micro_batch_size));
        let is_given = sharding == args.sharding
            && split.samples == self.split(args.data.micro_batch_size.get()).samples
            && settings.shard_size.unwrap_or(self.ranks)
                == args.ranks.shard_size.unwrap_or(self.ranks);
        Ok(Advice {
            is_given,
            limit,
            forecast: self.rehearse(&sharding, settings.shard_size, split)?,
            settings,
        })
    }
}
