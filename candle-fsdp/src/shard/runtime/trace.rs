//! The graph inside one call of a unit, cut off from its caller's.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use super::audit::Reach;
use super::plan::ModelPlan;
use super::store::ParamStore;
use super::unused_rows::{UnusedShare, unused_shares};
use crate::autograd::{Edge, RecomputeFn, is_tracked, zero_after};
use crate::error::refuse;
use crate::memory::{Accumulator, Buffer};

/// The graph of a body that has run.
pub(crate) struct Trace {
    /// For each input that needs a gradient, where that is summed.
    inputs: Vec<Option<Arc<Accumulator>>>,
    outputs: Vec<Option<Edge>>,
    last_call: Tensor,
    pub reach: Reach,
    /// Whether an output depends on a weight that trains.
    pub uses_variables: bool,
    /// The watched frozen weights that an output depends on.
    pub watched: Vec<usize>,
    /// For each activation that was split, the share that leads to no output. Only a unit's first graph has these.
    pub unused: Vec<UnusedShare>,
}

/// Whether an input needs a gradient and, if it does, how it can be made again.
#[derive(Clone)]
pub(crate) enum Tracked {
    No,
    Yes(Option<RecomputeFn>),
}

impl Tracked {
    pub fn of(input: &Tensor) -> Self {
        if is_tracked(input) { Self::Yes(Edge::recompute_fn_of(input)) } else { Self::No }
    }
}

/// A trace whose body is running.
pub(crate) struct Tracer {
    /// For each input that needs a gradient, the id of its token and where that gradient is summed.
    inputs: Vec<Option<(TensorId, Arc<Accumulator>)>>,
    first_token: Tensor,
}

impl Tracer {
    /// Replaces the `tracked` inputs with copies, since a tensor cannot share memory with another while having
    /// a graph of its own. The caller's graph does not hold the originals, so no memory is doubled for long.
    pub fn start(plan: &ModelPlan, inputs: &mut [Tensor], tracked: &[Tracked]) -> Result<Self> {
        let mut entries = Vec::new();
        for (input, tracked) in inputs.iter_mut().zip(tracked) {
            entries.push(if let Tracked::Yes(recompute_fn) = tracked {
                let token = plan.fresh_token()?;
                let (copy, sum) =
                    Edge::hang(&token, Buffer::copy_of(input)?, input.shape().clone())?;
                if let Some(recompute_fn) = recompute_fn {
                    Edge::set_recompute_fn(&copy, recompute_fn.clone());
                }
                *input = copy;
                Some((token.id(), sum))
            } else {
                None
            });
        }
        Ok(Self { inputs: entries, first_token: plan.fresh_token()? })
    }

    /// The token that the body's first call is to depend on.
    pub fn first_token(&self) -> Tensor {
        self.first_token.clone()
    }

    /// Walks the graph behind the `outputs` of the unit `name`, and refuses one that would lose a gradient.
    pub fn finish(
        self,
        name: &str,
        store: &ParamStore,
        outputs: &[Tensor],
        last_call: Tensor,
        is_first: bool,
    ) -> Result<Trace> {
        let outputs = outputs.iter().map(Edge::to).collect::<Result<Vec<_>>>()?;
        let root = join(outputs.iter().flatten(), &last_call)?;
        let nodes = root.sorted_nodes();
        let mut leaves: HashSet<TensorId> =
            nodes.iter().filter(|node| node.is_variable()).map(|node| node.id()).collect();
        let unused = if is_first { unused_shares(&nodes) } else { Vec::new() };
        let reach = Reach::of(
            self.inputs.iter().map(|input| input.as_ref().map(|(token, _)| leaves.remove(token))),
        );
        if leaves.iter().any(|leaf| *leaf != self.first_token.id() && !store.contains(leaf)) {
            refuse!(
                "unit `{name}` uses a tensor that needs a gradient but is neither its input nor a weight of this \
                 model, so that gradient would be lost; pass the tensor as an input, or detach it"
            );
        }
        let weights = || leaves.iter().filter_map(|leaf| store.param_of(leaf));
        let uses_variables = weights().any(|at| store.params[at].is_trainable())
            || store.ignored.iter().any(|(var, _)| leaves.contains(&var.id()));
        let watched = weights().filter(|at| store.params[*at].is_watched).collect();
        let inputs = self.inputs.into_iter().map(|input| input.map(|(_, sum)| sum)).collect();
        Ok(Trace { inputs, outputs, last_call, reach, uses_variables, watched, unused })
    }
}

/// A token that depends on all the `edges` and on `last_call`.
fn join<'a>(edges: impl Iterator<Item = &'a Edge>, last_call: &'a Tensor) -> Result<Tensor> {
    Tensor::cat(&edges.map(|edge| &edge.token).chain([last_call]).collect::<Vec<_>>(), 0)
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
