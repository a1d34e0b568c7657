//! What cuDNN is asked for. Each distinct graph needs a plan, which takes seconds to compile.

use crate::{Attention, Float};

/// The shortest length that text is padded to.
const LEAST_BUCKET: usize = 128;
/// A deterministic backward keeps every score's gradient. Past this many bytes it takes one key head in
/// each call.
const MAX_SCORE_BYTES: usize = 1 << 30;
/// The other backward sums the queries' gradient in f32. Past this many bytes it takes some heads in each call.
const MAX_SUM_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    /// The backward pass, which adds up the queries' gradient in any order.
    Backward,
    DeterministicBackward,
}

impl Pass {
    pub(super) fn backward_of(sizes: &Attention) -> Self {
        if sizes.deterministic { Self::DeterministicBackward } else { Self::Backward }
    }
}

/// A tensor of a graph that is not virtual. Its number is its id in cuDNN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Q = 1,
    K,
    V,
    O,
    /// The log of each softmax's denominator.
    Stats,
    GradO,
    GradQ,
    GradK,
    GradV,
    /// Scratch for the dot product of each row of the output with its gradient.
    Delta,
    /// Scratch in which the queries' gradient is summed, in f32.
    GradQSum,
    /// For each sample, as i32, how many tokens are not padding.
    QueryLengths,
    KeyLengths,
    /// One i64 each, from which dropout's mask is drawn.
    Seed,
    Offset,
}

/// One pass of attention on `[batch, tokens, heads, head size]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionGraph {
    pub pass: Pass,
    pub float: Float,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    /// How many calls share the heads of a sample. Memory has that many times the graph's heads.
    pub head_splits: usize,
    pub causal: bool,
    pub window: Option<usize>,
    /// Whether the graph reads each sample's lengths.
    pub padded: bool,
    /// The bits of the cap on the scores.
    pub cap: Option<u32>,
    /// Dropout's probability, in 2^32 parts.
    pub dropout: Option<u32>,
}

impl AttentionGraph {
    /// Text comes in every length, so it is padded to one of a few lengths. Video clips come in few sizes
    /// anyway.
    pub fn new(pass: Pass, float: Float, sizes: &Attention, has_key_lengths: bool) -> Self {
        let &Attention { batch, heads, key_heads, head_size, causal, .. } = sizes;
        let is_text = if causal { sizes.queries == sizes.keys } else { has_key_lengths };
        let [queries, keys] =
            [sizes.queries, sizes.keys].map(|len| if is_text { bucket(len) } else { len });
        let padded = has_key_lengths || [queries, keys] != [sizes.queries, sizes.keys];
        let whole = Self {
            pass,
            float,
            batch,
            queries,
            keys,
            heads,
            key_heads,
            head_size,
            head_splits: 1,
            causal,
            window: sizes.window.filter(|window| *window < sizes.queries.max(sizes.keys)),
            padded,
            cap: sizes.cap.map(f32::to_bits),
            dropout: sizes.dropout.map(|mask| mask.threshold),
        };
        // cuDNN draws a mask by the graph's sizes, so both passes must have the same.
        if whole.dropout.is_some() {
            return whole;
        }
        let split = |head_splits| Self {
            batch: 1,
            heads: heads / head_splits,
            key_heads: key_heads / head_splits,
            head_splits,
            ..whole
        };
        if whole.score_bytes() > MAX_SCORE_BYTES {
            return split(key_heads);
        }
        let splits = (1..=key_heads).filter(|splits| key_heads.is_multiple_of(*splits)).map(split);
        let mut from_the_largest = [whole].into_iter().chain(splits);
        from_the_largest
            .find(|graph| graph.sum_bytes() <= MAX_SUM_BYTES)
            .unwrap_or_else(|| split(key_heads))
    }

    /// Refuses a graph that cuDNN may get wrong. cuDNN's own checks let through more than it computes
    /// correctly.
    pub(in crate::gpu) fn admit(&self, capability: u32) -> Result<(), String> {
        let most = if capability == 90 { 256 } else { 128 };
        Err(match *self {
            Self { float: Float::F32, .. } => "cuDNN fuses it only in bf16 and f16".into(),
            _ if capability < 80 => format!("cuDNN needs sm_80 or later, not sm_{capability}"),
            Self { head_size, .. } if !head_size.is_multiple_of(8) || head_size > most => format!(
                "cuDNN needs a head size that is a multiple of 8 up to {most}, not {head_size}"
            ),
            Self { keys: 1, .. } => "cuDNN needs more than one key".into(),
            Self { causal: true, padded: true, queries, keys, .. } if queries != keys => {
                "cuDNN aligns a causal mask with padded keys differently".into()
            }
            Self { window: Some(_), causal, queries, keys, .. } if !causal || queries != keys => {
                "cuDNN has a window only in causal self-attention".into()
            }
            // For sm_80, cuDNN 9.20 plans such a backward pass, and leaves the tanh out of its kernel.
            Self { cap: Some(_), .. } if capability != 90 => {
                format!("cuDNN has a cap only on sm_90, not sm_{capability}")
            }
            // The kernels for these compare 16 random bits. Some others round the probability to sixteenths.
            Self { dropout: Some(_), .. } if capability > 90 => {
                format!(
                    "cuDNN's dropout is known to be exact only up to sm_90, not on sm_{capability}"
                )
            }
            Self { dropout: Some(_), causal: true, queries, keys, .. } if queries != keys => {
                "cuDNN has causal dropout only in self-attention".into()
            }
            Self { dropout: Some(_), .. } if self.score_bytes() > MAX_SCORE_BYTES => {
                "a deterministic backward with dropout would keep over 1 GiB of scores".into()
            }
            _ => return Ok(()),
        })
    }

    /// The probability that dropout keeps a weight.
    pub fn kept_share(&self) -> f64 {
        1. - f64::from(self.dropout.unwrap_or(0)) / 2f64.powi(32)
    }

    /// About the bytes of workspace that cuDNN asks for, for a rehearsal.
    pub fn expected_workspace(&self) -> usize {
        // The gradients of grouped keys and values are first made for each query head.
        let ungrouped =
            2 * self.batch * self.heads * self.keys * self.head_size * self.float.size();
        let is_grouped = self.pass != Pass::Forward && self.heads != self.key_heads;
        // An A100, unlike an H100, may sum the queries' gradient here. A plan does not know the card.
        self.score_bytes() + if is_grouped { ungrouped } else { 0 } + self.sum_bytes()
    }

    fn sum_bytes(&self) -> usize {
        let sums = self.batch * self.heads * self.queries * self.head_size;
        if self.pass == Pass::Backward { sums * Float::F32.size() } else { 0 }
    }

    fn score_bytes(&self) -> usize {
        let scores = self.batch * self.heads * self.queries * self.keys;
        if self.pass == Pass::DeterministicBackward { scores * self.float.size() } else { 0 }
    }
}

/// Rounds `len` up to one of four lengths for each doubling. The kernels skip the padding, so it costs only
/// the copies.
fn bucket(len: usize) -> usize {
    len.next_multiple_of((len.next_power_of_two() / 8).max(LEAST_BUCKET))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_cap_and_dropout_are_fused_only_where_cudnn_computes_them() {
        let sizes = Attention { queries: 8, keys: 8, head_size: 64, ..Attention::default() };
        let plain = AttentionGraph::new(Pass::Backward, Float::Bf16, &sizes, false);
        let admitted =
            |graph: AttentionGraph| [80, 89, 90, 100, 120].map(|sm| graph.admit(sm).is_ok());
        assert_eq!(admitted(plain), [true; 5]);
        assert_eq!(
            admitted(AttentionGraph { cap: Some(1), ..plain }),
            [false, false, true, false, false]
        );
        assert_eq!(
            admitted(AttentionGraph { dropout: Some(1), ..plain }),
            [true, true, true, false, false]
        );
    }

    #[test]
    fn text_needs_few_plans_and_little_padding() {
        let graph = |tokens, causal| {
            let sizes = Attention { queries: tokens, keys: tokens, causal, ..Attention::default() };
            AttentionGraph::new(Pass::Forward, Float::Bf16, &sizes, false)
        };
        let lengths: HashSet<_> = (1..=4096).map(|tokens| graph(tokens, true).keys).collect();
        assert_eq!(lengths.len(), 16);
        for tokens in 512..=4096 {
            assert!((tokens..=tokens * 5 / 4).contains(&graph(tokens, true).keys));
        }
        assert!(!graph(3072, true).padded && !graph(32_760, false).padded);
    }
}
