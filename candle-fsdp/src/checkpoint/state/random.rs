//! Dropout's place in its random stream, as state.

use super::{Loader, Saver, State};
use crate::error::Result;
use crate::random::RandomState;

/// Pass [`RandomState::current`] both to save and to resume: loading also installs what it loaded.
impl State for RandomState {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.value("position", self)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        *self = from.value("position")?;
        self.install();
        Ok(())
    }
}
