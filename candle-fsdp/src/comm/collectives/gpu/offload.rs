//! Tensors that wait in pinned host memory.
//!
//! Every copy runs on the side stream, behind the one before it. So a block of host memory can be lent again
//! at once, and the host never waits for a copy.

use std::sync::Arc;

use candle_core::{Shape, Tensor};
use candle_fsdp_kernels::gpu::{Direction, HostMemory};
use parking_lot::Mutex;

use super::link::SideStreamWork;
use crate::comm::collectives::group::Group;
use crate::error::Result;
use crate::memory::{Buffer, Float, float_of, read};

type Block = Arc<Mutex<HostMemory>>;

/// Pinned blocks with their sizes, kept from step to step because pinning is slow. A block is free while
/// only the pool holds it.
#[derive(Default)]
pub(crate) struct PinnedPool(Vec<(usize, Block)>);

impl PinnedPool {
    fn lend(&mut self, group: &Group, bytes: usize) -> Result<Block> {
        let free = || (0..self.0.len()).filter(|at| Arc::strong_count(&self.0[*at].1) == 1);
        let fitting = free().filter(|at| self.0[*at].0 >= bytes).min_by_key(|at| self.0[*at].0);
        if let Some(at) = fitting {
            return Ok(self.0[at].1.clone());
        }
        // The new block takes the place of a smaller one, so that ever longer samples leave none behind.
        if let Some(at) = free().max_by_key(|at| self.0[*at].0) {
            self.0.swap_remove(at);
        }
        let mut memory = HostMemory::default();
        memory.resize(bytes, group.place().gpu())?;
        let block = Arc::new(Mutex::new(memory));
        self.0.push((bytes, block.clone()));
        Ok(block)
    }
}

/// A GPU's tensor, whose values are on the host or on their way.
pub(crate) struct Offloaded {
    /// The copy that is under way, and its end on the GPU. The copy is dropped first, so that the tensor is
    /// freed only behind it.
    on_gpu: Option<(SideStreamWork, Tensor)>,
    group: Group,
    block: Block,
    shape: Shape,
    float: Float,
}

impl Offloaded {
    /// Starts copying `tensor`, which is floats on the group's GPU, to the host.
    pub fn new(group: &Group, tensor: &Tensor, pool: &mut PinnedPool) -> Result<Self> {
        let (tensor, float) = (tensor.detach().contiguous()?, float_of(tensor.dtype())?);
        let block = pool.lend(group, tensor.elem_count() * float.size())?;
        let shape = tensor.shape().clone();
        let mut offloaded = Self { on_gpu: None, group: group.clone(), block, shape, float };
        offloaded.start(Direction::ToHost, tensor).map(|()| offloaded)
    }

    /// Lets go of the GPU's memory, in the compute stream's order, once the copy has ended.
    pub fn release(&mut self) -> Result<()> {
        self.on_gpu.take().map_or(Ok(()), |(mut copy, _tensor)| copy.make_compute_wait())
    }

    /// Starts bringing the values back, unless the GPU has them.
    pub fn prefetch(&mut self) -> Result<()> {
        if self.on_gpu.is_some() {
            return Ok(());
        }
        let room = Buffer::unfilled(self.group.place(), self.float, self.shape.elem_count())?;
        self.start(Direction::ToGpu, room.into_tensor(&self.shape))
    }

    /// The tensor, for the compute stream.
    pub fn take(mut self) -> Result<Tensor> {
        self.prefetch()?;
        let (mut copy, tensor) = self.on_gpu.take().ok_or(candle_core::Error::UnwrapNone)?;
        copy.make_compute_wait().map(|()| tensor)
    }

    fn start(&mut self, direction: Direction, tensor: Tensor) -> Result<()> {
        let compute = self.group.place().gpu().ok_or(candle_core::Error::UnwrapNone)?;
        let (address, len) = {
            let values = read(&tensor)?;
            values.input().on_gpu().map(|span| (span.address(), span.bytes()))?
        };
        let (ready, block) = (compute.record()?, self.block.clone());
        let copy = SideStreamWork::start(&self.group, "an offload".into(), move |link, _| {
            let side = &*link.gpu()?.side;
            side.wait(&ready)?;
            // SAFETY: `on_gpu` holds the tensor until the compute stream has been told to wait for this, and
            // all copies of the block are on this stream.
            Ok(unsafe { block.lock().start(side, direction, address, len) }?)
        });
        self.on_gpu = Some((copy, tensor));
        Ok(())
    }
}
