//! The random numbers of layers, which a checkpointed unit must draw a second time.

use std::cell::Cell;

use serde::{Deserialize, Serialize};

thread_local! {
    static STATE: Cell<RandomState> = const { Cell::new(RandomState::new(0)) };
    /// The rank is not part of the state, so that ranks given one state still draw different numbers.
    static RANK: Cell<usize> = const { Cell::new(0) };
}

/// All that decides the next masks of [`crate::nn::Dropout`] on this thread, besides its rank.
///
/// A thread starts with the seed 0, and every mask moves it on. To resume a run exactly, either save
/// [`current`](Self::current) on each rank, or start each step from its number and save nothing:
///
/// ```
/// # let (seed, step) = (7, 100);
/// candle_fsdp::RandomState::new(seed).at_step(step).install();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RandomState {
    seed: u64,
    step: u64,
    draws: u64,
}

impl RandomState {
    /// The state at the start of a run.
    pub const fn new(seed: u64) -> Self {
        Self { seed, step: 0, draws: 0 }
    }

    /// The state at the start of a step, whatever was drawn before it.
    pub const fn at_step(self, step: u64) -> Self {
        Self { step, ..Self::new(self.seed) }
    }

    /// This thread's state.
    pub fn current() -> Self {
        STATE.get()
    }

    /// Makes this the thread's state.
    pub fn install(self) {
        STATE.set(self);
    }

    /// Runs `body` from this state, and leaves the thread's as it was.
    pub(crate) fn during<T>(self, body: impl FnOnce() -> T) -> T {
        struct Restore(RandomState);
        impl Drop for Restore {
            fn drop(&mut self) {
                self.0.install();
            }
        }
        let _outer = Restore(STATE.replace(self));
        body()
    }
}

pub(crate) fn set_rank(rank: usize) {
    RANK.set(rank);
}

/// A ChaCha key that no other draw, step or rank has.
pub(crate) fn next_key() -> [u8; 32] {
    let state @ RandomState { seed, step, draws } = STATE.get();
    STATE.set(RandomState { draws: draws.wrapping_add(1), ..state });
    let key = [seed, step, draws, RANK.get() as u64].map(u64::to_le_bytes);
    bytemuck::cast(key)
}
