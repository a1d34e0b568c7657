//! Which pass of a model is running, on which thread, and inside which units.

use std::thread::ThreadId;

use candle_core::{Result, Tensor};

use crate::autograd::Switch;
use crate::error::refuse;
use crate::shard::sequence::Tokens;

/// The forward or the backward of an outermost call of a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    /// `recorded` says whether a backward will follow.
    Forward {
        unit: usize,
        recorded: bool,
    },
    Backward(usize),
}

/// A unit's body that is running.
pub(crate) struct Frame {
    pub unit: usize,
    /// The token of the last call that the body made. Each call depends on the one before, and the
    /// body's backward on the last, so backward visits every call, in reverse, on every rank:
    /// whether or not its outputs were used, and however candle walks the rest of the graph.
    pub last: Tensor,
    /// Whether this is a recomputation, whose calls stay gathered for their imminent backward.
    pub replaying: bool,
}

/// How a call has shared its tokens among the sequence group, and what it has done with them since.
#[derive(Clone, Copy)]
pub(crate) struct Split {
    pub tokens: Tokens,
    pub has_attended: bool,
    /// Whether the ranks have gathered or summed their results.
    pub is_joined: bool,
}

#[derive(Default)]
pub(crate) struct CallStack {
    /// The bodies that are running, outermost first.
    pub frames: Vec<Frame>,
    /// The token that every outermost call depends on, so that its backward runs last. A model with
    /// nothing to train has none.
    pub root_token: Option<Tensor>,
    /// How many outermost calls there have been.
    pub outermost_calls: usize,
    /// How many backward passes have come to the root token.
    pub finished_backwards: usize,
    /// Set from the first unit's backward until the root token's.
    pub backward_is_unfinished: bool,
    /// The split of the running forward pass or, during a recomputation, of the call that is run again.
    pub split: Option<Split>,
    /// Whether this network was called by another while that one's tokens were split.
    pub is_in_anothers_split: bool,
    pub is_in_a_tile: bool,
    /// Whether the model has ever split its tokens.
    pub has_split: bool,
    /// Whether the model has ever asked for tiles.
    pub has_tiled: bool,
    pass: Option<Pass>,
    /// On during the passes that give the weights gradients. The weights' edges share it.
    gradients_wanted: Switch,
    /// The thread that is in a pass.
    thread: Option<ThreadId>,
    panicked: bool,
}

impl CallStack {
    pub fn new(gradients_wanted: Switch) -> Self {
        Self { gradients_wanted, ..Self::default() }
    }

    pub fn pass(&self) -> Option<Pass> {
        self.pass
    }

    pub fn begin_pass(&mut self, pass: Pass, gradients_wanted: bool) {
        self.pass = Some(pass);
        self.gradients_wanted.set(gradients_wanted);
    }

    pub fn end_pass(&mut self) {
        (self.pass, self.split) = (None, None);
        self.gradients_wanted.set(false);
    }

    pub fn gradients_are_wanted(&self) -> bool {
        self.gradients_wanted.is_on()
    }

    /// Makes the running body's next call, and its backward, depend on `token`.
    pub fn chain(&mut self, token: Tensor) {
        if let Some(frame) = self.frames.last_mut() {
            frame.last = token;
        }
    }

    /// Claims the network for this thread, since another thread's calls would be taken as nested in this one's.
    /// Returns whether the claim is the outermost, which [`Self::release`] must end.
    pub fn claim(&mut self, network: &str) -> Result<bool> {
        let own = std::thread::current().id();
        if self.thread.is_some_and(|other| other != own) {
            refuse!(
                "`{network}` is called from one thread while another is in its forward or backward pass"
            );
        }
        if self.panicked {
            refuse!("an earlier pass of `{network}` panicked part of the way");
        }
        Ok(self.thread.replace(own).is_none())
    }

    pub fn release(&mut self) {
        self.thread = None;
        // A pass that a caught panic broke off would otherwise seem to be still running.
        self.panicked |= std::thread::panicking();
    }

    pub fn check_last_backward_finished(&self) -> Result<()> {
        if self.backward_is_unfinished {
            refuse!(
                "an earlier backward pass failed part of the way, so the gradients are incomplete"
            );
        }
        Ok(())
    }

    /// Ranks may have different numbers of tiles, so nothing in one may need the other ranks.
    pub fn check_outside_tiles(&self, what: &str) -> Result<()> {
        if self.is_in_a_tile {
            refuse!("{what} cannot run inside candle_fsdp::nn::in_tiles");
        }
        Ok(())
    }

    pub fn check_outside_calls(&self, what: &str) -> Result<()> {
        if self.pass.is_some() {
            refuse!("a model cannot {what} while one of its units is running");
        }
        Ok(())
    }
}
