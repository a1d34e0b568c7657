//! A place in the data, in a checkpoint.

use super::{DataLoader, Dataset, Sampler};
use crate::checkpoint::{Loader, Saver, State};
use crate::error::Result;

/// A sampler saves its position. The seed and the batch size stay this run's.
impl State for Sampler {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.value("position", &self.position())
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        self.seek(from.value("position")?);
        Ok(())
    }
}

/// A loader saves its sampler. After a load, what was read ahead is read again.
impl<D: Dataset> State for DataLoader<D> {
    fn save(&self, to: &mut Saver) -> Result<()> {
        self.sampler().save(to)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        self.sampler_mut().load(from)
    }
}
