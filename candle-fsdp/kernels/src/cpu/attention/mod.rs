//! Attention in cache-sized tiles: the whole matrix of scores never exists.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod head;
#[cfg(test)]
mod tests;
mod widened;

use self::head::Head;
use self::widened::Widened;
use super::{Isa, Target, Values, math, parallel};
use crate::Attention;

#[derive(Clone, Copy)]
struct Inputs<'a> {
    q: Values<'a>,
    k: Values<'a>,
    v: Values<'a>,
}

/// What the forward pass saved, with the gradient of its output.
#[derive(Clone, Copy)]
struct Outputs<'a> {
    y: Values<'a>,
    log_sums: &'a [f32],
    dy: Values<'a>,
}

/// A way to compute one head. Results are contiguous rows.
trait Method: Copy + Sync {
    /// Returns the output, and the log of each softmax's denominator.
    fn attend(self, attention: &Attention, inputs: Inputs, head: Head) -> [Vec<f32>; 2];

    /// The gradients of the three inputs. Each tile of weights is computed again, from this head's `log_sums`.
    fn differentiate(
        self,
        attention: &Attention,
        inputs: Inputs,
        head: Head,
        outputs: Outputs,
    ) -> [Vec<f32>; 3];
}

pub fn attention(
    sizes: &Attention,
    key_lengths: &[usize],
    q: Values,
    k: Values,
    v: Values,
    y: Target,
    log_sums: Target,
) {
    let (isa, inputs) = (Isa::current(), Inputs { q, k, v });
    #[cfg(target_arch = "x86_64")]
    if super::bf16::takes(isa, &[q, k, v]) {
        return forward(bf16::OnMatrixUnit(isa), sizes, key_lengths, inputs, y, log_sums);
    }
    forward(Widened(isa), sizes, key_lengths, inputs, y, log_sums);
}

#[allow(clippy::too_many_arguments)]
pub fn attention_backward(
    sizes: &Attention,
    key_lengths: &[usize],
    q: Values,
    k: Values,
    v: Values,
    y: Values,
    log_sums: Values,
    dy: Values,
    dq: Target,
    dk: Target,
    dv: Target,
) {
    let (isa, inputs) = (Isa::current(), Inputs { q, k, v });
    let outputs = Outputs { y, log_sums: &log_sums.floats(), dy };
    #[cfg(target_arch = "x86_64")]
    if super::bf16::takes(isa, &[q, k, v, dy]) {
        return backward(
            bf16::OnMatrixUnit(isa),
            sizes,
            key_lengths,
            inputs,
            outputs,
            [dq, dk, dv],
        );
    }
    backward(Widened(isa), sizes, key_lengths, inputs, outputs, [dq, dk, dv]);
}

fn forward(
    method: impl Method,
    attention: &Attention,
    key_lengths: &[usize],
    inputs: Inputs,
    mut out: Target,
    mut log_sums: Target,
) {
    for wave in attention.waves() {
        let heads = wave.map(|flat| attention.query_head(flat));
        let attend = |head: Head| {
            (head, method.attend(&attention.for_sample(head.sample, key_lengths), inputs, head))
        };
        for (head, [rows, logs]) in parallel::map(heads, attend) {
            head.scatter(&rows, &mut out);
            log_sums.take_front(logs.len()).write(0, &logs);
        }
    }
}

fn backward(
    method: impl Method,
    attention: &Attention,
    key_lengths: &[usize],
    inputs: Inputs,
    outputs: Outputs,
    [mut out_q, mut out_k, mut out_v]: [Target; 3],
) {
    if attention.queries == 0 {
        out_k.start_adding();
        out_v.start_adding();
    }
    let group = attention.heads / attention.key_heads;
    let (mut dk_of_group, mut dv_of_group) = (Vec::new(), Vec::new());
    for wave in attention.waves() {
        let results = parallel::map(wave, |flat| {
            let head = attention.query_head(flat);
            let log_sums = &outputs.log_sums[flat * attention.queries..][..attention.queries];
            let attention = &attention.for_sample(head.sample, key_lengths);
            (head, method.differentiate(attention, inputs, head, Outputs { log_sums, ..outputs }))
        });
        for (head, [dq, dk, dv]) in results {
            head.scatter(&dq, &mut out_q);
            if head.index % group == 0 {
                (dk_of_group, dv_of_group) = (dk, dv);
            } else {
                math::add_to(&mut dk_of_group, &dk);
                math::add_to(&mut dv_of_group, &dv);
            }
            if head.index % group == group - 1 {
                attention.key_head(head).scatter(&dk_of_group, &mut out_k);
                attention.key_head(head).scatter(&dv_of_group, &mut out_v);
            }
        }
    }
}

impl Outputs<'_> {
    /// The mean of each query's weight gradients under its weights, which is the dot product of y and dy.
    fn means(self, attention: &Attention, head: Head) -> Vec<f32> {
        let (y, dy) = (head.matrix(self.y), head.matrix(self.dy));
        let [mut y_row, mut dy_row] = [(); 2].map(|()| vec![0.; attention.head_size]);
        let mut means = vec![0.; attention.queries];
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
