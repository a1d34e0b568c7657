//! What the engine does for sequence parallelism: it knows how the running call has split its tokens, and
//! orders the exchanges.

use candle_core::{Result, Tensor};

use super::engine::Engine;
use crate::autograd::{Node, grad_enabled};
use crate::error::refuse;
use crate::memory::{Buffer, float_of};
use crate::shard::sequence::Regroup;

/// Which way an exchange goes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Towards {
    Heads,
    Tokens,
}

impl Engine {
    /// An exchange is chained to what came before it, as a unit's call is. So every rank runs its backward, and
    /// in turn, even one that has no token, no head or no gradient for it.
    pub fn regroup(&self, regroup: Regroup, towards: Towards, x: &Tensor) -> Result<Tensor> {
        self.state().calls.check_outside_tiles("attention over a split sample")?;
        let earlier = self.state().calls.frames.last().map(|frame| frame.last.clone());
        let mut node = Node::new([x], earlier.filter(|_| grad_enabled()))?;
        let (float, values) = (float_of(x.dtype())?, x.detach().contiguous()?);
        let (moved, shape) = match towards {
            Towards::Heads => (regroup.to_heads(values)?, regroup.by_head()),
            Towards::Tokens => (regroup.to_tokens(values)?, regroup.by_token()),
        };
        // A reshape would keep its input for the backward pass, so the result has its final shape at once.
        let dims = match x.rank() {
            4 => shape.to_vec(),
            _ => vec![shape[0], shape[1], shape[2] * shape[3]],
        };
        let output = node.output(moved, dims.clone())?;
        node.token().into_iter().for_each(|token| self.state().calls.chain(token.clone()));
        node.on_backward(move |mut gradients, input_grads| {
            let (place, len) = (regroup.group.place(), dims.iter().product());
            let zeros = || Buffer::filled(place, float, len, candle_fsdp_kernels::clear);
            let gradient = gradients.pop().flatten().map_or_else(zeros, Ok)?.into_tensor(len);
            input_grads.add(
                0,
                match towards {
                    Towards::Heads => regroup.to_tokens(gradient)?,
                    Towards::Tokens => regroup.to_heads(gradient)?,
                },
            )
        });
        Ok(output)
    }

    /// Refuses an outermost call that split its tokens, and so would be wrong, unless the ranks met again.
    pub(super) fn check_split(&self) -> Result<()> {
        let split = self.state().calls.split;
        let Some(split) = split else { return Ok(()) };
        if !split.has_attended {
            refuse!(
                "`{}` split its tokens but ran no candle_fsdp::nn::Attention on them, so each rank saw only \
                 its own",
                self.plan.name
            );
        }
        if !split.is_joined {
            refuse!(
                "`{}` split its tokens, so it must pass its result through TokenSplit::gather or \
                 TokenSplit::sum; each rank has only a part",
                self.plan.name
            );
        }
        Ok(())
    }

    /// Refuses settings that the model's calls so far have ignored.
    pub fn check_settings_are_used(&self) -> Result<()> {
        let (calls, name) = (&self.state().calls, &self.plan.name);
        if self.plan.mesh.sequence_group().size() > 1 && !calls.has_split {
            refuse!(
                "sequence parallelism is on, but `{name}` does not split its tokens with \
                 candle_fsdp::nn::TokenSplit"
            );
        }
        if self.plan.token_tiles.is_some() && !calls.has_tiled {
            refuse!("token tiles are on, but `{name}` runs nothing in candle_fsdp::nn::in_tiles");
        }
        Ok(())
    }
}
