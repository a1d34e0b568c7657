//! Loading one checkpoint into the states of every rank.

use std::path::Path;

use candle_core::DType;
use serde_json::Value;

use crate::checkpoint::format::{Manifest, NetworkInfo, Reader, Unreadable};
use crate::checkpoint::state::{Change, Loader, Provenance, SavedState, State};
use crate::comm::Group;
use crate::error::{Error, Result, some_of};
use crate::shard::{Layout, Region};

/// What a resume did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resumed {
    /// The step that the checkpoint was saved with.
    pub step: u64,
    /// Damaged checkpoints that were passed over, settings that differ, and state that was not
    /// loaded or cannot carry over exactly. Rank 0 has logged them through `tracing`.
    pub warnings: Vec<String>,
    /// How the run's [settings](super::Checkpoints::settings) differ from the checkpoint's.
    pub changes: Vec<Change>,
    /// Bytes of tensors that this rank read.
    pub bytes_read: u64,
}

impl Resumed {
    pub(crate) fn logged(self, group: &Group) -> Self {
        for warning in self.warnings.iter().filter(|_| group.rank() == 0) {
            crate::warn!("{warning}");
        }
        self
    }
}

/// How loading a checkpoint ended, which is the same on every rank.
pub(crate) enum Restored {
    Whole(Resumed, Box<Manifest>),
    /// The checkpoint is damaged, for this cause. The states may be partly overwritten.
    Damaged(String),
}

pub(crate) fn restore(
    folder: &Path,
    group: &Group,
    provenance: &mut Provenance,
    states: &mut [(&str, &mut dyn State)],
) -> Result<Restored> {
    let reader = match group.share(|| Result::Ok(Reader::open(folder)))? {
        Ok(reader) => Reader { folder: folder.into(), ..reader },
        Err(Unreadable::Damaged(cause)) => return Ok(Restored::Damaged(cause)),
        Err(other) => return Err(other.into()),
    };
    let view = View { reader: &reader, rank: group.rank() };
    let mut loaded = Loader::run(&view, provenance, group, |loader| {
        states.iter_mut().try_for_each(|(name, state)| loader.state(name, *state))
    });
    let failed_read = loaded.failed_read.map(Unreadable::from);
    let inaccessible =
        failed_read.as_ref().filter(|cause| !matches!(cause, Unreadable::Damaged(_)));
    fn as_error(cause: impl ToString) -> Error {
        Error::Checkpoint(cause.to_string())
    }
    group
        .first_failure("reaching a checkpoint", inaccessible.map(as_error))?
        .map_or(Ok(()), Err)?;
    if let Some(cause) = group.first_failure("reading a checkpoint", failed_read.map(as_error))? {
        return Ok(Restored::Damaged(cause.to_string()));
    }
    group
        .first_failure("loading a checkpoint", loaded.outcome.err().map(as_error))?
        .map_or(Ok(()), Err)?;
    let (saved_on, differing) = (reader.manifest.ranks, view.differing_by_rank());
    if saved_on != group.size() && !differing.is_empty() {
        loaded.warnings.push(format!(
            "{} was saved on {saved_on} ranks, which differed in {}; rank r takes rank r mod {saved_on}'s",
            folder.display(),
            some_of(&differing)
        ));
    }
    let (step, bytes_read) = (reader.manifest.step, reader.bytes_read.get());
    let resumed = Resumed { step, warnings: loaded.warnings, changes: Vec::new(), bytes_read };
    Ok(Restored::Whole(resumed, reader.manifest.into()))
}

/// A checkpoint as one rank loads it.
struct View<'a> {
    reader: &'a Reader,
    rank: usize,
}

impl View<'_> {
    fn values(&self) -> &std::collections::BTreeMap<String, Value> {
        &self.reader.indices[self.rank % self.reader.indices.len()].values
    }

    fn differing_by_rank(&self) -> Vec<&String> {
        let Reader { manifest, indices, .. } = self.reader;
        let tensors = manifest
            .tensors
            .iter()
            .filter(|(_, info)| info.part_of_rank.iter().any(|part| *part > 0));
        let values = self.values().iter().filter(|(key, value)| {
            indices.iter().any(|index| index.values.get(*key) != Some(value))
        });
        tensors.map(|(key, _)| key).chain(values.map(|(key, _)| key)).collect()
    }
}

impl SavedState for View<'_> {
    fn name(&self) -> String {
        self.reader.folder.display().to_string()
    }

    fn keys(&self) -> Vec<&String> {
        self.reader.manifest.tensors.keys().chain(self.values().keys()).collect()
    }

    fn tensor(&self, key: &str) -> Option<(DType, Vec<usize>)> {
        self.reader.info(key).ok().map(|(dtype, info)| (dtype, info.shape.clone()))
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.values().get(key)
    }

    fn read(&self, key: &str, layout: Option<&Layout>, out: &mut [u8]) -> Result<()> {
        let whole = Region::whole(self.reader.info(key)?.1.shape.iter().product());
        self.reader.read(key, self.rank, &layout.map_or(whole, Layout::own_region), out)
    }

    fn network(&self, name: &str) -> Option<&NetworkInfo> {
        self.reader.manifest.networks.get(name)
    }
}
