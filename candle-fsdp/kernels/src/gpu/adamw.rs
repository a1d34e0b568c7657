use super::launch::{Argument, Grid, launch};
use super::{Result, Span, SpanMut};
use crate::AdamWStep;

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
