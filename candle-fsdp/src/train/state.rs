//! A trainer in a checkpoint.

use super::Trainer;
use crate::checkpoint::{Loader, Saver, State};
use crate::data::Dataset;
use crate::error::Result;
use crate::optim::Ema;

/// The model and all that trains it. The settings stay those of this run's [`super::Booster`].
impl<M, D: Dataset> State for Trainer<M, D> {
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
        let settings = self.optimizer.settings();
        from.state("optimizer", &mut self.optimizer)?;
        self.optimizer.set_settings(settings)?;
        from.state("schedule", &mut self.schedule)?;
        from.state("data", &mut self.loader)?;
        // A run may go on in another precision.
        if let Some(scaler) = self.scaler.as_mut().filter(|_| from.has("loss_scaler")) {
            from.state("loss_scaler", scaler)?;
        }
        if let Some((ema, decay)) = self.ema.as_mut().zip(self.rules.ema_decay) {
            match from.has("ema") {
                true => from.state("ema", ema)?,
                false => *ema = Ema::new(&self.model, decay)?,
            }
        }
        (self.progress, self.before_failure) = (from.value("progress")?, None);
        Ok(())
    }
}
