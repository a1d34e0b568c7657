//! The random numbers of layers, and the mode that turns them off. A checkpointed unit needs both again.

use std::cell::Cell;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

thread_local! {
    static STATE: Cell<RandomState> = const { Cell::new(RandomState::new(0)) };
    /// The rank is not part of the state, so that ranks given one state still draw different numbers.
    static RANK: Cell<usize> = const { Cell::new(0) };
    static IS_TRAINING: Cell<bool> = const { Cell::new(true) };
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
}

/// Whether this thread trains, as it does unless an [`eval_mode`](crate::eval_mode) guard lives. A trainer
/// holds one while it evaluates.
///
/// Dropout follows it by itself. Pass it to whatever else takes a `train` flag, such as candle's batch norm.
pub fn is_training() -> bool {
    IS_TRAINING.get()
}

/// Turns dropout off on this thread until the guard is dropped, as PyTorch's `eval()` does. It leaves gradients
/// on; see [`no_grad`](crate::no_grad).
pub fn eval_mode() -> EvalMode {
    set_training(false)
}

fn set_training(is_training: bool) -> EvalMode {
    EvalMode { was_training: IS_TRAINING.replace(is_training), this_thread: PhantomData }
}

/// The guard that [`eval_mode`] returns.
#[derive(Debug)]
#[must_use = "dropout is off only while the guard lives"]
pub struct EvalMode {
    was_training: bool,
    this_thread: PhantomData<*const ()>,
}

impl Drop for EvalMode {
    fn drop(&mut self) {
        IS_TRAINING.set(self.was_training);
    }
}

/// What a forward pass reads from its thread, and so what its recomputation must find again.
#[derive(Clone, Copy)]
pub(crate) struct ForwardState {
    random: RandomState,
    is_training: bool,
}

impl ForwardState {
    pub fn current() -> Self {
        Self { random: STATE.get(), is_training: is_training() }
    }

    /// Runs `body` from this state, and leaves the thread's as it was.
    pub fn during<T>(self, body: impl FnOnce() -> T) -> T {
        struct Restore(RandomState);
        impl Drop for Restore {
            fn drop(&mut self) {
                self.0.install();
            }
        }
        let _outer = (Restore(STATE.replace(self.random)), set_training(self.is_training));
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
