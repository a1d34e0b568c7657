//! A set of ranks and the collectives that users call on it.

use std::sync::Arc;
use std::time::Duration;

use candle_core::{DType, Device, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::environment::DEFAULT_TIMEOUT;
use super::gpu::Reductions;
use super::link::{Link, Members, Route};
use super::queue::{Pending, Queue};
use super::shards::Summand;
use super::spans::Recorder;
use super::transport::AbortSignal;
use super::{Collective, Traffic};
use crate::error::{Error, Result};
use crate::memory::{Buffer, Place, float_of, read, to_bytes};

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
    /// The job's, for waits that no transport sees.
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
    pub(super) fn of_all(queue: Queue, rank: usize, size: usize) -> Self {
        Self {
            queue: Arc::new(queue),
            members: Members { ranks: (0..size).collect(), me: rank },
            place: Place::Cpu,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    pub(super) fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }

    /// The device that this rank computes on, and that its sharded models live on.
    pub fn device(&self) -> Device {
        self.place.device()
    }

    /// A tensor of the CPU's on this rank's device. Unlike `to_device`, it does not wait for a GPU to finish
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

    /// What this rank has sent in groups of just these ranks, once all that it has queued has ended. So a
    /// mesh's shard group and its replicas are counted apart. A group of one sends nothing.
    pub fn traffic(&self) -> Result<Traffic> {
        self.start(|link, members| {
            Ok(link.traffic.get(&members.ranks).copied().unwrap_or_default())
        })
        .wait()
    }

    /// The same, in all of this rank's groups together.
    pub fn total_traffic(&self) -> Result<Traffic> {
        self.start(|link, _| {
            Ok(link.traffic.values().fold(Traffic::default(), |sum, one| sum + *one))
        })
        .wait()
    }

    /// Returns when every member has called it.
    pub fn barrier(&self) -> Result<()> {
        self.start(|link, members| link.all_gather_bytes(members, "a barrier".into(), &[]))
            .wait()
            .map(drop)
    }

    /// Every member's tensor, joined along the first dimension. Scalars become a vector.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        self.gather_as(Collective::AllGather, "an all-gather", tensor)
    }

    /// Every member's `integers`, by member. Those that differ in `what` get an error that quotes both.
    pub(crate) fn all_gather_integers<T: bytemuck::Pod>(
        &self,
        what: String,
        integers: &[T],
    ) -> Result<Vec<Vec<T>>> {
        let own: Vec<u8> = bytemuck::cast_slice(integers).into();
        let len = own.len();
        let all =
            self.start(move |link, members| link.all_gather_bytes(members, what, &own)).wait()?;
        let of_member = |member: usize| bytemuck::pod_collect_to_vec(&all[member * len..][..len]);
        Ok((0..self.size()).map(of_member).collect())
    }

    fn gather_as(&self, kind: Collective, what: &str, tensor: &Tensor) -> Result<Tensor> {
        let mut dims = if tensor.rank() == 0 { vec![1] } else { tensor.dims().to_vec() };
        dims[0] *= self.size();
        let input = to_bytes(tensor)?;
        let bytes =
            self.move_counted(kind, describe(what, tensor), Route::default(), input.len(), input)?;
        Ok(Tensor::from_raw_buffer(&bytes, tensor.dtype(), &dims, tensor.device())?)
    }

    /// The sum of every member's tensor, the same to the last bit on each.
    pub fn all_reduce(&self, tensor: &Tensor) -> Result<Tensor> {
        let Ok(float) = float_of(tensor.dtype()) else {
            return Ok(self
                .gather_as(Collective::AllReduce, "an all-reduce", &tensor.unsqueeze(0)?)?
                .sum(0)?);
        };
        let (name, term) = (
            describe("an all-reduce", tensor),
            tensor.detach().to_device(&Device::Cpu)?.contiguous()?,
        );
        let sum = self.start(move |link, members| {
            let sums = link.counted(members, Collective::AllReduce, |link| {
                link.all_reduce(members, &name, float, &[read(&term)?.input().on_cpu()?])
            })?;
            Ok(sums.into_iter().next().ok_or(candle_core::Error::UnwrapNone)?)
        });
        Ok(sum.wait()?.into_tensor(tensor.shape()).to_device(tensor.device())?)
    }

    /// This member's equal part, along the first dimension, of the sum of every member's tensor.
    pub fn reduce_scatter(&self, tensor: &Tensor) -> Result<Tensor> {
        let mut dims = tensor.dims().to_vec();
        match dims.first_mut() {
            Some(rows) if rows.is_multiple_of(self.size()) => *rows /= self.size(),
            _ => {
                let (call, size) = (describe("a reduce-scatter", tensor), self.size());
                return Err(Error::Invalid(format!(
                    "{call} needs a first dimension that {size} ranks divide"
                )));
            }
        }
        let Ok(float) = float_of(tensor.dtype()) else {
            return Ok(self.all_reduce(tensor)?.narrow(0, self.rank() * dims[0], dims[0])?);
        };
        let (name, term) =
            (describe("a tensor", tensor), tensor.detach().to_device(&Device::Cpu)?.contiguous()?);
        let part = self.start(move |link, members| {
            let (whole, mut part) = (
                read(&term)?,
                Buffer::unfilled(&Place::Cpu, float, term.elem_count() / members.size())?,
            );
            let summand =
                Summand { whole: whole.input().on_cpu()?, shard: part.output(false).on_cpu()? };
            link.counted(members, Collective::ReduceScatter, |link| {
                link.reduce_scatter(members, &name, float, 1., &mut [summand])
            })?;
            Ok(part)
        });
        Ok(part.wait()?.into_tensor(dims).to_device(tensor.device())?)
    }

    /// The tensor of member `root`. The others pass `None`, and need not know its shape.
    pub fn broadcast(&self, tensor: Option<&Tensor>, root: usize) -> Result<Tensor> {
        self.send_from("a broadcast", tensor, root, false)
    }

    /// This member's equal part, along the first dimension, of the tensor of member `root`. The
    /// others pass `None`, and need not know its shape.
    pub fn scatter(&self, tensor: Option<&Tensor>, root: usize) -> Result<Tensor> {
        self.send_from("a scatter", tensor, root, true)
    }

    /// Runs `make` on member 0 alone, for however long it takes, and gives every member its value or
    /// its error. This is how ranks without the files learn what is in them.
    pub fn share<T, E>(&self, make: impl FnOnce() -> std::result::Result<T, E>) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        E: std::fmt::Display + 'static,
    {
        let outcome =
            self.share_from(0, "a shared value", true, || make().map_err(Error::of_any))?;
        outcome.map_err(|error| if self.rank() == 0 { error } else { self.said_by(0, error) })
    }

    /// Whether `own` is true on any member. Unlike [`share`](Self::share) it is under the timeout, so it suits
    /// a decision at every step.
    pub fn any(&self, own: bool) -> Result<bool> {
        let all = self.all_gather_integers("a yes or no".into(), &[u8::from(own)])?;
        Ok(all.iter().any(|theirs| theirs[0] != 0))
    }

    /// The error of the first member that has one, on every member.
    pub(crate) fn first_failure(&self, what: &str, own: Option<Error>) -> Result<Option<Error>> {
        let failed =
            self.all_gather_integers(format!("the end of {what}"), &[u8::from(own.is_some())])?;
        let Some(first) = failed.iter().position(|failed| failed[0] != 0) else { return Ok(None) };
        let error = self.share_from(first, "the cause of a failure", false, || own)?;
        let is_of_all = failed.iter().all(|failed| failed[0] != 0);
        Ok(error.map(|error| if is_of_all { error } else { self.said_by(first, error) }))
    }

    fn said_by(&self, member: usize, error: Error) -> Error {
        error.reworded(|text| format!("{text} (says rank {})", self.members.ranks[member]))
    }

    fn share_from<T>(
        &self,
        root: usize,
        what: &str,
        patient: bool,
        make: impl FnOnce() -> T,
    ) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let not_json = |cause| Error::Invalid(format!("{what} cannot be sent as JSON: {cause}"));
        let json = if self.rank() == root {
            serde_json::to_vec(&make()).map_err(not_json)?
        } else {
            Vec::new()
        };
        serde_json::from_slice(&self.broadcast_unsized(what, root, patient, json)?)
            .map_err(not_json)
    }

    /// The `bytes` of member `root`, whose length the others do not know.
    pub(crate) fn broadcast_unsized(
        &self,
        what: &str,
        root: usize,
        patient: bool,
        bytes: Vec<u8>,
    ) -> Result<Vec<u8>> {
        // Only the root has work that may last, so it gives the others no more time than usual.
        let route =
            Route { personal: false, root: Some(root), patient: patient && self.rank() != root };
        let description = format!("{what} from member {root}");
        let len = self.move_from_root(
            description.clone(),
            route,
            size_of::<usize>(),
            bytes.len().to_ne_bytes().into(),
        )?;
        self.move_from_root(description, route, bytemuck::pod_read_unaligned(&len), bytes)
    }

    fn send_from(
        &self,
        what: &str,
        tensor: Option<&Tensor>,
        root: usize,
        personal: bool,
    ) -> Result<Tensor> {
        let size = self.size();
        if root >= size {
            return Err(Error::Invalid(format!("{what} from member {root} of a group of {size}")));
        }
        let mut input = Vec::new();
        let (mut dims, dtype): (Vec<usize>, String) = self
            .share_from(root, what, false, || {
                let tensor =
                    tensor.ok_or(format!("{what} needs a tensor on its root, member {root}"))?;
                input = to_bytes(tensor).map_err(|error| error.to_string())?;
                Ok((tensor.dims().to_vec(), tensor.dtype().as_str().to_owned()))
            })?
            .map_err(Error::Invalid)?;
        let description = format!("{what} of {dims:?} {dtype}");
        match dims.first_mut() {
            _ if !personal => {}
            Some(rows) if rows.is_multiple_of(size) => *rows /= size,
            _ => {
                return Err(Error::Invalid(format!(
                    "{description} needs a first dimension that {size} ranks divide"
                )));
            }
        }
        let dtype: DType = dtype.parse().map_err(candle_core::Error::wrap)?;
        let len = dims.iter().product::<usize>() * dtype.size_in_bytes();
        let bytes = self.move_from_root(
            description,
            Route { personal, root: Some(root), patient: false },
            len,
            input,
        )?;
        Ok(Tensor::from_raw_buffer(
            &bytes,
            dtype,
            &dims,
            tensor.map_or(&Device::Cpu, Tensor::device),
        )?)
    }

    /// `len` bytes from member 0: the same for all or, if `personal`, a part of `input` each.
    pub(crate) fn receive_from_first(
        &self,
        what: String,
        personal: bool,
        len: usize,
        input: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.move_from_root(what, Route { personal, root: Some(0), patient: false }, len, input)
    }

    fn move_from_root(
        &self,
        description: String,
        route: Route,
        len: usize,
        input: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.move_counted(Collective::Broadcast, description, route, len, input)
    }

    fn move_counted(
        &self,
        kind: Collective,
        description: String,
        route: Route,
        len: usize,
        input: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.start(move |link, members| {
            link.counted(members, kind, |link| {
                link.move_bytes(members, description, route, len, &input)
            })
        })
        .wait()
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
        self.alarm().raise(&format!("{cause:#}"));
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

    pub(super) fn reductions(&self) -> &Reductions {
        &self.queue.reductions
    }

    pub(crate) fn check_not_failed(&self) -> Result<()> {
        self.alarm().check()
    }

    pub(super) fn recorder(&self) -> &Arc<Recorder> {
        &self.queue.recorder
    }

    pub(super) fn alarm(&self) -> &dyn AbortSignal {
        &*self.queue.alarm
    }
}

fn describe(what: &str, tensor: &Tensor) -> String {
    format!("{what} of {:?} {}", tensor.dims(), tensor.dtype().as_str())
}
