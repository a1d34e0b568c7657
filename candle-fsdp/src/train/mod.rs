//! A whole training step from one call: accumulation, loss scaling, clipping, the optimizer and the schedule.
//!
//! Everything here is made of the public parts of [`crate::data`] and [`crate::optim`], which a loop of
//! your own can use instead.

mod booster;
mod capabilities;
mod forecast;
mod mean_loss;
mod metrics;
mod rehearsal;
mod state;
mod step;
mod trainer;

pub use booster::Booster;
pub use capabilities::{Backend, Capabilities};
pub use forecast::{Footprint, Forecast};
pub use metrics::Loss;
pub use rehearsal::Rehearsal;
pub use step::{Accumulation, Outcome};
pub use trainer::{Step, Trainer, evaluate};
