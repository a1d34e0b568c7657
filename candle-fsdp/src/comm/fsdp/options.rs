//! The options for how a weight and its gradient travel.

use candle_fsdp_kernels::{Fp8Format, Fp8Run};

use crate::error::{Error, Result};
use crate::memory::Place;

/// Sends weights and gradients between ranks as eight-bit floats, each block of them with a scale.
///
/// Master weights, sums and computation keep their dtypes. Every rank computes with the same rounded
/// weights, its own shard included, and replicas get the same gradients to the bit. A NaN or an infinity
/// arrives as one of the two, and does not disturb its neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fp8 {
    format: Fp8Format,
    /// How many values share a scale, or `None` for one scale for each shard.
    block_size: Option<usize>,
    min_elements: usize,
    embeddings: bool,
    pub(crate) gathers: bool,
    pub(crate) gradients: bool,
}

impl Fp8 {
    const BLOCK_SIZES: std::ops::RangeInclusive<usize> = 8..=1 << 16;

    /// e4m3 in blocks of 128, for the gathers and gradients of weights of 65,536 elements or more,
    /// except the gathers of embeddings.
    pub fn new() -> Self {
        Self {
            format: Fp8Format::E4m3,
            block_size: Some(128),
            min_elements: 1 << 16,
            embeddings: false,
            gathers: true,
            gradients: true,
        }
    }

    /// Chooses the eight-bit format.
    pub fn format(self, format: Fp8Format) -> Self {
        Self { format, ..self }
    }

    /// How many values share a scale, which takes four bytes: 8 to 65,536.
    pub fn block_size(self, values: usize) -> Self {
        Self { block_size: Some(values), ..self }
    }

    /// One scale for each shard of a weight, in place of blocks, as in ColossalAI.
    pub fn one_scale(self) -> Self {
        Self { block_size: None, ..self }
    }

    /// The fewest elements of a weight that uses fp8. Smaller weights, such as norms and biases, travel as
    /// they would without it.
    pub fn min_elements(self, elements: usize) -> Self {
        Self { min_elements: elements, ..self }
    }

    /// Whether the tables of [`crate::nn::Embedding`] are gathered in fp8 too. One that is tied to the
    /// head costs more accuracy than any other weight.
    pub fn embeddings(self, embeddings: bool) -> Self {
        Self { embeddings, ..self }
    }

    /// Whether weights are gathered in fp8.
    pub fn gathers(self, gathers: bool) -> Self {
        Self { gathers, ..self }
    }

    /// Whether gradients are sent in fp8, within a shard group and between replicas.
    pub fn gradients(self, gradients: bool) -> Self {
        Self { gradients, ..self }
    }

    pub(crate) fn for_embedding(self) -> Self {
        self.gathers(self.gathers && self.embeddings)
    }

    pub(super) fn takes(&self, elements: usize) -> bool {
        elements >= self.min_elements.max(1)
    }

    pub(super) fn run_of(self, len: usize) -> Fp8Run {
        Fp8Run { format: self.format, block: self.block_size.unwrap_or(len), len }
    }

    pub(crate) fn check(self) -> Result<()> {
        match self.block_size {
            Some(size) if !Self::BLOCK_SIZES.contains(&size) => Err(Error::Invalid(format!(
                "an fp8 block has {} to {} values, not {size}",
                Self::BLOCK_SIZES.start(),
                Self::BLOCK_SIZES.end()
            ))),
            _ if !self.gathers && !self.gradients => Err(Error::Invalid(
                "fp8 communication is asked for, but for neither gathers nor gradients".into(),
            )),
            _ => Ok(()),
        }
    }
}

impl Default for Fp8 {
    fn default() -> Self {
        Self::new()
    }
}

/// Keeps shards and their gradients in the host's memory while a GPU computes, so that the optimizer's
/// state and step are the CPU's too. On CPU ranks that is where they are anyway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CpuOffload {
    pin_memory: bool,
}

impl CpuOffload {
    /// Offloading through pinned memory.
    pub fn new() -> Self {
        Self { pin_memory: true }
    }

    /// Whether copies go through pinned memory, which is faster, and cannot be swapped out. That memory
    /// holds the shards of about one unit, not of the model.
    pub fn pin_memory(self, pin_memory: bool) -> Self {
        Self { pin_memory }
    }
}

impl Default for CpuOffload {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct TransferOptions {
    pub fp8: Option<Fp8>,
    pub offload: Option<CpuOffload>,
}

impl TransferOptions {
    /// Where the shard and its gradient live, for a rank that computes at `compute`.
    pub fn home(self, compute: &Place) -> Place {
        if self.offload.is_some() { Place::Cpu } else { compute.clone() }
    }

    pub(super) fn pins_memory(self) -> bool {
        self.offload.is_some_and(|offload| offload.pin_memory)
    }
}
