//! A plan for people.

use std::fmt::{Display, Formatter, Result};

use candle_fsdp::train::{Footprint, Forecast};
use candle_fsdp::{Collective, Hardware, UnitRecord};
use indicatif::{HumanBytes, HumanCount};

use super::Plan;
use super::search::{Advice, fits};
use crate::memory::list_savings;

pub const COLLECTIVES: [(&str, Collective); 5] = [
    ("all-gather", Collective::AllGather),
    ("reduce-scatter", Collective::ReduceScatter),
    ("all-reduce", Collective::AllReduce),
    ("all-to-all", Collective::AllToAll),
    ("control", Collective::Control),
];

pub fn parts_of(footprint: &Footprint) -> [(&'static str, usize); 6] {
    [
        ("weights", footprint.weights),
        ("gradients", footprint.gradients),
        ("optimizer", footprint.optimizer),
        ("gathered", footprint.gathered),
        ("activations", footprint.activations),
        ("fragmentation", footprint.fragmentation),
    ]
}

fn size(bytes: usize) -> String {
    HumanBytes(bytes as u64).to_string()
}

fn count(number: usize) -> String {
    HumanCount(number as u64).to_string()
}

fn row(f: &mut Formatter, name: &str, cells: &[impl Display]) -> Result {
    write!(f, "{name:34}")?;
    cells.iter().try_for_each(|cell| write!(f, "{:>15}", cell.to_string()))?;
    writeln!(f)
}

fn heading(f: &mut Formatter, name: &str, columns: &[&str]) -> Result {
    writeln!(f)?;
    row(f, name, columns)
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter) -> Result {
        self.summary(f)?;
        units(f, &self.forecast.units)?;
        memory(f, &self.forecast)?;
        traffic(f, &self.forecast)?;
        self.advice.iter().try_for_each(|advice| advise(f, self, advice))
    }
}

impl Plan {
    fn summary(&self, f: &mut Formatter) -> Result {
        let Forecast { parameters, trained_parameters, .. } = self.forecast;
        let kind = if self.hardware == Hardware::Cpu { "CPU" } else { "GPU" };
        let compute = self.compute.as_str();
        writeln!(
            f,
            "{} parameters on {} {kind} rank(s), computed in {compute}",
            count(parameters),
            self.ranks
        )?;
        if trained_parameters < parameters {
            let (trained, stored) = (count(trained_parameters), self.stored.as_str());
            writeln!(
                f,
                "{trained} train; the rest are frozen, and stored in {stored} (--stored-dtype)"
            )?;
        }
        let (micro_batches, samples) = (self.split.micro_batches, self.split.samples);
        let unit =
            self.tokens.map_or("sample(s)".into(), |tokens| format!("× {} tokens", count(tokens)));
        match self.split.packed.map(count) {
            Some(tokens) => writeln!(
                f,
                "A rank's step is up to {micro_batches} micro-batch(es) of up to {tokens} packed tokens"
            )?,
            None => {
                writeln!(f, "A rank's step is {micro_batches} micro-batch(es) of {samples} {unit}")?
            }
        }
        if self.idle_ranks > 0 {
            writeln!(
                f,
                "{} rank(s) have no sample: raise --batch-size or --sequence-parallel",
                self.idle_ranks
            )?;
        }
        Ok(())
    }
}

/// Units of one size whose names differ only in their numbers share a line.
fn units(f: &mut Formatter, units: &[UnitRecord]) -> Result {
    let mut kinds: Vec<(String, Vec<&UnitRecord>)> = Vec::new();
    for unit in units {
        let parts = unit.name.split('.');
        let name =
            Vec::from_iter(parts.map(|part| part.parse::<usize>().map_or(part, |_| "*"))).join(".");
        let is_alike = |(other, like): &&mut (String, Vec<&UnitRecord>)| {
            *other == name && like[0].gathered_bytes == unit.gathered_bytes
        };
        match kinds.iter_mut().find(is_alike) {
            Some((_, like)) => like.push(unit),
            None => kinds.push((name, vec![unit])),
        }
    }
    heading(f, "Units", &["count", "checkpointed", "parameters", "gathered"])?;
    kinds.iter().try_for_each(|(name, like)| {
        let checkpointed = like.iter().filter(|unit| unit.checkpointed).count();
        let UnitRecord { parameters, gathered_bytes, .. } = *like[0];
        let cells =
            [count(like.len()), count(checkpointed), count(parameters), size(gathered_bytes)];
        row(f, &format!("  {name}"), &cells)
    })
}

fn memory(f: &mut Formatter, Forecast { peak, highest, host, .. }: &Forecast) -> Result {
    let columns: Vec<&Footprint> = [peak, highest].into_iter().chain(host).collect();
    heading(f, "Memory of a rank", &["at the peak", "highest", "on its host"][..columns.len()])?;
    for (at, (name, _)) in parts_of(peak).into_iter().enumerate() {
        // The fragmentation of a GPU's pool is not known.
        if name != "fragmentation" || host.is_none() {
            let cells = columns.iter().map(|column| size(parts_of(column)[at].1));
            row(f, &format!("  {name}"), &Vec::from_iter(cells))?;
        }
    }
    let mut totals = vec![size(peak.total())];
    totals.extend(host.iter().flat_map(|host| [String::new(), size(host.total())]));
    row(f, "  total", &totals)
}

fn traffic(f: &mut Formatter, forecast: &Forecast) -> Result {
    let (all, far) = (&forecast.traffic, &forecast.traffic_between_hosts);
    heading(f, "Sent by a rank in a step", &["collectives", "bytes", "across hosts"])?;
    let kinds = COLLECTIVES.map(|(name, kind)| (name, all.of(kind), far.of(kind)));
    let used = kinds.into_iter().filter(|(_, sent, _)| sent.calls > 0);
    used.chain([("total", all.total(), far.total())]).try_for_each(|(name, sent, far)| {
        let cells =
            [count(sent.calls as usize), size(sent.bytes as usize), size(far.bytes as usize)];
        row(f, &format!("  {name}"), &cells)
    })
}

fn advise(f: &mut Formatter, plan: &Plan, advice: &Advice) -> Result {
    let verdict = if fits(&plan.forecast, advice.limit) { "fit" } else { "do not fit" };
    writeln!(f, "\nThese settings {verdict} in {} with a tenth to spare.", size(advice.limit))?;
    if advice.is_given {
        writeln!(
            f,
            "They are the {} already.",
            if advice.fits() { "fastest that fit" } else { "leanest" }
        )?;
    } else {
        let lead = if advice.fits() { "The fastest that fit" } else { "None do. The leanest" };
        writeln!(f, "{lead}, in place of your own flags for memory and traffic:")?;
        writeln!(f, "\n  {}\n", advice.listed_flags())?;
        let Forecast { peak, host, traffic, .. } = &advice.forecast;
        write!(f, "A rank then holds {}", size(peak.total()))?;
        host.iter().try_for_each(|host| write!(f, ", and {} on its host,", size(host.total())))?;
        writeln!(f, " and sends {} a step.", size(traffic.total().bytes as usize))?;
    }
    if let Some(flag) = &advice.longest {
        writeln!(f, "The longest sample that fits with those is {flag}.")?;
    }
    let ways = &plan.lossy_savings;
    if !advice.fits() {
        writeln!(f, "Try {}.", list_savings(ways))?;
    } else if advice.offloads_weights() && !ways.is_empty() {
        writeln!(
            f,
            "These change the result, but may let the weights stay on the GPU: {}.",
            ways.join(", ")
        )?;
    }
    Ok(())
}
