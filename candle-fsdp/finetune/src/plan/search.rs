//! The fastest settings that fit in a limit, among those that leave the result alone.
//!
//! No machine is known, so speed is an order. From the dearest, the costs are offloading the weights, tiles,
//! sequence parallelism, going without prefetch, offloading activations, recomputation, bytes between hosts, and
//! bytes within one.

use anyhow::Result;
use candle_fsdp::Hardware;
use candle_fsdp::train::Forecast;
use serde::{Deserialize, Serialize};

use super::{Inputs, MAX_TOKENS, MicroBatch, Planner};
use crate::task::Task;

/// The choices of recomputation, from the fastest to the leanest.
const RECOMPUTATION: [&str; 4] = [
    "",
    "--activation-checkpointing-every 4",
    "--activation-checkpointing-every 2",
    "--activation-checkpointing",
];
const ALL_BLOCKS: usize = RECOMPUTATION.len() - 1;
const STRATEGIES: [&str; 3] = ["", "--sharding-strategy grad-op", "--sharding-strategy none"];
const ACCUMULATIONS: [&str; 3] = ["", "--defer-all-reduce", "--no-sync"];
/// Smaller tiles would leave a GPU idle.
const TILE: usize = 4096;

/// The best settings that fit or, if none does, the leanest.
pub struct Advice {
    pub limit: usize,
    pub forecast: Forecast,
    /// Whether the command has these settings already.
    pub is_given: bool,
    /// If nothing fits: the flag for the longest sample that would.
    pub longest: Option<String>,
    pub(super) settings: Settings,
    /// Whether the command has a `--sequence-parallel`, which would stay in force unless another were named.
    overrides_sequence: bool,
    /// Whether the command has `--micro-batch-tokens`, which stays.
    packs: bool,
}

/// The numbers without a unit are indices into the lists above.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Settings {
    offloads_weights: bool,
    tiles: bool,
    sequence: usize,
    no_prefetch: bool,
    offloads_activations: bool,
    recomputation: usize,
    keeps_attention: bool,
    strategy: usize,
    accumulation: usize,
    pub shard_size: Option<usize>,
    pub micro_batch_size: usize,
}

impl Settings {
    pub fn sharding_flags(&self) -> Vec<String> {
        let flag = |is_on: bool, flag: &str| if is_on { flag.to_owned() } else { String::new() };
        let flags = [
            flag(self.sequence > 1, &format!("--sequence-parallel {}", self.sequence)),
            flag(self.offloads_weights, "--cpu-offload"),
            RECOMPUTATION[self.recomputation].into(),
            flag(self.keeps_attention, "--keep-attention"),
            flag(self.offloads_activations, "--offload-activations"),
            flag(self.tiles, &format!("--token-tiles {TILE}")),
            flag(self.no_prefetch, "--no-prefetch"),
            STRATEGIES[self.strategy].into(),
            ACCUMULATIONS[self.accumulation].into(),
        ];
        flags.join(" ").split_whitespace().map(String::from).collect()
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

    pub fn offloads_weights(&self) -> bool {
        self.settings.offloads_weights
    }

    pub fn flags(&self) -> Vec<String> {
        let Settings { shard_size, micro_batch_size, sequence, .. } = self.settings;
        let mut flags = match self.packs {
            true => Vec::new(),
            false => vec!["--micro-batch-size".into(), micro_batch_size.to_string()],
        };
        flags.extend(shard_size.iter().flat_map(|size| ["--shard-size".into(), size.to_string()]));
        if self.overrides_sequence && sequence == 1 {
            flags.extend(["--sequence-parallel".into(), "1".into()]);
        }
        [flags, self.settings.sharding_flags()].concat()
    }

    pub fn listed_flags(&self) -> String {
        Some(self.flags().join(" ")).filter(|all| !all.is_empty()).unwrap_or("the defaults".into())
    }

    fn bytes_sent(&self) -> [u64; 2] {
        [self.forecast.traffic_between_hosts, self.forecast.traffic].map(|sent| sent.total().bytes)
    }
}

impl<T: Task> Planner<'_, T> {
    pub(super) fn search(&self, limit: usize) -> Result<Advice> {
        let mut advice = self.least_slowed(limit)?;
        match advice.fits() {
            true => self.save_traffic(&mut advice)?,
            false => advice.longest = self.longest(advice.settings, limit),
        }
        // Unless the advice names another, the command's own --shard-size would stay in force.
        if self.args.ranks.shard_size.is_some() {
            advice.settings.shard_size.get_or_insert(self.ranks);
        }
        Ok(advice)
    }

    /// The fully sharded settings that fit at the least cost. From the leanest, it gives up one saving after
    /// another, the dearest first, wherever the rest still fit.
    fn least_slowed(&self, limit: usize) -> Result<Advice> {
        let degrees = self.degrees();
        let micro_batch_size =
            if self.task.depends_on_split() { self.args.data.micro_batch_size.get() } else { 1 };
        let plain = Settings { micro_batch_size, sequence: degrees[0], ..Settings::default() };
        let fastest = match self.try_out(plain, limit) {
            // A user's model may not split its tokens. Any other error comes again.
            Err(_) if plain.sequence > 1 => {
                self.try_out(Settings { sequence: 1, ..plain }, limit)?
            }
            fastest => fastest?,
        };
        if fastest.fits() {
            return Ok(fastest);
        }
        let mut best = self.leanest(fastest, degrees[degrees.len() - 1]);
        if !best.fits() {
            return Ok(best);
        }
        self.relax(&mut best, |now| Settings { offloads_weights: false, ..now })?;
        self.relax(&mut best, |now| Settings { tiles: false, ..now })?;
        let highest = best.settings.sequence;
        for &sequence in degrees.iter().rev().filter(|degree| **degree < highest) {
            if !self.relax(&mut best, |now| Settings { sequence, ..now })? {
                break;
            }
        }
        self.relax(&mut best, |now| Settings { no_prefetch: false, ..now })?;
        self.relax(&mut best, |now| Settings { offloads_activations: false, ..now })?;
        for recomputation in (0..best.settings.recomputation).rev() {
            let offloads = |now: Settings| now.offloads_activations && recomputation > 0;
            let less = |now| Settings { recomputation, offloads_activations: offloads(now), ..now };
            if !self.relax(&mut best, less)? {
                break;
            }
        }
        self.relax(&mut best, |now| Settings { keeps_attention: now.recomputation > 0, ..now })?;
        Ok(best)
    }

    /// The sequence-parallel sizes worth trying, in ascending order. The first leaves as few ranks as it can
    /// without a sample, and none crosses from one host to another.
    fn degrees(&self) -> Vec<usize> {
        let Self { args, task, ranks, .. } = *self;
        if task.depends_on_split() {
            return vec![args.sharding.sequence_parallel.get()];
        }
        // Under another launcher, nothing says how many ranks a host has.
        let host = if args.ranks.nproc == 1 && args.planning.plan.is_none() {
            ranks
        } else {
            args.ranks.nproc
        };
        let all = Vec::from_iter((1..=host).filter(|degree| host.is_multiple_of(*degree)));
        let is_free = |degree: &usize| ranks / degree >= args.data.batch_size as usize;
        all[all.iter().rposition(is_free).unwrap_or(0)..].into()
    }

    /// Adds every saving that the model allows.
    fn leanest(&self, plain: Advice, sequence: usize) -> Advice {
        let has_gpu = self.args.ranks.hardware() != Hardware::Cpu;
        let tokens = self.split(1, sequence).packed.or(self.inputs.tokens);
        let tiles = tokens.is_none_or(|tokens| tokens > TILE);
        let savings: [&dyn Fn(Settings) -> Settings; 4] = [
            &|now| Settings { offloads_weights: has_gpu, no_prefetch: true, ..now },
            &|now| Settings { recomputation: ALL_BLOCKS, offloads_activations: has_gpu, ..now },
            &|now| Settings { tiles, ..now },
            &|now| Settings { sequence, ..now },
        ];
        let (limit, all) = (plain.limit, savings.iter().fold(plain.settings, |now, add| add(now)));
        // A user's model may have no block to recompute, no tiles or no split.
        self.try_out(all, limit).unwrap_or_else(|_| {
            savings
                .iter()
                .fold(plain, |best, add| self.try_out(add(best.settings), limit).unwrap_or(best))
        })
    }

    /// Spends what memory is left on sending less.
    fn save_traffic(&self, best: &mut Advice) -> Result<()> {
        let (host, may_resplit) = (self.args.ranks.nproc, !self.task.depends_on_split());
        let sequence = best.settings.sequence;
        if host < self.ranks && self.args.experts.can_shard_over(host) {
            self.improve(best, |now| Settings { shard_size: Some(host), ..now })?;
        }
        while let split = self.split(best.settings.micro_batch_size, sequence)
            && may_resplit
            && split.packed.is_none()
            && split.micro_batches > 1
        {
            let micro_batch_size = self.split(2 * split.samples, sequence).samples;
            if micro_batch_size * self.inputs.tokens.unwrap_or(0) > MAX_TOKENS
                || !self.improve(best, |now| Settings { micro_batch_size, ..now })?
            {
                break;
            }
        }
        if self.split(best.settings.micro_batch_size, sequence).micro_batches > 1 {
            let has_replicas = best.settings.shard_size.is_some();
            for accumulation in 1 + usize::from(!has_replicas)..ACCUMULATIONS.len() {
                self.improve(best, |now| Settings { accumulation, ..now })?;
            }
        }
        // One rank sends nothing anyway.
        for strategy in (1..STRATEGIES.len()).filter(|_| self.ranks > 1) {
            self.improve(best, |now| Settings { strategy, ..now })?;
        }
        Ok(())
    }

    /// The flag for the longest of the shorter samples that fits under `settings`.
    fn longest(&self, settings: Settings, limit: usize) -> Option<String> {
        let shorter = &self.inputs.shorter;
        let fit = |(_, inputs): &(_, _)| {
            self.try_on(inputs, settings, limit).is_ok_and(|tried| tried.fits())
        };
        Some(shorter[..shorter.partition_point(fit)].last()?.0.clone())
    }

    /// Keeps a change if it fits, and says whether it did.
    fn relax(&self, best: &mut Advice, change: impl Fn(Settings) -> Settings) -> Result<bool> {
        self.keep_if(best, change(best.settings), |_, _| true)
    }

    /// Keeps a change if it fits and sends less, and says whether it did.
    fn improve(&self, best: &mut Advice, change: impl Fn(Settings) -> Settings) -> Result<bool> {
        self.keep_if(best, change(best.settings), |new, old| new.bytes_sent() < old.bytes_sent())
    }

    fn keep_if(
        &self,
        best: &mut Advice,
        settings: Settings,
        is_better: fn(&Advice, &Advice) -> bool,
    ) -> Result<bool> {
        if settings == best.settings {
            return Ok(false);
        }
        let changed = self.try_out(settings, best.limit)?;
        let is_kept = changed.fits() && is_better(&changed, best);
        if is_kept {
            *best = changed;
        }
        Ok(is_kept)
    }

    fn try_out(&self, settings: Settings, limit: usize) -> Result<Advice> {
        self.try_on(&self.inputs, settings, limit)
    }

    fn try_on(
        &self,
        inputs: &Inputs<MicroBatch<T>>,
        settings: Settings,
        limit: usize,
    ) -> Result<Advice> {
        let (args, sharding) =
            (self.args, self.args.sharding.with_flags(&settings.sharding_flags())?);
        let split = |micro_batch_size| self.split_of(inputs, micro_batch_size, settings.sequence);
        let is_given = sharding == args.sharding
            && split(settings.micro_batch_size).samples
                == split(args.data.micro_batch_size.get()).samples
            && settings.shard_size.unwrap_or(self.ranks)
                == args.ranks.shard_size.unwrap_or(self.ranks);
        Ok(Advice {
            is_given,
            limit,
            forecast: self.rehearse(
                inputs,
                &sharding,
                settings.shard_size,
                split(settings.micro_batch_size),
            )?,
            longest: None,
            settings,
            overrides_sequence: args.sharding.sequence_parallel.get() > 1,
            packs: args.data.micro_batch_tokens.is_some(),
        })
    }
}
