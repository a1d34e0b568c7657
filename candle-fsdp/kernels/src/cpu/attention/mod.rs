//! Attention in cache-sized tiles: the whole matrix of scores never exists.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod head;
mod scores;
#[cfg(test)]
mod tests;
mod widened;

use self::head::Head;
use self::widened::Widened;
use super::{Isa, Target, Values, math, parallel};
use crate::{Attention, Mask, Segment};

#[derive(Clone, Copy)]
struct Inputs<'a> {
    q: Values<'a>,
    k: Values<'a>,
    v: Values<'a>,
    bias: Values<'a>,
}

/// What the forward pass saved, with the gradient of its output.
#[derive(Clone, Copy)]
struct Outputs<'a> {
    y: Values<'a>,
    log_sums: &'a [f32],
    dy: Values<'a>,
    wants_d_bias: bool,
}

/// A way to compute one head of a segment. Results are contiguous rows.
trait Method: Copy + Sync {
    /// Returns the output, and the log of each softmax's denominator.
    fn attend(self, segment: &Segment, inputs: Inputs, head: Head) -> [Vec<f32>; 2];

    /// The gradients of the four inputs. Each tile of weights is computed again, from this head's `log_sums`.
    fn differentiate(
        self,
        segment: &Segment,
        inputs: Inputs,
        head: Head,
        outputs: Outputs,
    ) -> [Vec<f32>; 4];
}

#[allow(clippy::too_many_arguments)]
pub fn attention(
    sizes: &Attention,
    mask: &Mask,
    q: Values,
    k: Values,
    v: Values,
    bias: Values,
    y: Target,
    log_sums: Target,
) {
    let (isa, inputs, segments) = (Isa::current(), Inputs { q, k, v, bias }, sizes.segments(mask));
    #[cfg(target_arch = "x86_64")]
    if super::bf16::takes(isa, &[q, k, v]) && segments.iter().all(bf16::takes) {
        return forward(bf16::OnMatrixUnit(isa), &segments, inputs, y, log_sums);
    }
    forward(Widened(isa), &segments, inputs, y, log_sums);
}

#[allow(clippy::too_many_arguments)]
pub fn attention_backward(
    sizes: &Attention,
    mask: &Mask,
    q: Values,
    k: Values,
    v: Values,
    bias: Values,
    y: Values,
    log_sums: Values,
    dy: Values,
    dq: Target,
    mut dk: Target,
    mut dv: Target,
    d_bias: Target,
) {
    let (isa, inputs, segments) = (Isa::current(), Inputs { q, k, v, bias }, sizes.segments(mask));
    let outputs = Outputs { y, log_sums: &log_sums.floats(), dy, wants_d_bias: !d_bias.is_empty() };
    // Keys that are in no segment get zeros.
    if segments.iter().map(|segment| segment.keys).sum::<usize>() < sizes.batch * sizes.keys {
        dk.start_adding();
        dv.start_adding();
    }
    let gradients = [dq, dk, dv, d_bias];
    #[cfg(target_arch = "x86_64")]
    if super::bf16::takes(isa, &[q, k, v, dy]) && segments.iter().all(bf16::takes) {
        return backward(bf16::OnMatrixUnit(isa), &segments, inputs, outputs, gradients);
    }
    backward(Widened(isa), &segments, inputs, outputs, gradients);
}

fn forward(
    method: impl Method,
    segments: &[Segment],
    inputs: Inputs,
    mut out: Target,
    mut log_sums: Target,
) {
    for wave in head::waves(segments) {
        let attend = |(segment, head)| (head, method.attend(segment, inputs, head));
        for (head, [rows, logs]) in parallel::map(wave, attend) {
            head.scatter(&rows, &mut out);
            log_sums.take_front(logs.len()).write(0, &logs);
        }
    }
}

fn backward(
    method: impl Method,
    segments: &[Segment],
    inputs: Inputs,
    outputs: Outputs,
    [mut out_q, mut out_k, mut out_v, mut out_bias]: [Target; 4],
) {
    out_bias.start_adding();
    let (mut dk_of_group, mut dv_of_group) = (Vec::new(), Vec::new());
    for wave in head::waves(segments) {
        let results = parallel::map(wave, |(segment, head)| {
            let log_sums = &outputs.log_sums[segment.row_of(head.index, 0)..][..segment.queries];
            let outputs = Outputs { log_sums, ..outputs };
            (segment, head, method.differentiate(segment, inputs, head, outputs))
        });
        for (segment, head, [dq, dk, dv, d_bias]) in results {
            head.scatter(&dq, &mut out_q);
            for (query, row) in d_bias.chunks_exact(segment.keys).enumerate() {
                out_bias.write(segment.bias_of(head.index, query), row);
            }
            let group = segment.of.heads / segment.of.key_heads;
            if head.index % group == 0 {
                (dk_of_group, dv_of_group) = (dk, dv);
            } else {
                math::add_to(&mut dk_of_group, &dk);
                math::add_to(&mut dv_of_group, &dv);
            }
            if head.index % group == group - 1 {
                segment.key_head(head).scatter(&dk_of_group, &mut out_k);
                segment.key_head(head).scatter(&dv_of_group, &mut out_v);
            }
        }
    }
}

impl Outputs<'_> {
    /// The mean of each query's weight gradients under its weights, which is the dot product of y and dy.
    fn means(self, segment: &Segment, head: Head) -> Vec<f32> {
        let (y, dy) = (head.matrix(self.y), head.matrix(self.dy));
        let [mut y_row, mut dy_row] = [(); 2].map(|()| vec![0.; segment.of.head_size]);
        let mut means = vec![0.; segment.queries];
        super::isa::vectorized(
            #[inline(always)]
            || {
                for (query, mean) in means.iter_mut().enumerate() {
                    *mean =
                        math::dot(y.load_row(query, &mut y_row), dy.load_row(query, &mut dy_row));
                }
            },
        );
        means
    }
}
