//! A trainer in a checkpoint.

use super::Trainer;
use crate::checkpoint::{Loader, Saver, State};
use crate::data::Dataset;
use crate::error::Result;
use crate::optim::{Ema, ShardedOptimizer};

/// A trainer saves the model and all that trains it. Its settings always come from this run's [`super::Booster`].
impl<M, D: Dataset, O: ShardedOptimizer> State for Trainer<M, D, O> {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.state("model", &self.model)?;
        to.state("optimizer", &self.optimizer)?;
        to.state("schedule", &self.schedule)?;
        to.state("data", &self.loader)?;
        if let Some(scaler) = &self.scaler {
            to.state("loss_scaler", scaler)?;
        }
        if let Some(ema) = &self.ema {
            to.state("ema", ema)?;
        }
        to.value("progress", &self.progress)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        from.state("model", &mut self.model)?;
        from.state("optimizer", &mut KeepingSettings(&mut self.optimizer))?;
        from.state("schedule", &mut self.schedule)?;
        from.state("data", &mut self.loader)?;
        // A run may resume in another precision, so the checkpoint may have no scaler.
        if let Some(scaler) = self.scaler.as_mut().filter(|_| from.has("loss_scaler")) {
            from.state("loss_scaler", scaler)?;
        }
        if let Some((ema, decay)) = self.ema.as_mut().zip(self.options.ema_decay) {
            match from.has("ema") {
                true => from.state("ema", ema)?,
                false => *ema = Ema::new(&self.model, decay)?,
            }
        }
        (self.progress, self.before_failure) = (from.value("progress")?, None);
        Ok(())
    }
}

/// An optimizer that loads by [`ShardedOptimizer::load_keeping_settings`].
struct KeepingSettings<'a, O>(&'a mut O);

impl<O: ShardedOptimizer> State for KeepingSettings<'_, O> {
    fn save(&self, to: &mut Saver) -> Result<()> {
        self.0.save(to)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        self.0.load_keeping_settings(from)
    }
}
