//! The engine, which runs the passes of a sharded model.
//!
//! [`forward`] and [`backward`] hold the order of the work, each from top to bottom. The state is in parts that
//! know nothing of the engine or of each other:
//!
//! | Part | What it owns |
//! | --- | --- |
//! | [`plan`] | The units and their policies; it never changes |
//! | [`store`] | The weights and buffers; the list never changes |
//! | [`call_stack`] | Which pass, and which units' bodies, are running |
//! | [`unsharder`] | The all-gathers, with what is [`gathered`] now and what to [`prefetch`] |
//! | [`reducer`] | The reduce-scatters, and which of them are deferred |
//! | [`offloader`] | The saved activations that wait in host memory |
//! | [`audit`] | Whether the gradients are whole: none was cut, and each recomputation gave the same values |

mod announce;
mod audit;
mod backward;
mod call_stack;
mod engine;
mod experts;
mod fingerprint;
mod forward;
mod gathered;
mod kept_attention;
mod offloader;
mod plan;
mod prefetch;
mod reducer;
mod sequence;
mod shadow;
mod store;
#[cfg(test)]
mod tests;
mod tiles;
mod trace;
mod unsharder;
mod unused_rows;

pub(crate) use audit::CURE;
pub(crate) use call_stack::Split;
pub(crate) use engine::{Binding, BindingSlot, Engine, Replay};
pub(crate) use kept_attention::Kept;
pub(crate) use plan::{ModelPlan, UNNAMED, UnitPlan};
pub(crate) use reducer::GuardCounts;
pub(crate) use sequence::Towards;
pub(crate) use store::ParamStore;
