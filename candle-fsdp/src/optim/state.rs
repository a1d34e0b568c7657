//! What the schedule, the loss scaler and the moving average put in a checkpoint.

use super::{Ema, LossScaler, Schedule};
use crate::checkpoint::{Loader, Saver, State};
use crate::error::Result;

/// A schedule saves how far it has come. Its shape and length stay this run's, so that a run can be made longer.
impl State for Schedule {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.value("steps", &self.taken)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        self.taken = from.value("steps")?;
        Ok(())
    }
}

impl State for LossScaler {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.value("scale", &self.scale)?;
        to.value("good_steps", &self.good_steps)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        (self.scale, self.good_steps) = (from.value("scale")?, from.value("good_steps")?);
        Ok(())
    }
}

/// The averages are saved under the names of their weights. The decay stays this run's.
impl State for Ema {
    fn save(&self, to: &mut Saver) -> Result<()> {
        self.averages.iter().try_for_each(|(shard, average)| to.shard(shard, "", average))
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        self.averages
            .iter()
            .try_for_each(|(shard, average)| Ok(average.set(&from.shard(shard, "")?)?))
    }
}
