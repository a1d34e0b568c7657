//! The checkpoint with the lowest loss. Every manifest names the best so far, so a resumed run knows it too.

use super::folder::{self, Kept};
use super::{Checkpoints, Restored, Resumed, restore};
use crate::checkpoint::format::{Best, Unreadable};
use crate::checkpoint::state::State;
use crate::error::Result;

impl Checkpoints {
    /// [`save`](Self::save), if `loss` is the lowest that the run has given here. That checkpoint is then kept,
    /// beside the last ones, until there is a better. Returns whether it saved. Rank 0's `loss` counts.
    pub fn save_if_best(
        &mut self,
        step: u64,
        loss: f64,
        states: &[(&str, &dyn State)],
    ) -> Result<bool> {
        self.wait()?;
        let loss = f64::from_bits(self.group.share(|| Result::Ok(loss.to_bits()))?);
        let is_best = loss.is_finite() && self.kept.best.is_none_or(|best| loss < best.loss);
        if is_best {
            self.save_keeping(Kept { best: Some(Best { step, loss }), ..self.kept }, step, states)?;
        }
        Ok(is_best)
    }

    /// The step and the loss of the best checkpoint, which a resumed run knows too.
    pub fn best(&self) -> Option<(u64, f64)> {
        self.kept.best.map(|best| (best.step, best.loss))
    }

    /// Stops keeping the best checkpoint, as when later losses will be of other data.
    pub fn forget_best(&mut self) {
        (self.kept.best, self.published_best) = (None, None);
    }

    /// Loads the best checkpoint into `states`, to export it, and changes nothing on the disk. If it is
    /// damaged, that is an error, and `states` may be partly overwritten.
    pub fn load_best(&mut self, states: &mut [(&str, &mut dyn State)]) -> Result<Option<Resumed>> {
        self.wait()?;
        let Some(best) = self.kept.best else { return Ok(None) };
        match restore(
            &folder::path_of(&self.folder, best.step),
            &self.group,
            &mut self.provenance,
            states,
        )? {
            Restored::Whole(resumed, _) => Ok(Some(resumed.logged(&self.group))),
            Restored::Damaged(cause) => Err(Unreadable::Damaged(cause).into()),
        }
    }
}
