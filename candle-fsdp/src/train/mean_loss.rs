//! The mean loss of a batch, over micro-batches and ranks.

use candle_core::{DType, Device, Tensor};

use crate::comm::Group;
use crate::error::{Error, Result};
use crate::mesh::Mesh;

/// The loss is summed on the device that computes it, so that the host waits for a GPU once,
/// not after each micro-batch.
pub(super) struct MeanLoss {
    own_sum: Tensor,
    /// The ranks that have the same samples as this one, and so the same loss.
    sharing: Group,
    /// How many terms the loss has on all ranks together.
    pub terms: usize,
    /// Why this rank could not read some of its samples.
    read_error: Option<Error>,
}

impl MeanLoss {
    pub fn new(mesh: &Mesh) -> Result<Self> {
        Ok(Self {
            own_sum: Tensor::zeros((), DType::F64, &mesh.all().device())?,
            sharing: mesh.sequence_group(),
            terms: 0,
            read_error: None,
        })
    }

    /// A rank that cannot read its samples goes on as one that has none, so that the ranks stay in step
    /// and can still save. So do the ranks that share those samples.
    pub fn readable<B>(&mut self, data: Result<Option<B>>) -> Result<Option<B>> {
        let any_failed = self.sharing.size() > 1 && self.sharing.any(data.is_err())?;
        let data = data.unwrap_or_else(|error| {
            self.read_error.get_or_insert(error);
            None
        });
        Ok(data.filter(|_| !any_failed))
    }

    pub fn add(&mut self, sum: &Tensor) -> Result<()> {
        self.own_sum = (&self.own_sum + sum.detach().to_dtype(DType::F64)?)?;
        Ok(())
    }

    /// The mean over all ranks. If any rank could not read its samples, every rank gets that error.
    pub fn over(&mut self, ranks: &Group) -> Result<f64> {
        // The NaN tells the other ranks to ask why, so a good step needs no collective for that.
        let own = self.own_sum.to_device(&Device::Cpu)?;
        let own = if self.read_error.is_some() { (own + f64::NAN)? } else { own };
        let sum = ranks.all_reduce(&own)?.to_scalar::<f64>()?;
        if sum.is_nan() {
            ranks
                .first_failure("the reading of a batch", self.read_error.take())?
                .map_or(Ok(()), Err)?;
        }
        Ok(sum / (self.sharing.size() * self.terms.max(1)) as f64)
    }
}
