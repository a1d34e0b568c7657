//! A rank with no data for a call shadows the others: it makes the calls that they announce, with empty bodies.
//!
//! So it takes part in every gather and reduction, and needs to know nothing of the model's control flow.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::announce::{Intent, announce};
use super::engine::{Body, Engine, Replay};
use crate::autograd::{grad_enabled, zero_after};

impl Engine {
    /// Returns a loss of zero, whose backward shadows the others' backward.
    pub fn skip(self: &Arc<Self>, unit: usize) -> Result<Tensor> {
        self.ending_job_on_error(|| {
            let grad = grad_enabled();
            let mut token =
                self.shadow_call(announce(&self.plan, Intent::Skip { unit, grad }).wait()?)?;
            // If every rank skips the model, backward must still hand out what has accumulated.
            let outermost = self.state().calls.frames.is_empty();
            if outermost && token.is_none() {
                self.expire_gathered();
                if grad && self.trains(0) {
                    token = self.state().calls.root_token.clone();
                }
            }
            match token {
                Some(token) => zero_after(&token),
                None => Tensor::zeros((), DType::F32, &self.plan.mesh.all().device()),
            }
        })
    }

    /// Takes part in what the other ranks do, as a call with no inputs and no outputs. Returns its token, if any.
    fn shadow_call(self: &Arc<Self>, joint: Intent) -> Result<Option<Tensor>> {
        match joint {
            Intent::Enter { unit, grad, tracked } => {
                let recorded = grad && (self.trains(unit) || tracked);
                // This rank's experts still have to compute for the others' tokens.
                let (body, replay) = if self.plan.units[unit].experts.is_some() {
                    let (body, replay) = self.expert_bodies(unit, None);
                    self.announcing_leave(unit, body, Some(replay))
                } else {
                    let shadow = || -> Replay {
                        let engine = self.clone();
                        Box::new(move |_| engine.shadow_until_leave().map(|()| Vec::new()))
                    };
                    (shadow() as Body, Some(shadow()))
                };
                return Ok(self.forward(unit, recorded, Vec::new(), body, replay)?.1);
            }
            Intent::Skip { unit, grad: true } => self.state().audit.excuse(unit),
            _ => {}
        }
        Ok(None)
    }

    fn shadow_until_leave(self: &Arc<Self>) -> Result<()> {
        loop {
            match announce(&self.plan, Intent::Shadow).wait()? {
                Intent::Leave { .. } | Intent::Shadow => return Ok(()),
                joint => self.shadow_call(joint)?,
            };
        }
    }
}
