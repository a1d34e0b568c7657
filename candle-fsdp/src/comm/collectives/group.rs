//! A set of ranks, and the queue that its collectives go through.

use std::sync::Arc;
use std::time::Duration;

use candle_core::{Device, Tensor};

use super::gpu::Reductions;
use super::link::Link;
use super::queue::{Pending, Queue};
use crate::comm::backend::{AbortSignal, Connection, Members};
use crate::comm::env::DEFAULT_TIMEOUT;
use crate::comm::profile::Recorder;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Place, float_of, read};

/// Some or all of a job's ranks.
///
/// Every member must make the same calls in the same order, with the same shapes and dtypes. If
/// they do not, each gets an error that names two ranks and what they asked for. Results carry no
/// gradient. They are on the device of the tensor that was passed, or on the CPU if none was; a GPU's
/// tensors go through the host, except in an all-to-all.
#[derive(Clone)]
pub struct Group {
    queue: Arc<Queue>,
    members: Members,
    place: Place,
    /// The job's timeout, for waits that no transport sees.
    pub(crate) timeout: Duration,
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "member {} of ranks {:?}", self.members.me, self.members.ranks)
    }
}

impl AsRef<Group> for Group {
    fn as_ref(&self) -> &Group {
        self
    }
}

impl Group {
    /// All the ranks of `connection`, whose collectives run on a new thread.
    pub(crate) fn new(connection: Connection) -> Result<Self> {
        let Connection { transport, abort_signal, world, place } = connection;
        Ok(Self::of_all(Queue::start(transport, abort_signal)?, world, place))
    }

    /// All the ranks of `connection`, whose collectives run on the calling thread, as in a rehearsal.
    pub(crate) fn without_thread(connection: Connection) -> Self {
        let Connection { transport, abort_signal, world, place } = connection;
        Self::of_all(Queue::at_once(transport, abort_signal), world, place)
    }

    fn of_all(queue: Queue, members: Members, place: Place) -> Self {
        Self { queue: Arc::new(queue), members, place, timeout: DEFAULT_TIMEOUT }
    }

    /// The device that this rank computes on, and that its sharded models live on.
    pub fn device(&self) -> Device {
        self.place.device()
    }

    /// Copies a CPU tensor to this rank's device. Unlike `to_device`, it does not wait for a GPU to finish
    /// its earlier work, so a batch that is moved this way leaves no gap between micro-batches.
    pub fn upload(&self, tensor: &Tensor) -> candle_core::Result<Tensor> {
        let is_plain = float_of(tensor.dtype()).is_ok() && !tensor.track_op();
        if !is_plain || !tensor.device().is_cpu() || self.device().is_cpu() {
            return tensor.to_device(&self.device());
        }
        Ok(Buffer::upload(&self.place, read(&tensor.contiguous()?)?.input().on_cpu()?)?
            .into_tensor(tensor.shape()))
    }

    pub(crate) fn place(&self) -> &Place {
        &self.place
    }

    /// This rank's number within the group.
    pub fn rank(&self) -> usize {
        self.members.me
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.members.size()
    }

    /// The group of these `members`, in this order, among which this rank must be. It sends nothing, and
    /// other ranks need not know of it: groups with no rank in common work without waiting for each other.
    pub fn subgroup(&self, members: &[usize]) -> Result<Self> {
        let (rank, size) = (self.rank(), self.size());
        let is_new = |at: usize| members[at] < size && !members[..at].contains(&members[at]);
        match members.iter().position(|member| *member == rank) {
            Some(me) if (0..members.len()).all(is_new) => {
                let ranks = members.iter().map(|member| self.members.ranks[*member]).collect();
                Ok(Self { members: Members { ranks, me }, ..self.clone() })
            }
            _ => Err(Error::Invalid(format!(
                "a sub-group needs different members below {size}, with the caller, {rank}, among them, not {members:?}"
            ))),
        }
    }

    /// Queues `job` behind every earlier collective of this rank, in any group.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Link, &Members) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let members = self.members.clone();
        self.queue.push(move |link| job(link, &members))
    }

    /// The members `first`, `first + step` and so on, `count` in all, among which this rank must be.
    pub(crate) fn strided(&self, first: usize, step: usize, count: usize) -> Self {
        let ranks = (0..count).map(|at| self.members.ranks[first + at * step]).collect();
        Self { members: Members { ranks, me: (self.rank() - first) / step }, ..self.clone() }
    }

    pub(crate) fn members(&self) -> &Members {
        &self.members
    }

    /// Fails the whole job: every collective of every rank, now or later, returns this cause.
    pub fn abort(&self, cause: impl std::fmt::Display) {
        self.abort_signal().raise(&format!("{cause:#}"));
    }

    /// Waits for all that this rank has queued, on a GPU too, where a collective can fail after its result
    /// was handed on.
    pub(crate) fn flush(&self) -> Result<()> {
        self.reductions().finish()?;
        self.start(|link, _| link.transport.on_gpu().map_or(Ok(()), |gpu| gpu.finish())).wait()
    }

    /// Puts whatever this rank computes next behind its reductions. The host does not wait for a GPU.
    pub(crate) fn finish_reductions(&self) -> Result<()> {
        self.reductions().finish()?;
        self.start(|_, _| Ok(())).wait()
    }

    pub(crate) fn reductions(&self) -> &Reductions {
        &self.queue.reductions
    }

    pub(crate) fn check_not_failed(&self) -> Result<()> {
        self.abort_signal().check()
    }

    pub(crate) fn recorder(&self) -> &Arc<Recorder> {
        &self.queue.recorder
    }

    pub(crate) fn abort_signal(&self) -> &dyn AbortSignal {
        &*self.queue.abort_signal
    }
}
