//! An unsharded copy of a model.

use std::collections::BTreeMap;

use candle_core::{DType, Shape, Tensor, Var};
use candle_nn::{Init, VarBuilder};

use crate::comm::Group;
use crate::error::{Error, Result};
use crate::load::Drawn;
use crate::random::ForwardState;
use crate::shard::Sharded;

type Run<'a> = Box<dyn Fn(VarBuilder) -> candle_core::Result<Vec<Tensor>> + 'a>;

/// The full weights, and a way to run a plain model on them. That model is built afresh for each run,
/// since a run may change a cache or running statistics.
pub(super) struct UnshardedModel<'a> {
    pub all: Group,
    pub trainable: BTreeMap<String, Tensor>,
    fixed: BTreeMap<String, Tensor>,
    run: Run<'a>,
}

impl<'a> UnshardedModel<'a> {
    pub fn of<M>(
        model: &Sharded<M>,
        run: impl Fn(VarBuilder) -> candle_core::Result<Vec<Tensor>> + 'a,
    ) -> Result<Self> {
        let (mut trainable, mut fixed) = (BTreeMap::new(), BTreeMap::new());
        for param in model.params() {
            if param.is_new {
                return Err(Error::Invalid(format!(
                    "an unsharded model has no `{}`; check the model without its adapters",
                    param.name
                )));
            }
            let kind = if param.is_trainable() { &mut trainable } else { &mut fixed };
            kind.insert(param.name.clone(), param.gather()?);
        }
        for (name, buffer) in model.buffers() {
            fixed.insert(name.clone(), buffer.detach().copy()?);
        }
        Ok(Self { all: model.mesh().all().clone(), trainable, fixed, run: Box::new(run) })
    }

    /// The outputs with these values for the trainable weights.
    pub fn run(&self, trainable: &BTreeMap<String, Tensor>) -> Result<Vec<Tensor>> {
        let tensors = trainable.clone().into_iter().chain(self.fixed.clone()).collect();
        let vb = VarBuilder::from_tensors(tensors, DType::F32, &self.all.device());
        let outputs = ForwardState::current().during(|| (self.run)(vb));
        Ok(outputs
            .inspect_err(|error| self.all.abort(format!("in the unsharded model: {error}")))?)
    }

    /// The outputs, and the gradients of their [`probe`], averaged over the ranks.
    pub fn backward(&self) -> Result<(Vec<Tensor>, BTreeMap<String, Tensor>)> {
        let variable =
            |(name, whole): (&String, _)| Ok((name.clone(), Var::from_tensor(whole)?.into_inner()));
        let variables = self.trainable.iter().map(variable).collect::<Result<_>>()?;
        let outputs = self.run(&variables)?;
        let store = probe(&outputs)?.backward()?;
        let mean = |(name, variable): (String, Tensor)| {
            let own = store
                .get(&variable)
                .map_or_else(|| variable.zeros_like(), |own| Ok(own.detach()))?;
            Ok((name, (self.all.all_reduce(&own)? / self.all.size() as f64)?))
        };
        let gradients = variables.into_iter().map(mean).collect::<Result<_>>()?;
        Ok((outputs.iter().map(Tensor::detach).collect(), gradients))
    }
}

/// A loss that weighs every element of every output by a fixed random number, so that no errors cancel.
pub(super) fn probe(outputs: &[Tensor]) -> Result<Tensor> {
    let term = |(at, output): (usize, &Tensor)| {
        let weights =
            gaussian(at as u64, "the probe", output.shape())?.to_device(output.device())?;
        (output.to_dtype(DType::F32)? * weights)?.to_dtype(DType::F64)?.sum_all()
    };
    let terms = outputs.iter().enumerate().map(term).collect::<candle_core::Result<Vec<_>>>()?;
    if terms.is_empty() {
        return Err(Error::Invalid("the forward pass that is checked returns no floats".into()));
    }
    Ok(Tensor::stack(&terms, 0)?.sum_all()?)
}

pub(super) fn gaussian(seed: u64, name: &str, shape: &Shape) -> candle_core::Result<Tensor> {
    Drawn::new(seed, name, shape, Init::Randn { mean: 0., stdev: 1. })?.whole(shape)
}
