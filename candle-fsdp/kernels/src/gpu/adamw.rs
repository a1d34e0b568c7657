use super::launch::{Argument, Grid, Scalars, launch};
use super::{Result, Span, SpanMut};
use crate::{AdamWStep, Moments8};

pub fn adamw(
    step: AdamWStep,
    gradient: Span,
    weights: SpanMut,
    first: SpanMut,
    second: SpanMut,
) -> Result {
    let states = [weights, first, second].map(|state| SpanMut { add: false, ..state });
    assert!(states.iter().all(|state| state.span.len == gradient.len));
    let coefficients = step.coefficients().map(|x| x as f32);
    let mut arguments: Vec<&dyn Argument> = vec![&gradient];
    arguments.extend(states.iter().map(|state| state as &dyn Argument));
    arguments.extend(coefficients.iter().map(|x| x as &dyn Argument));
    // SAFETY: each span has an element for each of the grid's.
    unsafe { launch(gradient.gpu, "adamw", Grid::Elements(gradient.len), &[], &arguments) }
}

pub fn adamw_8bit(
    step: AdamWStep,
    first_index: u64,
    gradient: Span,
    weights: SpanMut,
    moments: SpanMut,
) -> Result {
    let (len, weights) = (gradient.len, SpanMut { add: false, ..weights });
    let blocks = len.div_ceil(Moments8::BLOCK);
    assert!(weights.span.len == len && moments.span.len == blocks * Moments8::WORDS);
    let (coefficients, salt) = (step.coefficients().map(|x| x as f32), step.salt(first_index));
    let moments = Scalars(moments);
    let mut arguments: Vec<&dyn Argument> = vec![&len, &salt, &gradient, &weights, &moments];
    arguments.extend(coefficients.iter().map(|x| x as &dyn Argument));
    let grid = Grid::Rows { count: blocks, width: Moments8::BLOCK };
    // SAFETY: the kernel stops at `len`, and `moments` has a block for each of the grid's rows.
    unsafe { launch(gradient.gpu, "adamw_8bit", grid, &[len], &arguments) }
}
