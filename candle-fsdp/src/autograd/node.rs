//! An operation with a backward of our own.

use std::sync::Arc;

use candle_core::{Result, Shape, Tensor};
use candle_fsdp_kernels::Input;
use parking_lot::Mutex;

use super::ops::token_after;
use super::{Edge, grad_enabled};
use crate::error::refuse;
use crate::memory::{Accumulator, Buffer, Place, Term};

type Backward = Box<dyn FnOnce() -> Result<()> + Send>;

/// An operation being recorded: give it its outputs, then its backward.
pub(crate) struct Node {
    token: Option<Tensor>,
    input_grads: InputGrads,
    outputs: Vec<Arc<Accumulator>>,
    backward: Arc<Mutex<Option<Backward>>>,
}

/// Where the gradients of a node's inputs go, by position.
pub(crate) struct InputGrads {
    place: Place,
    /// For each input, the sum if it needs a gradient, and its length.
    sums: Vec<(Option<Arc<Accumulator>>, usize)>,
}

impl Node {
    /// A node that depends on `inputs`, and whose backward runs before that of the token `earlier`.
    /// It records nothing if there is no `earlier`, and gradients are off or no input needs one.
    pub fn new<'a>(
        inputs: impl IntoIterator<Item = &'a Tensor>,
        earlier: Option<Tensor>,
    ) -> Result<Self> {
        let (mut tokens, mut sums) = (Vec::new(), Vec::new());
        for input in inputs {
            let edge = if grad_enabled() { Edge::to(input)? } else { None };
            let (token, sum) = edge.map(|edge| (edge.token, edge.sum)).unzip();
            tokens.extend(token);
            sums.push((sum, input.elem_count()));
        }
        // `earlier` goes last, so that candle comes to it before the inputs' makers: one network's backward then ends before
        // that of the network that fed it begins, as it does on a rank that skips both.
        tokens.extend(earlier);
        let backward = Arc::new(Mutex::new(None::<Backward>));
        let pending = backward.clone();
        let run = move || {
            let Some(backward) = pending.lock().take() else {
                refuse!(
                    "backward has already run through this part of the graph and freed what it needed; \
                     run the forward pass again, or add the losses and call backward once"
                );
            };
            backward()
        };
        let token = (!tokens.is_empty()).then(|| token_after(&tokens, run)).transpose()?;
        let place = token.as_ref().map_or(Ok(Place::Cpu), |token| Place::of(token.device()))?;
        Ok(Self { token, input_grads: InputGrads { place, sums }, outputs: Vec::new(), backward })
    }

    /// `None` if the node records nothing.
    pub fn token(&self) -> Option<&Tensor> {
        self.token.as_ref()
    }

    pub fn input_grads(&self) -> &InputGrads {
        &self.input_grads
    }

    pub fn output(&mut self, values: Buffer, shape: impl Into<Shape>) -> Result<Tensor> {
        let Some(token) = &self.token else { return Ok(values.into_tensor(shape)) };
        let (tensor, sum) = Edge::hang(token, values, shape.into())?;
        self.outputs.push(sum);
        Ok(tensor)
    }

    /// `backward` gets each output's gradient, if it has one. It runs once and is then dropped, with
    /// all that it saved. It must save tensors detached, or they would keep their graph alive.
    pub fn on_backward(
        self,
        backward: impl FnOnce(Vec<Option<Buffer>>, &InputGrads) -> Result<()> + Send + 'static,
    ) {
        let Self { input_grads, outputs, .. } = self;
        let run = move || {
            backward(outputs.iter().map(|sum| sum.take()).collect::<Result<_>>()?, &input_grads)
        };
        *self.backward.lock() = Some(Box::new(run));
    }

    /// [`Self::on_backward`] for a node of one output, which has nothing to do without a gradient.
    pub fn on_gradient(
        self,
        backward: impl FnOnce(Buffer, &InputGrads) -> Result<()> + Send + 'static,
    ) {
        self.on_backward(|mut gradients, input_grads| {
            gradients.pop().flatten().map_or(Ok(()), |dy| backward(dy, input_grads))
        });
    }
}

/// Records a node of one output in one call.
pub(crate) fn record<'a>(
    inputs: impl IntoIterator<Item = &'a Tensor>,
    output: Buffer,
    shape: impl Into<Shape>,
    backward: impl FnOnce(Buffer, &InputGrads) -> Result<()> + Send + 'static,
) -> Result<Tensor> {
    let mut node = Node::new(inputs, None)?;
    let output = node.output(output, shape)?;
    node.on_gradient(backward);
    Ok(output)
}

impl InputGrads {
    fn sum(&self, input: usize) -> Option<&Accumulator> {
        self.sums.get(input)?.0.as_deref()
    }

    pub fn wants(&self, input: usize) -> bool {
        self.sum(input).is_some()
    }

    /// Where a kernel is to write an input's gradient, wanted or not.
    pub fn term(&self, input: usize) -> Result<Term<'_>> {
        self.sum(input)
            .map_or_else(|| Term::discarded(&self.place, self.sums[input].1), Accumulator::term)
    }

    pub fn add(&self, input: usize, gradient: Buffer) -> Result<()> {
        self.sum(input).map_or(Ok(()), |sum| sum.add(gradient))
    }

    pub fn add_copy(&self, input: usize, gradient: Input) -> Result<()> {
        self.sum(input).map_or(Ok(()), |sum| sum.add_copy(gradient))
    }
}
