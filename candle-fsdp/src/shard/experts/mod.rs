//! Expert parallelism: rows go to the ranks that hold their experts, and the results come back.

mod dispatch;
mod exchange;

use candle_core::{Result, Tensor};
pub(crate) use dispatch::Dispatch;
pub(crate) use exchange::Exchange;
pub use exchange::all_to_all;

/// The experts of one layer of a mixture-of-experts model.
pub trait Experts: Send + Sync + 'static {
    /// Maps `[rows, width]` to `[rows, any width]`, each row on its own. The first `counts[0]` rows are the
    /// first expert's, and so on. Under a [`crate::ParallelPlan`] the experts are this rank's alone, as
    /// its weights are, and the rows are those of all ranks. Any count may be zero.
    fn forward(&self, rows: &Tensor, counts: &[usize]) -> Result<Tensor>;
}
