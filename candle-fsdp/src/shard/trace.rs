//! The graph inside one call of a unit, cut off from its caller's.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use super::call::{Body, Scope};
use super::engine::Engine;
use super::left_out::{Share, unused_shares};
use super::usage::Reach;
use crate::autograd::{Edge, RecomputeFn, is_tracked, zero_after};
use crate::error::refuse;
use crate::memory::{Accumulator, Buffer};

pub(super) struct Trace {
    inputs: Vec<Option<Arc<Accumulator>>>,
    outputs: Vec<Option<Edge>>,
    last_call: Tensor,
    pub reach: Reach,
    /// Whether an output depends on a weight that trains.
    pub uses_variables: bool,
    /// The watched frozen weights that an output depends on.
    pub watched: Vec<usize>,
    /// Until the unit's first backward: of each tensor that was split, the share that leads to no output.
    pub unused: Vec<Share>,
}

/// Whether an input needs a gradient and, if it does, how it can be made again.
#[derive(Clone)]
pub(super) enum Tracked {
    No,
    Yes(Option<RecomputeFn>),
}

impl Tracked {
    pub fn of(input: &Tensor) -> Self {
        if is_tracked(input) { Self::Yes(Edge::recompute_fn_of(input)) } else { Self::No }
    }
}

impl Engine {
    /// Runs `body` on copies of the `tracked` inputs. A tensor cannot share memory with another
    /// while having a graph of its own; but the caller's graph does not hold the original.
    pub fn trace(
        &self,
        unit: usize,
        mut inputs: Vec<Tensor>,
        tracked: &[Tracked],
        body: Body,
        replaying: bool,
    ) -> Result<(Vec<Tensor>, Trace)> {
        let mut entries = Vec::new();
        for (input, tracked) in inputs.iter_mut().zip(tracked) {
            entries.push(if let Tracked::Yes(recompute_fn) = tracked {
                let core = self.fresh_core()?;
                let (copy, sum) =
                    Edge::hang(&core, Buffer::copy_of(input)?, input.shape().clone())?;
                recompute_fn
                    .iter()
                    .for_each(|recompute_fn| Edge::set_recompute_fn(&copy, recompute_fn.clone()));
                *input = copy;
                Some((core.id(), sum))
            } else {
                None
            });
        }
        let start = self.fresh_core()?;
        let (outputs, scope) =
            self.in_scope(Scope { last: start.clone(), replaying }, || body(inputs))?;
        let edges = outputs.iter().map(Edge::to).collect::<Result<Vec<_>>>()?;

        let root = join(edges.iter().flatten(), &scope.last)?;
        let nodes = root.sorted_nodes();
        let mut leaves: HashSet<TensorId> =
            nodes.iter().filter(|node| node.is_variable()).map(|node| node.id()).collect();
        let is_new = !self.usage.lock().has_run_backward(unit);
        let unused = if is_new { unused_shares(&nodes) } else { Vec::new() };
        let reach = Reach::of(
            entries.iter().map(|entry| entry.as_ref().map(|(core, _)| leaves.remove(core))),
        );
        if leaves.iter().any(|leaf| {
            *leaf != start.id()
                && !self.param_by_id.contains_key(leaf)
                && !self.buffer_ids.contains(leaf)
        }) {
            refuse!(
                "unit `{}` uses a tensor that needs a gradient but is neither its input nor a weight of this \
                 model, so that gradient would be lost; pass the tensor as an input, or detach it",
                self.units[unit].name
            );
        }
        let weights = || leaves.iter().filter_map(|leaf| self.param_by_id.get(leaf).copied());
        let uses_variables = weights().any(|at| self.params[at].is_trainable())
            || self.ignored.iter().any(|(var, _)| leaves.contains(&var.id()));
        let watched = weights().filter(|at| self.params[*at].is_watched).collect();
        let inputs = entries.into_iter().map(|entry| entry.map(|(_, sum)| sum)).collect();
        Ok((
            outputs,
            Trace {
                inputs,
                outputs: edges,
                last_call: scope.last,
                reach,
                uses_variables,
                watched,
                unused,
            },
        ))
    }
}

fn join<'a>(edges: impl Iterator<Item = &'a Edge>, last_call: &'a Tensor) -> Result<Tensor> {
    Tensor::cat(&edges.map(|edge| &edge.core).chain([last_call]).collect::<Vec<_>>(), 0)
}

impl Trace {
    /// Returns the gradient of each input, and what candle's own ops left for the weights.
    pub fn backpropagate(
        self,
        gradients: Vec<Option<Buffer>>,
    ) -> Result<(Vec<Option<Buffer>>, GradStore)> {
        let mut seeded = Vec::new();
        for (edge, gradient) in self.outputs.into_iter().zip(gradients) {
            if let Some((edge, gradient)) = edge.zip(gradient) {
                edge.sum.add(gradient)?;
                seeded.push(edge);
            }
        }
        let store = zero_after(&join(seeded.iter(), &self.last_call)?)?.backward()?;
        Ok((
            self.inputs
                .iter()
                .map(|sum| sum.as_ref().map_or(Ok(None), |sum| sum.take()))
                .collect::<Result<_>>()?,
            store,
        ))
    }
}
