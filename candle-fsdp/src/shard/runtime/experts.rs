//! The body of a unit whose experts are split over ranks: send the rows, run this rank's experts, send back.

use std::sync::{Arc, Weak};

use candle_core::{Result, Tensor};

use super::engine::{Engine, Replay};
use crate::autograd::grad_enabled;
use crate::error::refuse;
use crate::random::ForwardState;
use crate::shard::experts::{Dispatch, Exchange};

impl Engine {
    /// The body and its replay. Without `counts` this rank has no rows, and the body has no input or output.
    pub fn expert_bodies(
        self: &Arc<Self>,
        unit: usize,
        counts: Option<Arc<[usize]>>,
    ) -> (Replay, Replay) {
        let (engine, state) = (self.clone(), ForwardState::current());
        let body = move |mut inputs: Vec<Tensor>| {
            let output = engine.run_experts(unit, inputs.pop().zip(counts.as_deref()))?;
            Ok(counts.map(|_| output).into_iter().collect())
        };
        (Box::new(body.clone()), Box::new(move |inputs| state.during(|| body(inputs))))
    }

    fn run_experts(&self, unit: usize, own: Option<(Tensor, &[usize])>) -> Result<Tensor> {
        let Some(experts) = self.plan.units[unit].experts.as_ref().and_then(Weak::upgrade) else {
            refuse!("its experts have been dropped");
        };
        let name = format!("the tokens of {}", self.plan.unit_name(unit));
        let Dispatch { rows, exchange, counts } = Dispatch::new(&self.plan.mesh, name, own)?;
        let rows = self.exchange_in_order(&exchange, &rows)?;
        let results = experts.forward(&rows, &counts)?;
        if results.rank() != 2 || results.dim(0)? != rows.dim(0)? {
            refuse!("its experts turned rows of {:?} into {:?}", rows.shape(), results.shape());
        }
        self.exchange_in_order(&exchange.reversed(), &results)
    }

    /// An exchange is chained to what came before it, as a unit's call is. So every rank runs its backward, and in turn.
    fn exchange_in_order(&self, exchange: &Exchange, rows: &Tensor) -> Result<Tensor> {
        let earlier = self.state().calls.frames.last().map(|frame| frame.last.clone());
        let (arrived, token) = exchange.run(rows, earlier.filter(|_| grad_enabled()))?;
        if let Some(token) = token {
            self.state().calls.chain(token);
        }
        Ok(arrived)
    }
}
