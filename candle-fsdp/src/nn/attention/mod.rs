//! Fused multi-head [`Attention`]. The rest is `candle_nn`'s, for inference only: it has no backward.

mod mask;
mod plain;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels::{self as kernels};
pub use candle_nn::attention::*;

pub use self::mask::Mask;
use super::TokenSplit;
use super::dropout::next_mask;
use super::operand::{check_same_shape, for_kernel, output_like};
use crate::autograd::{Node, Saved};
use crate::error::refuse;
use crate::memory::{Buffer, Float, Place, Term, read};
use crate::random::is_training;
use crate::shard::Kept;

static DETERMINISTIC: AtomicBool = AtomicBool::new(false);

/// Makes every later backward pass of this process repeat bit for bit, as a CPU's always does.
///
/// On a GPU, attention's fastest backward adds in any order. The deterministic backward is slower, and needs
/// two bytes for each score of a key head.
pub fn use_deterministic_algorithms(enabled: bool) {
    DETERMINISTIC.store(enabled, Ordering::Relaxed);
}

/// `softmax(q · kᵀ · scale) · v` for each head, in memory that is linear in the number of tokens.
///
/// Tensors are `[batch, tokens, heads · head size]` or `[batch, tokens, heads, head size]`, as the
/// projections leave them. Keys and values may have other tokens than the queries, and fewer heads:
/// each key head then serves a run of query heads. Keys that are masked cost little or nothing, and a query
/// that sees no key gives zeros.
///
/// ```
/// use candle_core::{Device, Tensor};
/// let q = Tensor::randn(0f32, 1., (1, 5, 4 * 8), &Device::Cpu)?;
/// let kv = Tensor::randn(0f32, 1., (1, 5, 2 * 8), &Device::Cpu)?;
/// let y = candle_fsdp::nn::Attention::new(8).causal(true).forward(&q, &kv, &kv)?;
/// assert_eq!(y.dims(), q.dims());
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    head_size: usize,
    scale: f64,
    causal: bool,
    cross: bool,
    window: Option<usize>,
    cap: Option<f64>,
    drop_p: f32,
}

impl Attention {
    /// Every query sees every key, and the scale is `1 / sqrt(head_size)`.
    pub fn new(head_size: usize) -> Self {
        let scale = (head_size as f64).powf(-0.5);
        Self { head_size, scale, causal: false, cross: false, window: None, cap: None, drop_p: 0. }
    }

    /// The last query sees every key, and each earlier query one key fewer.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Says that the keys and values are not the sample's tokens, so that under a [`TokenSplit`] every rank has
    /// all of them and nothing is exchanged.
    pub fn cross(self, cross: bool) -> Self {
        Self { cross, ..self }
    }

    /// Sets the factor on the scores.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// A query sees only keys that are fewer than `window` tokens from it. In causal attention that is
    /// transformers' `sliding_window`.
    pub fn window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// Replaces each scaled score `x` by `cap · tanh(x / cap)`, before any bias is added.
    pub fn cap(self, cap: Option<f64>) -> Self {
        Self { cap, ..self }
    }

    /// Drops weights after the softmax while the thread [is training](super::is_training). The mask comes from
    /// the thread's [`crate::RandomState`], and is the same on every device, except where cuDNN draws it.
    pub fn dropout(self, drop_p: f32) -> Self {
        Self { drop_p, ..self }
    }

    /// The result has the shape of `q`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.forward_masked(q, k, v, &Mask::default())
    }

    /// [`forward`](Self::forward) on a batch with padding, or with several documents in a row.
    pub fn forward_masked(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        mask: &Mask,
    ) -> Result<Tensor> {
        self.over_ranks([q, k, v], mask, None)
    }

    /// [`forward_masked`](Self::forward_masked) with a `bias` on the scores, which broadcasts to
    /// `[batch, heads, queries, keys]` and may need a gradient. Minus infinity hides a key.
    ///
    /// Under a [`TokenSplit`] every rank passes the bias of all the heads and all the tokens.
    pub fn forward_with_bias(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        mask: &Mask,
        bias: &Tensor,
    ) -> Result<Tensor> {
        if bias.rank() > 4 || !bias.dtype().is_float() {
            refuse!("attention's bias needs floats in at most four dimensions, not {bias:?}");
        }
        let dims = [&[1; 4][bias.rank()..], bias.dims()].concat();
        let bias = if bias.rank() == 4 { bias.clone() } else { bias.reshape(dims)? };
        self.over_ranks([q, k, v], mask, Some(&bias))
    }

    fn over_ranks(
        &self,
        operands: [&Tensor; 3],
        mask: &Mask,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        if !self.cross {
            TokenSplit::check_is_own_network()?;
        }
        let Some(split) = TokenSplit::current() else { return self.compute(operands, mask, bias) };
        let is_banded = self.causal || self.window.is_some();
        if self.cross {
            if is_banded || matches!(*mask.0, kernels::Mask::Documents(_)) {
                refuse!(
                    "cross-attention cannot be causal, or have a window or documents, while the queries are \
                     split over ranks"
                );
            }
            let own = |bias: &Tensor| {
                if bias.dim(2)? == 1 { Ok(bias.clone()) } else { split.own(bias, 2) }
            };
            return self.compute(operands, mask, bias.map(own).transpose()?.as_ref());
        }
        let kernels::Attention { heads, key_heads, head_size, .. } = self.sizes(operands, 0)?;
        let own = |bias: &Tensor| match (bias.dim(1)?, split.own_heads(heads)) {
            (1, _) => Ok(bias.clone()),
            (all, own) if all == heads => bias.narrow(1, own.start, own.len()),
            _ => refuse!("attention with {heads} heads cannot take a bias of {:?}", bias.shape()),
        };
        let bias = bias.map(own).transpose()?;
        let needs_order = is_banded || *mask != Mask::default() || bias.is_some();
        split.across_heads(operands, ([heads, key_heads], head_size), needs_order, |operands| {
            self.compute(operands, mask, bias.as_ref())
        })
    }

    fn compute(
        &self,
        operands: [&Tensor; 3],
        mask: &Mask,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mut sizes = self.sizes(operands, 1)?;
        mask.check_fits(&sizes)?;
        sizes.dropout = next_mask(if is_training() { self.drop_p } else { 0. })?;
        let Some(operands) = for_kernel(operands)? else {
            return self.plain(&sizes, mask, operands, bias);
        };
        let bias = bias.map(|bias| laid_out(bias, &mut sizes)).transpose()?;
        let operands = Vec::from_iter(operands.into_iter().chain(bias));
        let ((y, log_sums), fingerprint) = match Kept::reuse(&operands)? {
            Some(kept) => ((Buffer::copy_of(&kept.output)?, kept.log_sums), Some(kept.operands)),
            None => (attend(&sizes, mask, &operands)?, None),
        };
        let mut node = Node::new(&operands, None)?;
        let y = node.output(y, operands[0].shape())?;
        Kept::offer(&operands, fingerprint, &y, &log_sums)?;
        let (mask, saved) =
            (mask.clone(), Vec::from_iter([&y].into_iter().chain(&operands).map(Saved::of)));
        node.on_gradient(move |dy, input_grads| {
            let saved = saved.into_iter().map(Saved::get).collect::<Result<Vec<_>>>()?;
            let saved = saved.iter().map(read).collect::<Result<Vec<_>>>()?;
            let [y, q, k, v] = [0, 1, 2, 3].map(|at| saved[at].input());
            let bias = saved.get(4).map_or(q.none_like(), |bias| bias.input());
            let (mut dq, mut dk, mut dv) =
                (input_grads.term(0)?, input_grads.term(1)?, input_grads.term(2)?);
            let mut d_bias = match input_grads.wants(3) {
                true => input_grads.term(3)?,
                false => Term::discarded(dy.place(), 0)?,
            };
            let (dq, dk, dv, d_bias) = (dq.output(), dk.output(), dv.output(), d_bias.output());
            let (log_sums, dy) = (log_sums.input(), dy.input());
            kernels::attention_backward(
                &sizes, &mask.0, q, k, v, bias, y, log_sums, dy, dq, dk, dv, d_bias,
            )
        });
        Ok(y)
    }

    /// Checks that the shapes fit together, and describes them for the kernel.
    fn sizes(&self, [q, k, v]: [&Tensor; 3], fewest_keys: usize) -> Result<kernels::Attention> {
        check_same_shape("attention's keys and values", k, v)?;
        let Self { head_size, causal, window, cap, .. } = *self;
        if window == Some(0) || cap.is_some_and(|cap| !(cap as f32).is_normal() || cap < 0.) {
            refuse!("attention needs a window and a cap above zero, not {window:?} and {cap:?}");
        }
        let split = |tensor: &Tensor| match *tensor.dims() {
            _ if head_size == 0 => None,
            [batch, tokens, width] if width.is_multiple_of(head_size) => {
                Some((batch, tokens, width / head_size))
            }
            [batch, tokens, heads, size] if size == head_size => Some((batch, tokens, heads)),
            _ => None,
        };
        match (split(q), split(k)) {
            (Some((batch, queries, heads)), Some((key_batch, keys, key_heads)))
                if batch == key_batch
                    && heads > 0
                    && heads.is_multiple_of(key_heads)
                    && keys >= fewest_keys
                    && !(causal && queries > keys) =>
            {
                let scale = self.scale as f32;
                Ok(kernels::Attention {
                    batch,
                    queries,
                    keys,
                    heads,
                    key_heads,
                    head_size,
                    scale,
                    causal,
                    // The kernels are quicker without a window, and one this wide hides nothing.
                    window: window.filter(|window| *window < queries.max(keys)),
                    cap: cap.map(|cap| cap as f32),
                    bias: None,
                    dropout: None,
                    deterministic: DETERMINISTIC.load(Ordering::Relaxed),
                })
            }
            _ => refuse!(
                "attention with heads of {head_size} cannot take queries of {:?} and keys of {:?}: it needs one \
                 batch size, key heads that divide the query heads, and a key for every query to see",
                q.shape(),
                k.shape()
            ),
        }
    }
}

/// The bias as the kernels take it, whose strides go in `sizes`. They sum a gradient only over the batch, and in
/// f32, so candle's ops sum it over any other dimension that is shared.
fn laid_out(bias: &Tensor, sizes: &mut kernels::Attention) -> Result<Tensor> {
    let (all, own) = ([sizes.batch, sizes.heads, sizes.queries, sizes.keys], bias.dims());
    if own.iter().zip(all).any(|(own, all)| ![1, all].contains(own)) {
        refuse!("attention's scores of {all:?} cannot take a bias of {own:?}");
    }
    let dims @ [batch, heads, queries, keys] = match bias.track_op() {
        true => [own[0], all[1], all[2], all[3]],
        false => [own[0], own[1], own[2], all[3]],
    };
    let strides = [(batch, heads * queries * keys), (heads, queries * keys), (queries, keys)];
    sizes.bias = Some(strides.map(|(len, stride)| if len == 1 { 0 } else { stride }));
    let is_widened = bias.track_op() || bias.dtype() == DType::F64;
    let bias = if is_widened { bias.to_dtype(DType::F32)? } else { bias.clone() };
    if own == dims { bias.contiguous() } else { bias.broadcast_as(&dims)?.contiguous() }
}

/// The output, and the logarithm of each softmax's denominator, which the backward pass needs. The operands are
/// q, k, v and any bias.
fn attend(
    sizes: &kernels::Attention,
    mask: &Mask,
    operands: &[Tensor],
) -> Result<(Buffer, Arc<Buffer>)> {
    let rows = operands[0].elem_count() / sizes.head_size;
    let mut log_sums = Buffer::unfilled(&Place::of(operands[0].device())?, Float::F32, rows)?;
    let y = output_like(&operands[0], |y| {
        let operands = operands.iter().map(read).collect::<Result<Vec<_>>>()?;
        let [q, k, v] = [0, 1, 2].map(|at| operands[at].input());
        let bias = operands.get(3).map_or(q.none_like(), |bias| bias.input());
        kernels::attention(sizes, &mask.0, q, k, v, bias, y, log_sums.output(false))
    })?;
    Ok((y, Arc::new(log_sums)))
}
