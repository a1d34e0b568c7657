//! Fused multi-head attention.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels};

use super::TokenSplit;
use super::operand::{check_same_shape, for_kernel, in_full_precision, output_like};
use crate::autograd::{Node, Saved};
use crate::error::refuse;
use crate::memory::{Buffer, Float, Place, read};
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
/// each key head then serves a run of query heads.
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
}

impl Attention {
    /// Every query sees every key, and the scale is `1 / sqrt(head_size)`.
    pub fn new(head_size: usize) -> Self {
        Self { head_size, scale: (head_size as f64).powf(-0.5), causal: false, cross: false }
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

    /// The result has the shape of `q`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.over_ranks([q, k, v], None)
    }

    /// [`forward`](Self::forward) on a padded batch. No query of sample `i` sees more than its first
    /// `key_lengths[i]` keys. The padding must be finite, and gets gradients of zero.
    pub fn forward_with_key_lengths(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        key_lengths: &[usize],
    ) -> Result<Tensor> {
        self.over_ranks([q, k, v], Some(key_lengths))
    }

    fn over_ranks(&self, operands: [&Tensor; 3], key_lengths: Option<&[usize]>) -> Result<Tensor> {
        if !self.cross {
            TokenSplit::check_is_own_network()?;
        }
        let Some(split) = TokenSplit::current() else { return self.compute(operands, key_lengths) };
        if self.cross && self.causal {
            refuse!("cross-attention cannot be causal while the queries are split over ranks");
        }
        if self.cross {
            return self.compute(operands, key_lengths);
        }
        let kernels::Attention { heads, key_heads, head_size, .. } = self.sizes(operands, 0)?;
        let needs_order = self.causal || key_lengths.is_some();
        split.across_heads(operands, ([heads, key_heads], head_size), needs_order, |operands| {
            self.compute(operands, key_lengths)
        })
    }

    fn compute(&self, operands: [&Tensor; 3], key_lengths: Option<&[usize]>) -> Result<Tensor> {
        let sizes @ kernels::Attention { batch, keys, .. } = self.sizes(operands, 1)?;
        let fit = |lengths: &&[usize]| {
            lengths.len() == batch && lengths.iter().all(|len| (1..=keys).contains(len))
        };
        if let Some(lengths) = key_lengths.filter(|lengths| !fit(lengths)) {
            refuse!(
                "keys of {:?} need {batch} length(s) from 1 to {keys}, not {lengths:?}",
                operands[1].shape()
            );
        }
        let key_lengths = key_lengths.unwrap_or_default();
        let Some(operands) = for_kernel(operands)? else {
            return in_full_precision(operands, |operands| {
                self.plain(&sizes, key_lengths, operands)
            });
        };
        let operands @ [q, k, v] = operands.each_ref();
        let ((y, log_sums), fingerprint) = match Kept::reuse(operands)? {
            Some(kept) => ((Buffer::copy_of(&kept.output)?, kept.log_sums), Some(kept.operands)),
            None => (attend(&sizes, key_lengths, operands)?, None),
        };
        let mut node = Node::new(operands, None)?;
        let y = node.output(y, q.shape())?;
        Kept::offer(operands, fingerprint, &y, &log_sums)?;
        let key_lengths = key_lengths.to_vec();
        let saved = [q, k, v, &y].map(Saved::of);
        node.on_gradient(move |dy, input_grads| {
            let saved = saved.into_iter().map(Saved::get).collect::<Result<Vec<_>>>()?;
            let (q, k, v, y) =
                (read(&saved[0])?, read(&saved[1])?, read(&saved[2])?, read(&saved[3])?);
            let (q, k, v, y) = (q.input(), k.input(), v.input(), y.input());
            let (mut dq, mut dk, mut dv) =
                (input_grads.term(0)?, input_grads.term(1)?, input_grads.term(2)?);
            kernels::attention_backward(
                &sizes,
                &key_lengths,
                q,
                k,
                v,
                y,
                log_sums.input(),
                dy.input(),
                dq.output(),
                dk.output(),
                dv.output(),
            )
        });
        Ok(y)
    }

    /// Checks that the shapes fit together, and describes them for the kernel.
    fn sizes(&self, [q, k, v]: [&Tensor; 3], fewest_keys: usize) -> Result<kernels::Attention> {
        check_same_shape("attention's keys and values", k, v)?;
        let Self { head_size, causal, .. } = *self;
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
                    padding: 0,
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

    /// The reference form, on candle's own ops.
    fn plain(
        &self,
        sizes: &kernels::Attention,
        key_lengths: &[usize],
        [q, k, v]: [Tensor; 3],
    ) -> Result<Tensor> {
        let &kernels::Attention { batch, queries, keys, heads, key_heads, head_size, .. } = sizes;
        let by_head = |tensor: &Tensor, tokens, own_heads| {
            let shared = tensor.reshape((batch, tokens, own_heads, 1, head_size))?;
            let repeated =
                shared.broadcast_as((batch, tokens, own_heads, heads / own_heads, head_size))?;
            repeated.reshape((batch, tokens, heads, head_size))?.transpose(1, 2)?.contiguous()
        };
        let mut scores = (by_head(&q, queries, heads)?
            .matmul(&by_head(&k, keys, key_heads)?.t()?)?
            * self.scale)?;
        if self.causal {
            let mask = |at: usize| {
                if at % keys > at / keys + keys - queries { f32::NEG_INFINITY } else { 0. }
            };
            let mask = Tensor::from_iter((0..queries * keys).map(mask), q.device())?
                .reshape((queries, keys))?;
            scores = scores.broadcast_add(&mask.to_dtype(q.dtype())?)?;
        }
        if !key_lengths.is_empty() {
            let mask =
                |at: usize| if at % keys < key_lengths[at / keys] { 0. } else { f32::NEG_INFINITY };
            let mask = Tensor::from_iter((0..batch * keys).map(mask), q.device())?;
            scores =
                scores.broadcast_add(&mask.reshape((batch, 1, 1, keys))?.to_dtype(q.dtype())?)?;
        }
        let y =
            candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&by_head(&v, keys, key_heads)?)?;
        y.transpose(1, 2)?.reshape(q.shape())
    }
}

/// The output, and the logarithm of each softmax's denominator, which the backward pass needs.
fn attend(
    sizes: &kernels::Attention,
    key_lengths: &[usize],
    [q, k, v]: [&Tensor; 3],
) -> Result<(Buffer, Arc<Buffer>)> {
    let rows = q.elem_count() / sizes.head_size;
    let mut log_sums = Buffer::unfilled(&Place::of(q.device())?, Float::F32, rows)?;
    let y = output_like(q, |y| {
        let (q, k, v) = (read(q)?, read(k)?, read(v)?);
        kernels::attention(
            sizes,
            key_lengths,
            q.input(),
            k.input(),
            v.input(),
            y,
            log_sums.output(false),
        )
    })?;
    Ok((y, Arc::new(log_sums)))
}
