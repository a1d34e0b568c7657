//! Telling whether the two runs of a checkpointed unit gave the same floats.
//!
//! Digests stay on their device until the backward pass ends, so the host waits for a GPU only once.

use candle_core::{DType, Result, Shape, Tensor};
use candle_fsdp_kernels::memory::ledger;

use crate::memory::{finish_digests, float_of, start_digest};

/// The shapes and dtypes of some tensors, and maybe digests of their values.
#[derive(Clone)]
pub(crate) struct Fingerprint {
    outlines: Vec<(Shape, DType)>,
    /// A digest for each tensor of floats, unless only the outlines are compared.
    digests: Option<Vec<Tensor>>,
}

/// A digest from each run, which must turn out equal.
pub(crate) type Comparison = [Tensor; 2];

impl Fingerprint {
    pub(crate) fn of<'a>(
        tensors: impl IntoIterator<Item = &'a Tensor> + Copy,
        with_values: bool,
    ) -> Result<Self> {
        let outline = |tensor: &Tensor| (tensor.shape().clone(), tensor.dtype());
        let floats = tensors.into_iter().filter(|tensor| float_of(tensor.dtype()).is_ok());
        let digests =
            (with_values && !ledger::is_kept()).then(|| floats.map(start_digest).collect());
        Ok(Self {
            outlines: tensors.into_iter().map(outline).collect(),
            digests: digests.transpose()?,
        })
    }

    /// What is left to compare with the tensors of the second run. `None` if even their shapes differ.
    pub(crate) fn against<'a>(
        &self,
        again: impl IntoIterator<Item = &'a Tensor> + Copy,
    ) -> Result<Option<Vec<Comparison>>> {
        let again = Self::of(again, self.digests.is_some())?;
        let pairs = self.digests.iter().flatten().cloned().zip(again.digests.into_iter().flatten());
        Ok((self.outlines == again.outlines).then(|| pairs.map(Comparison::from).collect()))
    }
}

/// The label of the first comparison that fails.
pub(crate) fn first_difference<T>(comparisons: Vec<(T, Comparison)>) -> Result<Option<T>> {
    let (labels, digests): (Vec<_>, Vec<_>) = comparisons.into_iter().unzip();
    let digests = finish_digests(digests.as_flattened())?;
    let mut pairs = labels.into_iter().zip(digests.as_chunks().0);
    Ok(pairs.find(|(_, [first, second])| first != second).map(|(label, _)| label))
}
