//! Operations with any number of inputs and outputs, inside candle's graph.
//!
//! candle's own custom ops take at most three inputs, keep them alive until the whole graph goes,
//! and add every gradient to a fresh tensor of zeros. A [`Node`] avoids all three. Its place in
//! candle's graph is an empty tensor, its *token*, which only fixes when its backward runs.
//! Gradients travel beside the graph, along an [`Edge`], and are summed in place.
//!
//! Between two nodes the edge joins their tokens directly, so the graph does not hold the tensor
//! that passed between them. Only where a node meets one of candle's own ops does a gradient enter
//! or leave candle's `GradStore`.

mod edge;
mod mode;
mod node;
mod ops;
mod saved;

pub(crate) use edge::{Edge, Registration, Switch, is_tracked};
pub use mode::{NoGrad, no_grad};
pub(crate) use mode::{grad_enabled, set_grad};
pub(crate) use node::{InputGrads, Node, record};
pub(crate) use ops::{fresh_token, grad_hook, token_after, zero_after};
pub(crate) use saved::{RecomputeFn, Saved};
