//! A model with its data and optimizer, and the order of work in one step.

use std::cell::RefCell;
use std::collections::BTreeMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::mean_loss::MeanLoss;
use super::metrics::{Loss, Metrics};
use super::step::{Outcome, StepOptions};
use crate::autograd::no_grad;
use crate::data::{DataLoader, Dataset};
use crate::error::{Error, Result};
use crate::optim::{AdamW, Ema, LossScaler, Schedule, ShardedOptimizer, grad_norm};
use crate::random::{RandomState, eval_mode};
use crate::shard::Sharded;

type LossSum<M, B> = dyn Fn(&Sharded<M>, B) -> candle_core::Result<Loss>;

/// A model with all that trains it, from [`super::Booster::boost`]. Every rank must make the same calls.
pub struct Trainer<M, D: Dataset, O = AdamW> {
    pub(super) model: Sharded<M>,
    pub(super) loader: DataLoader<D>,
    pub(super) loss_sum: Box<LossSum<M, D::MicroBatch>>,
    /// Those of the last step or evaluation.
    pub(super) metrics: RefCell<Metrics>,
    pub(super) optimizer: O,
    pub(super) schedule: Schedule,
    pub(super) scaler: Option<LossScaler>,
    pub(super) ema: Option<Ema>,
    pub(super) options: StepOptions,
    pub(super) progress: Progress,
    /// The progress and the sampler's position before the last step, if that failed.
    pub(super) before_failure: Option<(Progress, u64)>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub steps: u64,
    /// How many steps had a loss or gradient that was not finite, since the last step that was applied.
    pub skipped: u64,
}

/// What a step did. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The step's number, from 1. Skipped steps count.
    pub number: u64,
    /// The mean loss over the batch of all ranks.
    pub loss: f64,
    /// The gradient's norm before clipping, and without the loss scale.
    pub grad_norm: f64,
    /// The scheduled learning rate of the weights whose group sets none.
    pub lr: f64,
    /// What the loss was multiplied by, if it is scaled.
    pub loss_scale: Option<f64>,
    /// How many samples all ranks took.
    pub samples: usize,
    /// Whether the weights changed.
    pub outcome: Outcome,
}

impl<M, D: Dataset, O: ShardedOptimizer> Trainer<M, D, O> {
    /// Trains on the next batch. A loss or gradient that is not finite never reaches the weights or the
    /// optimizer: every rank skips the step, or every rank gets an error. Every rank also gets an error if
    /// one cannot read its samples. The job outlives those two errors, and any other ends it.
    pub fn step(&mut self) -> Result<Step> {
        let _span = self.model.mesh().all().span(|| format!("step {}", self.progress.steps + 1));
        self.before_failure = Some((self.progress, self.loader.sampler().position()));
        RandomState::new(self.options.seed).at_step(self.progress.steps).install();
        let loss_scale = self.scaler.as_ref().map(LossScaler::factor);
        let (mut mean, samples) = self
            .accumulate(loss_scale.unwrap_or(1.))
            .inspect_err(|error| self.model.mesh().all().abort(error))?;
        let loss = mean.over(self.model.mesh().all());
        let (gradients, factor) = (self.model.take_gradients()?, self.schedule.factor());
        // The error is returned after the gradients are taken, so that a failed step leaves none in the model.
        let loss = loss?;
        self.optimizer.set_rate_factor(factor);
        let (grad_norm, outcome) = match loss.is_finite() {
            true => self.options.update(
                &mut self.optimizer,
                self.scaler.as_mut(),
                &gradients,
                self.model.mesh(),
            )?,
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
        let lr = self.optimizer.base_rate() * factor;
        let step = Step { number, loss, grad_norm, lr, loss_scale, samples, outcome };
        if self.progress.skipped > self.options.max_skipped {
            return Err(self.not_finite(&step));
        }
        self.before_failure = None;
        Ok(step)
    }

    /// After a [`step`](Self::step) that failed, takes back its count and its batch. A checkpoint then
    /// holds the last good step, and a resume tries the failed one again.
    pub fn rewind(&mut self) {
        if let Some((progress, position)) = self.before_failure.take() {
            self.progress = progress;
            self.loader.sampler_mut().seek(position);
        }
    }

    /// The mean loss over an epoch of `loader`, without gradients or dropout. Each sample counts once unless its
    /// sampler drops or fills the last batch.
    pub fn evaluate(
        &self,
        loader: &mut DataLoader<impl Dataset<MicroBatch = D::MicroBatch>>,
    ) -> Result<f64> {
        mean_loss(&self.model, loader, &*self.loss_sum, &self.metrics)
    }

    /// The [metrics](Loss::metric) of the last step or evaluation, by name: each one's sum over all micro-batches
    /// and ranks, divided by its count. Every rank must ask for them.
    pub fn metrics(&self) -> Result<BTreeMap<String, f64>> {
        self.metrics.borrow().over(self.model.mesh().all())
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

    /// Fails on every rank if the norm of the weights is not finite. A finite gradient can blow them up
    /// at a huge learning rate, and only the next step would show it, so call this before saving.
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
    pub fn optimizer(&self) -> &O {
        &self.optimizer
    }

    /// The loader.
    pub fn loader(&self) -> &DataLoader<D> {
        &self.loader
    }

    /// Returns the model, and frees everything else.
    pub fn into_model(self) -> Sharded<M> {
        self.model
    }

    /// Leaves the gradient of the batch's mean loss in the model. Returns this rank's part of that loss,
    /// and the batch's size.
    fn accumulate(&mut self, loss_scale: f64) -> Result<(MeanLoss, usize)> {
        let (model, batch) = (&self.model, self.loader.next_batch()?);
        let (samples, weight) = (batch.samples(), batch.loss_weight() * loss_scale);
        let mut mean = MeanLoss::new(model.mesh())?;
        mean.terms = batch.terms();
        self.metrics.take();
        self.options.accumulate(model, batch, |data| {
            let sum = loss_or_skip(model, &*self.loss_sum, &self.metrics, mean.readable(data)?)?;
            mean.add(&sum)?;
            Ok((sum * weight)?)
        })?;
        Ok((mean, samples))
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

impl<M, D: Dataset, O> std::fmt::Debug for Trainer<M, D, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a trainer after {} step(s)", self.progress.steps)
    }
}

/// [`Trainer::evaluate`] for a model that has no trainer, and so may be frozen.
pub fn evaluate<M, D: Dataset, L: Into<Loss>>(
    model: &Sharded<M>,
    loader: &mut DataLoader<D>,
    loss_sum: impl Fn(&Sharded<M>, D::MicroBatch) -> candle_core::Result<L> + 'static,
) -> Result<f64> {
    let loss_sum = move |model: &Sharded<M>, data| loss_sum(model, data).map(L::into);
    mean_loss(model, loader, &loss_sum, &RefCell::default())
}

fn mean_loss<M, D: Dataset>(
    model: &Sharded<M>,
    loader: &mut DataLoader<D>,
    loss_sum: &LossSum<M, D::MicroBatch>,
    metrics: &RefCell<Metrics>,
) -> Result<f64> {
    let (ranks, _guards) = (model.mesh().all(), (no_grad(), eval_mode()));
    loader.check_is_for(&model.mesh().data_group())?;
    let mut evaluate = || {
        let mut mean = MeanLoss::new(model.mesh())?;
        metrics.take();
        for _ in 0..loader.sampler().batches_in_an_epoch() {
            let batch = loader.next_batch()?;
            mean.terms += batch.terms();
            for data in batch {
                let data = mean.readable(data)?;
                mean.add(&loss_or_skip(model, loss_sum, metrics, data)?)?;
            }
        }
        Result::Ok(mean)
    };
    evaluate().inspect_err(|error| ranks.abort(error))?.over(ranks)
}

fn loss_or_skip<M, B>(
    model: &Sharded<M>,
    loss_sum: &LossSum<M, B>,
    metrics: &RefCell<Metrics>,
    data: Option<B>,
) -> Result<Tensor> {
    let Some(data) = data else { return Ok(model.skip()?) };
    let loss = loss_sum(model, data)?;
    model.check_settings_are_used()?;
    metrics.borrow_mut().add(&loss)?;
    let sum = loss.sum;
    if sum.rank() > 0 {
        return Err(Error::Invalid(format!("a loss must be a scalar, not {:?}", sum.shape())));
    }
    // A 16-bit loss would overflow when it is multiplied by the loss scale.
    Ok(if sum.dtype() == DType::F64 { sum } else { sum.to_dtype(DType::F32)? })
}
