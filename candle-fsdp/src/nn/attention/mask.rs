//! Which keys a batch hides from its queries.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use candle_fsdp_kernels as kernels;

use crate::error::refuse;

/// The padding or the documents of a batch, for [`Attention::forward_masked`](super::Attention::forward_masked).
/// The default hides nothing.
///
/// It lives on the host and is cheap to clone, so the body of a unit can own one. It describes whole rows, also
/// under a [`TokenSplit`](crate::nn::TokenSplit).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mask(pub(super) Arc<kernels::Mask>);

impl Mask {
    /// No query of sample `i` sees more than its first `lengths[i]` keys. Padded keys get gradients of zero.
    pub fn key_lengths(lengths: &[usize]) -> Self {
        Self(Arc::new(kernels::Mask::Unpadded(lengths.iter().map(|len| 0..*len).collect())))
    }

    /// transformers' `attention_mask`: `[batch, keys]`, with 0 for padding at either end of a row and 1 for the
    /// tokens between. If it is on a GPU, this waits for it.
    pub fn from_attention_mask(mask: &Tensor) -> Result<Self> {
        let rows = mask.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_vec2::<f32>()?;
        let unpadded = |(sample, row): (usize, &Vec<f32>)| -> Result<Range<usize>> {
            let start = row.iter().take_while(|kept| **kept == 0.).count();
            let end = start + row[start..].iter().take_while(|kept| **kept == 1.).count();
            if start == end || row[end..].iter().any(|kept| *kept != 0.) {
                refuse!(
                    "row {sample} of the attention mask is not one run of 1s among 0s; pass any other mask as a \
                     bias, with minus infinity for what is hidden"
                );
            }
            Ok(start..end)
        };
        let keys = rows.iter().enumerate().map(unpadded).collect::<Result<_>>()?;
        Ok(Self(Arc::new(kernels::Mask::Unpadded(keys))))
    }

    /// Documents of these `lengths` fill the rows one after another, and each sees only itself. None may cross
    /// the end of a row.
    pub fn documents(lengths: &[usize]) -> Self {
        let lengths = lengths.iter().copied().filter(|len| *len > 0).collect();
        Self(Arc::new(kernels::Mask::Documents(lengths)))
    }

    pub(super) fn check_fits(&self, sizes: &kernels::Attention) -> Result<()> {
        let &kernels::Attention { batch, queries, keys, .. } = sizes;
        match &*self.0 {
            kernels::Mask::None => {}
            kernels::Mask::Unpadded(unpadded) => {
                let fits = |own: &Range<usize>| !own.is_empty() && own.end <= keys;
                if unpadded.len() != batch || !unpadded.iter().all(fits) {
                    let ends = Vec::from_iter(unpadded.iter().map(|own| own.end));
                    refuse!(
                        "{batch} row(s) of {keys} keys need {batch} length(s) from 1 to {keys}, not {ends:?}"
                    );
                }
            }
            kernels::Mask::Documents(lengths) => {
                let after =
                    |start: usize, len: &usize| (*len <= keys - start % keys).then(|| start + len);
                if queries != keys || lengths.iter().try_fold(0, after) != Some(batch * keys) {
                    refuse!(
                        "{} document(s) do not fill {batch} row(s) of {queries} queries and {keys} keys exactly, \
                         or one crosses the end of a row",
                        lengths.len()
                    );
                }
            }
        }
        Ok(())
    }
}
