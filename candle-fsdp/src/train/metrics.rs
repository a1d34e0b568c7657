//! Numbers other than the loss, such as accuracy, as sums and counts that add up over micro-batches and ranks.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Tensor};

use crate::comm::Group;
use crate::error::Result;

/// What a micro-batch gives the trainer: the sum of its loss terms, and any metrics. A plain tensor is a loss
/// with no metrics.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(super) sum: Tensor,
    metrics: Vec<(String, Tensor, usize)>,
}

impl From<Tensor> for Loss {
    fn from(sum: Tensor) -> Self {
        Self { sum, metrics: Vec::new() }
    }
}

impl Loss {
    /// Adds all the elements of `terms`, of any dtype, to the sum of the metric `name`, and `count` to what that
    /// is divided by. [`Trainer::metrics`](super::Trainer::metrics) gives the result.
    pub fn metric(mut self, name: impl Into<String>, terms: &Tensor, count: usize) -> Self {
        self.metrics.push((name.into(), terms.detach(), count));
        self
    }
}

/// This rank's sums and counts. A sum stays on its device until it is asked for, so a step does not wait for it.
#[derive(Default)]
pub(super) struct Metrics(BTreeMap<String, (Tensor, usize)>);

impl Metrics {
    pub fn add(&mut self, loss: &Loss) -> Result<()> {
        for (name, terms, count) in &loss.metrics {
            let sum = terms.to_dtype(DType::F64)?.sum_all()?;
            let total = match self.0.remove(name) {
                Some((before, counted)) => {
                    ((sum.to_device(before.device())? + before)?, counted + count)
                }
                None => (sum, *count),
            };
            self.0.insert(name.clone(), total);
        }
        Ok(())
    }

    /// Each metric's mean. Ranks need not have the same names, since one with no samples has none.
    pub fn over(&self, ranks: &Group) -> Result<BTreeMap<String, f64>> {
        // Sums travel as their bits, since JSON has no NaN.
        let own = |(name, (sum, count)): (&String, &(Tensor, usize))| {
            Result::Ok((
                name.clone(),
                sum.to_device(&Device::Cpu)?.to_scalar::<f64>()?.to_bits(),
                *count,
            ))
        };
        let own = self
            .0
            .iter()
            .map(own)
            .collect::<Result<Vec<_>>>()
            .inspect_err(|error| ranks.abort(error))?;
        let mut totals = BTreeMap::<String, (f64, usize)>::new();
        for (name, sum, count) in
            ranks.all_gather_values("the metrics", &own)?.into_iter().flatten()
        {
            let total = totals.entry(name).or_default();
            *total = (total.0 + f64::from_bits(sum), total.1 + count);
        }
        Ok(totals.into_iter().map(|(name, (sum, count))| (name, sum / count as f64)).collect())
    }
}
