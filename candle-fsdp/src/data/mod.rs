//! Which samples each step takes, on which rank, and loading them ahead of time.
//!
//! A [`Sampler`] decides the batches of the whole job, so they do not depend on how many ranks there
//! are. A [`DataLoader`] cuts each into this rank's micro-batches and reads them from a [`Dataset`].

mod buckets;
mod loader;
mod sampler;
mod split;
mod state;

pub use loader::{Batch, DataLoader};
pub use sampler::{Draw, LastBatch, Sampler};

/// Samples that every rank can read by their number.
///
/// The loader calls these methods on its own thread and ahead of their step, so they must call no collective. It asks
/// for the terms and tokens of a batch's samples before it loads any of them.
pub trait Dataset: Send + Sync + 'static {
    /// Some samples, in the form that the loss takes them.
    type MicroBatch: Send + 'static;

    /// How many samples there are.
    fn samples(&self) -> usize;

    /// Reads at least one sample.
    fn load(&self, draws: &[Draw]) -> candle_core::Result<Self::MicroBatch>;

    /// The loss of a batch is a mean of terms, such as one for each counted token. Returns how many
    /// of those terms this sample has.
    fn terms(&self, _sample: usize) -> usize {
        1
    }

    /// The length of a sample, if samples have tokens. [`DataLoader::micro_batch_tokens`] goes by it.
    fn tokens(&self, _sample: usize) -> usize {
        0
    }

    /// Samples of one bucket take the same work, and those of a higher one more. The loader deals a
    /// batch out so that ranks work on like samples at the same time; see also [`Sampler::bucket`].
    fn bucket(&self, _sample: usize) -> usize {
        0
    }

    /// Whether two samples can share a micro-batch, as samples of one size can.
    fn fit_together(&self, _sample: usize, _other: usize) -> bool {
        true
    }
}
