//! The reference form of attention, on candle's own ops.

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels as kernels;

use super::{Attention, Mask};
use crate::nn::operand::in_full_precision;

impl Attention {
    pub(super) fn plain(
        &self,
        sizes: &kernels::Attention,
        mask: &Mask,
        operands: [&Tensor; 3],
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let &kernels::Attention { batch, queries, keys, heads, key_heads, head_size, .. } = sizes;
        let by_head = |tensor: &Tensor, tokens, own_heads| {
            let shared = tensor.reshape((batch, tokens, own_heads, 1, head_size))?;
            let repeated =
                shared.broadcast_as((batch, tokens, own_heads, heads / own_heads, head_size))?;
            repeated.reshape((batch, tokens, heads, head_size))?.transpose(1, 2)?.contiguous()
        };
        in_full_precision(operands, |[q, k, v]| {
            let products =
                by_head(&q, queries, heads)?.matmul(&by_head(&k, keys, key_heads)?.t()?)?;
            let mut scores = (products * self.scale)?;
            if let Some(cap) = self.cap {
                scores = ((scores / cap)?.tanh()? * cap)?;
            }
            let like_scores = |values: Vec<f32>| {
                Tensor::from_vec(values, (batch, heads, queries, keys), q.device())?
                    .to_dtype(q.dtype())
            };
            let (hidden, kept) = masks(sizes, mask);
            let bias = bias.map(|bias| bias.to_dtype(q.dtype())).transpose()?;
            let scores =
                bias.iter().try_fold((scores + like_scores(hidden)?)?, |scores, bias| {
                    scores.broadcast_add(bias)
                })?;
            // The bounds give a query that sees nothing weights of zero, and change no other's.
            let largest = scores.max_keepdim(D::Minus1)?.maximum(f32::MIN)?.detach();
            let exponentials = scores.broadcast_sub(&largest)?.exp()?;
            let sums = exponentials.sum_keepdim(D::Minus1)?.maximum(0.5)?;
            let weights = (exponentials.broadcast_div(&sums)? * like_scores(kept)?)?;
            weights.matmul(&by_head(&v, keys, key_heads)?)?.transpose(1, 2)?.reshape(q.shape())
        })
    }
}

/// What is added to each score, and what each weight is multiplied by.
fn masks(sizes: &kernels::Attention, mask: &Mask) -> (Vec<f32>, Vec<f32>) {
    let &kernels::Attention { batch, queries, keys, heads, .. } = sizes;
    let len = batch * heads * queries * keys;
    let (mut hidden, mut kept) = (vec![f32::NEG_INFINITY; len], vec![1.; len]);
    for segment in sizes.segments(&mask.0) {
        for (head, query) in (0..heads * segment.queries).map(|at| (at % heads, at / heads)) {
            let row = (segment.sample * heads + head) * queries + segment.first_query + query;
            let factors = sizes.dropout.map(|mask| mask.factors_of(segment.row_of(head, query)));
            for key in segment.seen_by(query) {
                let at = row * keys + segment.first_key + key;
                (hidden[at], kept[at]) = (0., factors.map_or(1., |factor| factor(key)));
            }
        }
    }
    (hidden, kept)
}
