//! Attention of bf16 inputs on a matrix unit. The weights and the scores' gradients are rounded to bf16
//! before they are multiplied, as in PyTorch; the softmax and all sums are in f32.

mod backward;
mod forward;
mod tiles;

use self::backward::Backward;
use self::forward::Forward;
use super::{Head, Inputs, Method, Outputs, Segment};
use crate::cpu::bf16::{Machine, SIDE};

#[derive(Clone, Copy)]
pub(super) struct OnMatrixUnit<M>(pub M);

impl<M: Machine> Method for OnMatrixUnit<M> {
    fn attend(self, segment: &Segment, inputs: Inputs, head: Head) -> [Vec<f32>; 2] {
        self.0.run(Forward { segment, inputs, head })
    }

    fn differentiate(
        self,
        segment: &Segment,
        inputs: Inputs,
        head: Head,
        outputs: Outputs,
    ) -> [Vec<f32>; 4] {
        self.0.run(Backward { segment, inputs, head, outputs })
    }
}

/// Whether every query sees the first key and a run after it, with plain scores. Other segments are widened.
pub(super) fn takes(segment: &Segment) -> bool {
    let crate::Attention { cap, bias, dropout, window, .. } = segment.of;
    cap.is_none()
        && bias.is_none()
        && dropout.is_none()
        && window.is_none()
        && !segment.seen_by(0).is_empty()
}

impl Segment<'_> {
    /// How many strips of keys a strip of queries sees. It may count strips past the last key.
    #[inline(always)]
    fn strips_seen_by(&self, strip: usize) -> usize {
        self.seen_by(strip * SIDE + SIDE - 1).end.div_ceil(SIDE)
    }
}
