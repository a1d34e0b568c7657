//! Writing a checkpoint on a thread of each rank.
//!
//! Those threads start no collective, which would race with the training's. Each writes its part in
//! one scratch folder, and the one that finds all parts there finishes the checkpoint. The ranks
//! compare outcomes when they next wait.

use std::cmp::Reverse;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::snapshot::SnapshotBuffers;
use crate::checkpoint::format::{
    Best, FORMAT, Manifest, OutgoingTensor, TensorData, claim, digest, write_part,
};
use crate::checkpoint::fs::{discard, scratch_name};
use crate::checkpoint::state::Contents;
use crate::comm::Group;
use crate::error::{Error, Result, some_of};
use crate::hash::stable_hash;
use crate::shard::Region;

/// Ranks that wait for a write meet this often, so that a slow disk does not trip the timeout.
const MEETING_INTERVAL: Duration = Duration::from_millis(100);

/// One save.
pub(crate) struct SaveJob {
    /// What messages call the save, as in "saving step 5".
    pub what: String,
    /// Where the scratch folder is made.
    pub parent: PathBuf,
    pub step: u64,
    pub settings: Value,
    pub keep: Option<NonZeroUsize>,
    pub best: Option<Best>,
    pub finish: Finish,
}

/// Publishes or converts the scratch folder once it is a complete checkpoint. It runs on one rank,
/// which may be any.
pub(crate) type Finish = Box<dyn Fn(&Path) -> Result<()> + Send + Sync>;

pub(crate) struct Writer {
    group: Group,
    pub asynchronous: bool,
    buffers: SnapshotBuffers,
    in_flight: Option<(Arc<Target>, Receiver<Written>)>,
}

struct Target {
    what: String,
    folder: PathBuf,
    manifest: Manifest,
    finish: Finish,
}

/// What the writing thread returns: whether this rank finished the checkpoint, and the tensors,
/// whose buffers are reused.
type Written = (Result<bool>, Vec<OutgoingTensor>);

impl Target {
    fn finish_if_last(&self) -> Result<bool> {
        Ok(claim(&self.folder, &self.manifest)? && (self.finish)(&self.folder).map(|()| true)?)
    }
}

impl Writer {
    pub fn new(group: &Group) -> Self {
        Self {
            group: group.clone(),
            asynchronous: false,
            buffers: SnapshotBuffers::default(),
            in_flight: None,
        }
    }

    /// Waits for the last save and starts this one. A writer that is not asynchronous waits for
    /// this one too.
    pub fn save(&mut self, job: SaveJob, mut contents: Contents) -> Result<()> {
        self.wait()?;
        let (rank, values) = (self.group.rank(), std::mem::take(&mut contents.values));
        let name = scratch_name(
            self.group.all_gather_integers(job.what.clone(), &[rand::random()])?[0][0],
        );
        let (manifest, mut tensors) = assign_writers(&self.group, &job, contents)?;
        if self.asynchronous {
            self.buffers.copy(&mut tensors)?;
        }
        let SaveJob { what, parent, finish, .. } = job;
        let target = Arc::new(Target { what, folder: parent.join(name), manifest, finish });
        let ((sender, receiver), own, warn) = (channel(), target.clone(), self.asynchronous);
        let write = move || {
            let outcome = std::fs::create_dir_all(&own.folder)
                .map_err(Error::io(&own.folder))
                .and_then(|()| write_part(&own.folder, rank, &mut tensors, values))
                .and_then(|()| own.finish_if_last());
            // The caller may not see the error until the next save, so it is logged now.
            if let (Err(cause), true) = (&outcome, warn) {
                crate::warn!("{} has failed on rank {rank}: {cause}", own.what);
            }
            // This comes before the send, so that a lock which `finish` holds is gone once the wait
            // is over.
            drop(own);
            let _ = sender.send((outcome, tensors));
        };
        let thread = std::thread::Builder::new().name("checkpoint".into()).spawn(write);
        thread.map_err(Error::io(&target.folder))?;
        self.in_flight = Some((target, receiver));
        if self.asynchronous { Ok(()) } else { self.wait() }
    }

    /// Returns once the save in flight is finished, or else with the same error on every rank.
    pub fn wait(&mut self) -> Result<()> {
        let Some((target, _)) = &self.in_flight else { return Ok(()) };
        let (target, mut outcome) = (target.clone(), None);
        let (start, mut warn_after) = (Instant::now(), self.group.timeout);
        let is_finished = loop {
            outcome = outcome.or_else(|| self.outcome_within(MEETING_INTERVAL));
            let own: [u8; 2] = [outcome.is_some().into(), matches!(outcome, Some(Ok(true))).into()];
            let all =
                self.group.all_gather_integers(format!("the wait for {}", target.what), &own)?;
            if all.iter().all(|rank| rank[0] != 0) {
                break all.iter().any(|rank| rank[1] != 0);
            }
            if self.group.rank() == 0 && start.elapsed() >= warn_after {
                let ranks = self.group.members().ranks.iter().zip(&all);
                let writing: Vec<_> =
                    ranks.filter(|(_, words)| words[0] == 0).map(|(rank, _)| rank).collect();
                crate::warn!(
                    "{} has been awaited for {} s, and rank(s) [{}] are still writing in {}",
                    target.what,
                    start.elapsed().as_secs(),
                    some_of(&writing),
                    target.folder.display()
                );
                warn_after = warn_after.saturating_mul(2);
            }
        };
        let mut cause = self.group.first_failure(&target.what, outcome.and_then(Result::err))?;
        if cause.is_none() && !is_finished {
            // A network file system can show each rank an old listing, in which it is not the last.
            let finish = || match target.finish_if_last()? {
                true => Ok(()),
                false => Err(Error::Checkpoint("rank 0 does not see every rank's part".into())),
            };
            cause = self.group.share(finish).err();
        }
        let Some(cause) = cause else { return Ok(()) };
        self.group.share(|| {
            discard(&target.folder);
            Result::Ok(())
        })?;
        Err(Error::Checkpoint(format!("{} failed: {cause}", target.what)))
    }

    fn outcome_within(&mut self, timeout: Duration) -> Option<Result<bool>> {
        let outcome = match self.in_flight.as_ref()?.1.recv_timeout(timeout) {
            Ok((outcome, tensors)) => {
                self.buffers.take_back(tensors);
                outcome
            }
            Err(RecvTimeoutError::Timeout) => return None,
            Err(RecvTimeoutError::Disconnected) => {
                Err(Error::Checkpoint("the thread that was writing it panicked".into()))
            }
        };
        self.in_flight = None;
        Some(outcome)
    }
}

/// Waits for this rank's thread. That needs no other rank, so it is safe when the job has failed.
impl Drop for Writer {
    fn drop(&mut self) {
        // A panicking rank does not wait: its panic is reported only once the stack has unwound,
        // and the other ranks would wait till then.
        if !std::thread::panicking() {
            self.outcome_within(Duration::MAX);
        }
    }
}

/// Decides who writes what. Replicas take turns, and of equal copies the first rank's is written.
fn assign_writers(
    group: &Group,
    job: &SaveJob,
    contents: Contents,
) -> Result<(Manifest, Vec<OutgoingTensor>)> {
    let mut infos = contents.tensor_infos();
    let wholes = || contents.tensors.iter().filter(|(_, entry)| entry.layout.is_none());
    let own =
        wholes().map(|(_, entry)| digest::of_bytes(&entry.tensor)).collect::<Result<Vec<_>>>()?;
    let plan = stable_hash(serde_json::to_vec(&infos).map_err(candle_core::Error::wrap)?);
    let what = format!("{}, with {} tensors (names and shapes {plan:x})", job.what, infos.len());
    let digests = group.all_gather_integers(what, &own)?;
    for (at, (key, _)) in wholes().enumerate() {
        let first_with = |own: &Vec<u64>| digests.iter().position(|other| other[at] == own[at]);
        let parts = digests.iter().filter_map(first_with).collect();
        infos.entry(key.clone()).and_modify(|info| info.part_of_rank = parts);
    }

    let mut tensors = Vec::new();
    for (turn, (key, entry)) in contents.tensors.into_iter().enumerate() {
        // A widened weight is four times its codes, so it waits on the host.
        let tensor = match entry.code {
            Some(_) => entry.values()?.to_device(&candle_core::Device::Cpu)?,
            None => entry.tensor,
        };
        let layout = entry.layout;
        let (is_ours, region) = match layout {
            Some(layout) => {
                let replicas = layout.mesh.replicate_group();
                (turn % replicas.size() == replicas.rank(), layout.own_region())
            }
            None => (
                infos[&key].part_of_rank[group.rank()] == group.rank(),
                Region::whole(tensor.elem_count()),
            ),
        };
        if is_ours && region.runs().next().is_some() {
            tensors.push(OutgoingTensor {
                key,
                dtype: tensor.dtype(),
                region,
                data: TensorData::Live(tensor),
            });
        }
    }
    // The widest dtype comes first, which keeps every tensor aligned.
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size_in_bytes()));
    let manifest = Manifest {
        format: FORMAT,
        step: job.step,
        ranks: group.size(),
        settings: job.settings.clone(),
        keep: job.keep,
        best: job.best,
        parts: Vec::new(),
        networks: contents.networks,
        tensors: infos,
    };
    Ok((manifest, tensors))
}
