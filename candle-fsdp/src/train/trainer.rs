//! One step of training.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use candle_nn::Optimizer;
use serde::{Deserialize, Serialize};

use super::booster::Rules;
use crate::autograd::no_grad;
use crate::comm::Group;
use crate::data::{DataLoader, Dataset};
use crate::error::{Error, Result};
use crate::optim::{AdamW, Ema, LossScaler, Schedule, grad_norm};
use crate::random::RandomState;
use crate::shard::Sharded;

type LossSum<M, B> = dyn Fn(&Sharded<M>, B) -> candle_core::Result<Tensor>;

/// A model with all that trains it, from [`super::Booster::boost`]. Every rank must make the same calls.
pub struct Trainer<M, D: Dataset> {
    pub(super) model: Sharded<M>,
    pub(super) loader: DataLoader<D>,
    pub(super) loss_sum: Box<LossSum<M, D::MicroBatch>>,
    pub(super) optimizer: AdamW,
    pub(super) schedule: Schedule,
    pub(super) scaler: Option<LossScaler>,
    pub(super) ema: Option<Ema>,
    pub(super) rules: Rules,
    pub(super) progress: Progress,
    /// Where the trainer and its data stood before the last step, if that failed.
    pub(super) before_failure: Option<(Progress, u64)>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub steps: u64,
    /// Steps since the last one that was applied whose loss or gradient was not finite.
    pub skipped: u64,
}

/// What a step did. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// From 1. Skipped steps count.
    pub number: u64,
    /// The mean over the batch of all ranks.
    pub loss: f64,
    /// Before clipping, and without the loss scale.
    pub grad_norm: f64,
    /// The scheduled rate of the weights whose group sets none.
    pub lr: f64,
    /// What the loss was multiplied by, if it is scaled.
    pub loss_scale: Option<f64>,
    /// How many samples all ranks took.
    pub samples: usize,
    /// Whether the weights changed.
    pub outcome: Outcome,
}

/// Whether a step changed the weights, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It did.
    Applied,
    /// The scaled gradients overflowed, and the next step has a smaller loss scale.
    Overflow,
    /// The loss or the gradient was not finite, which [`super::Booster::skip_non_finite`] allowed.
    NotFinite,
}

impl<M, D: Dataset> Trainer<M, D> {
    /// Trains on the next batch. A loss or gradient that is not finite never reaches the weights or the
    /// optimizer: every rank skips the step, or every rank gets an error. So does every rank if one cannot
    /// read its samples. The job outlives those two errors, and any other ends it.
    pub fn step(&mut self) -> Result<Step> {
        let _span = self.model.mesh().all().span(|| format!("step {}", self.progress.steps + 1));
        self.before_failure = Some((self.progress, self.loader.sampler().position()));
        RandomState::new(self.rules.seed).at_step(self.progress.steps).install();
        let loss_scale = self.scaler.as_ref().map(LossScaler::factor);
        let (mut mean, samples) = self
            .accumulate(loss_scale.unwrap_or(1.))
            .inspect_err(|error| self.model.mesh().all().abort(error))?;
        let loss = mean.over(self.model.mesh().all());
        let (gradients, factor) = (self.model.take_gradients()?, self.schedule.factor());
        // Only now, so that no gradient of a failed step is left in the model.
        let loss = loss?;
        self.optimizer.set_rate_factor(factor);
        let (grad_norm, outcome) = match loss.is_finite() {
            true => self.apply(&gradients)?,
            false => (f64::NAN, Outcome::NotFinite),
        };

        self.progress.steps += 1;
        let number = self.progress.steps;
        match outcome {
            Outcome::Applied => {
                self.schedule.advance();
                self.ema.iter_mut().try_for_each(Ema::update)?;
                self.progress.skipped = 0;
            }
            Outcome::Overflow => {}
            Outcome::NotFinite => self.progress.skipped += 1,
        }
        let lr = self.optimizer.learning_rate() * factor;
        let step = Step { number, loss, grad_norm, lr, loss_scale, samples, outcome };
        if self.progress.skipped > self.rules.most_skipped {
            return Err(self.not_finite(&step));
        }
        self.before_failure = None;
        Ok(step)
    }

    /// After a [`step`](Self::step) that failed, takes back its count and its batch. A checkpoint is then
    /// that of the last good step, and a resume tries the failed one again.
    pub fn rewind(&mut self) {
        if let Some((progress, position)) = self.before_failure.take() {
            self.progress = progress;
            self.loader.sampler_mut().seek(position);
        }
    }

    /// The mean loss over an epoch of `loader`, without gradients. Each sample counts once unless its
    /// sampler drops or fills the last batch.
    pub fn evaluate(
        &self,
        loader: &mut DataLoader<impl Dataset<MicroBatch = D::MicroBatch>>,
    ) -> Result<f64> {
        let (ranks, _no_grad) = (self.model.mesh().all(), no_grad());
        loader.check_is_for(ranks)?;
        let mut evaluate = || {
            let mut mean = Mean::new(ranks)?;
            for _ in 0..loader.sampler().batches_in_an_epoch() {
                let batch = loader.next_batch()?;
                mean.terms += batch.terms();
                for data in batch {
                    let data = mean.readable(data);
                    mean.add(&loss_or_skip(&self.model, &*self.loss_sum, data)?)?;
                }
            }
            Result::Ok(mean)
        };
        evaluate().inspect_err(|error| ranks.abort(error))?.over(ranks)
    }

    /// Runs `body` with the moving average in the place of the weights, to evaluate or export it.
    pub fn with_average<T>(&mut self, body: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let Some(mut ema) = self.ema.take() else {
            return Err(Error::Invalid("this trainer keeps no average; see Booster::ema".into()));
        };
        let outcome = ema.with_average(|| body(self));
        self.ema = Some(ema);
        outcome
    }

    /// Fails on every rank if the norm of the weights is not finite. A finite gradient can do that to them
    /// at an absurd rate, and only the next step would show it, so call this before saving.
    pub fn check_weights(&self) -> Result<()> {
        let (vars, mut weights) = (self.model.vars(), GradStore::default());
        for var in &vars {
            weights.insert(var, var.detach());
        }
        match grad_norm(&weights, &vars, self.model.mesh())? {
            norm if norm.is_finite() => Ok(()),
            norm => Err(Error::Invalid(format!(
                "the norm of the weights is {norm} after step {}, so they were not saved",
                self.progress.steps
            ))),
        }
    }

    /// How many steps have been made, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// The model.
    pub fn model(&self) -> &Sharded<M> {
        &self.model
    }

    /// The optimizer.
    pub fn optimizer(&self) -> &AdamW {
        &self.optimizer
    }

    /// The loader.
    pub fn loader(&self) -> &DataLoader<D> {
        &self.loader
    }

    /// Frees all but the model.
    pub fn into_model(self) -> Sharded<M> {
        self.model
    }

    /// Leaves the gradient of the batch's mean loss in the model. Returns this rank's part of that loss, and the batch's size.
    fn accumulate(&mut self, loss_scale: f64) -> Result<(Mean, usize)> {
        let (ranks, mut batch) = (self.model.mesh().all(), self.loader.next_batch()?);
        let (samples, weight) = (batch.samples(), batch.loss_weight() * loss_scale);
        let mut mean = Mean { terms: batch.terms(), ..Mean::new(ranks)? };
        while let Some(data) = batch.next() {
            let _scope = (batch.len() > 0)
                .then(|| self.rules.accumulation.scope(&self.model))
                .transpose()?;
            let sum = loss_or_skip(&self.model, &*self.loss_sum, mean.readable(data))?;
            mean.add(&sum)?;
            self.model.accumulate(&(sum * weight)?)?;
        }
        Ok((mean, samples))
    }

    fn apply(&mut self, gradients: &GradStore) -> Result<(f64, Outcome)> {
        let (mesh, max_norm) = (self.model.mesh(), self.rules.max_grad_norm);
        let (norm, if_not_finite) = match &mut self.scaler {
            Some(scaler) => {
                (scaler.step(&mut self.optimizer, gradients, mesh, max_norm)?, Outcome::Overflow)
            }
            None => {
                (self.optimizer.step_if_finite(gradients, mesh, max_norm, 1.)?, Outcome::NotFinite)
            }
        };
        Ok((norm, if norm.is_finite() { Outcome::Applied } else { if_not_finite }))
    }

    fn not_finite(&self, step: &Step) -> Error {
        let cause = match step.loss.is_finite() {
            true => format!("the gradient norm is {}", step.grad_norm),
            false => format!("the loss is {}", step.loss),
        };
        let earlier = match self.progress.skipped - 1 {
            0 => String::new(),
            skipped => format!(", after {skipped} such step(s) were skipped"),
        };
        Error::Invalid(format!(
            "{cause} in step {}{earlier}; the weights were left as they were",
            step.number
        ))
    }
}

impl<M, D: Dataset> std::fmt::Debug for Trainer<M, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a trainer after {} step(s)", self.progress.steps)
    }
}

fn loss_or_skip<M, B>(
    model: &Sharded<M>,
    loss_sum: &LossSum<M, B>,
    data: Option<B>,
) -> Result<Tensor> {
    let sum = data.map_or_else(|| model.skip(), |data| loss_sum(model, data))?;
    if sum.rank() > 0 {
        return Err(Error::Invalid(format!("a loss must be a scalar, not {:?}", sum.shape())));
    }
    // A loss scale would overflow a half.
    Ok(if sum.dtype() == DType::F64 { sum } else { sum.to_dtype(DType::F32)? })
}

/// Summed where it is computed, so that the host waits for a GPU once, not after each micro-batch.
struct Mean {
    own_sum: Tensor,
    /// Of all ranks.
    terms: usize,
    /// Why this rank could not read some of its samples.
    unread: Option<Error>,
}

impl Mean {
    fn new(ranks: &Group) -> Result<Self> {
        Ok(Self {
            own_sum: Tensor::zeros((), DType::F64, &ranks.device())?,
            terms: 0,
            unread: None,
        })
    }

    /// A rank that cannot read its samples goes on as one that has none, so that the ranks stay in step
    /// and can still save.
    fn readable<B>(&mut self, data: Result<Option<B>>) -> Option<B> {
        data.unwrap_or_else(|error| {
            self.unread.get_or_insert(error);
            None
        })
    }

    fn add(&mut self, sum: &Tensor) -> Result<()> {
        self.own_sum = (&self.own_sum + sum.detach().to_dtype(DType::F64)?)?;
        Ok(())
    }

    fn over(&mut self, ranks: &Group) -> Result<f64> {
        // The NaN tells the other ranks to ask why, so a good step needs no collective for that.
        let own = self.own_sum.to_device(&Device::Cpu)?;
        let own = if self.unread.is_some() { (own + f64::NAN)? } else { own };
        let sum = ranks.all_reduce(&own)?.to_scalar::<f64>()?;
        if sum.is_nan() {
            ranks
                .first_failure("the reading of a batch", self.unread.take())?
                .map_or(Ok(()), Err)?;
        }
        Ok(sum / self.terms.max(1) as f64)
    }
}
