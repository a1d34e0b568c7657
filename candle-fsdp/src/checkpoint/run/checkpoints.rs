//! The checkpoints of one run.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::{Map, Value};

use super::folder::Kept;
use super::{Restored, Resumed, SaveJob, Writer, folder, restore};
use crate::checkpoint::format::{Best, MANIFEST, Manifest, Reader, from_exact, to_exact};
use crate::checkpoint::fs::{LOCK_TIMEOUT, Lock, LockAttempt, check_shared, make_folder};
use crate::checkpoint::state::{Contents, ModelAssets, Provenance, State, changes};
use crate::comm::Group;
use crate::error::{Error, Result};
use crate::load::ModelFiles;
use crate::shard::Network;

/// A folder that a run saves its state in and resumes from, on any number of ranks.
///
/// Make it before training: it checks then that the folder can be written, that all ranks share it
/// and that no other job uses it. Every rank must make the same calls.
///
/// ```
/// # use candle_fsdp::{FullyShard, Mesh, ShardConfig, ShardedVarBuilder, Sharder, World};
/// # struct Model(candle_nn::Linear);
/// # impl FullyShard for Model {
/// #     fn fully_shard(&self, _: &mut Sharder) -> candle_core::Result<()> { Ok(()) }
/// # }
/// # let (folder, mesh) = (tempfile::tempdir().unwrap(), Mesh::sharded(&World::single()?)?);
/// # let mut model = ShardedVarBuilder::from_seed(0, &mesh, ShardConfig::new())
/// #     .build(|vb| candle_nn::linear(4, 3, vb).map(Model))?;
/// use candle_fsdp::checkpoint::Checkpoints;
///
/// let mut checkpoints = Checkpoints::open(folder.path(), mesh.all())?.keep(2)?.asynchronous(true);
/// let resumed = checkpoints.resume(&mut [("model", &mut model)])?;
/// for step in resumed.map_or(0, |resumed| resumed.step) + 1..=30 {
///     // ... train ...
///     if step % 10 == 0 {
///         checkpoints.save(step, &[("model", &model)])?;
///     }
/// }
/// checkpoints.wait()?;
/// # candle_fsdp::Result::Ok(())
/// ```
pub struct Checkpoints {
    pub(super) folder: PathBuf,
    pub(super) group: Group,
    pub(super) kept: Kept,
    /// The best checkpoint before the save in flight, which is the best again if that save fails.
    pub(super) published_best: Option<Best>,
    /// Whether a resume takes the number to keep from its checkpoint.
    inherits_keep: bool,
    settings: Map<String, Value>,
    pub(super) provenance: Provenance,
    /// Whether the folder has checkpoints that this run has not resumed from.
    must_resume: bool,
    latest: Option<u64>,
    /// The writer must be dropped before the lock, since dropping it waits for the save in flight.
    writer: Writer,
    /// Rank 0 holds the folder's lock.
    _lock: Option<Lock>,
}

impl Checkpoints {
    /// Opens the folder of a new run. A folder that has checkpoints is refused; one that is not
    /// there is made.
    pub fn create(folder: impl Into<PathBuf>, group: &Group) -> Result<Self> {
        let checkpoints = Self::open(folder, group)?;
        checkpoints.check_not_of_another_run().map(|()| checkpoints)
    }

    /// Opens the folder of a run that will [`resume`](Self::resume) if it can.
    pub fn open(folder: impl Into<PathBuf>, group: &Group) -> Result<Self> {
        let (folder, mut lock): (PathBuf, _) = (folder.into(), None);
        // Another rank may still be finishing a save that it dropped, whose scratch folder must not
        // be removed as a leftover.
        group.barrier()?;
        let must_resume = group.share(|| {
            make_folder(&folder, "a checkpoint")?;
            if folder.join(MANIFEST).is_file() {
                return Err(Error::Invalid(format!(
                    "{} is one checkpoint; a run's folder is the one that holds them",
                    folder.display()
                )));
            }
            match Lock::for_job(&folder, LOCK_TIMEOUT)? {
                LockAttempt::Taken(taken) => lock = Some(taken),
                LockAttempt::Unsupported(_) => {}
                LockAttempt::Busy => {
                    return Err(Error::Checkpoint(format!(
                        "another job is saving its checkpoints in {}",
                        folder.display()
                    )));
                }
            }
            Ok(!folder::steps(&folder)?.is_empty() || folder::has_set_aside(&folder)?)
        })?;
        check_shared(&folder, group)?;
        Ok(Self {
            folder,
            group: group.clone(),
            kept: Kept::default(),
            published_best: None,
            inherits_keep: false,
            settings: Map::new(),
            provenance: Provenance::default(),
            must_resume,
            latest: None,
            writer: Writer::new(group),
            _lock: lock,
        })
    }

    /// Removes all but the last `count` checkpoints after each save or resume. By default all are kept.
    pub fn keep(self, count: usize) -> Result<Self> {
        let count = NonZeroUsize::new(count)
            .ok_or_else(|| Error::Invalid("at least one checkpoint must be kept".into()))?;
        Ok(Self { kept: Kept { last: Some(count), ..self.kept }, inherits_keep: false, ..self })
    }

    /// [`keep`](Self::keep), for a new run. A run that resumes keeps as many as its checkpoint's
    /// run did or, if the checkpoint does not say, at least as many as there are.
    pub fn keep_by_default(self, count: usize) -> Result<Self> {
        Ok(Self { inherits_keep: true, ..self.keep(count)? })
    }

    /// Makes [`save`](Self::save) return once the state is copied, and write while training goes on.
    /// The copy stays allocated for the next save, in the host's memory.
    pub fn asynchronous(mut self, asynchronous: bool) -> Self {
        self.writer.asynchronous = asynchronous;
        self
    }

    /// Records a struct or map of the settings that change the run. A resume warns of each that
    /// differs.
    pub fn settings(self, settings: &impl Serialize) -> Result<Self> {
        match serde_json::to_value(settings) {
            Ok(Value::Object(settings)) => Ok(Self { settings, ..self }),
            _ => Err(Error::Invalid("a run's settings must serialise as a JSON object".into())),
        }
    }

    /// Says which model `network` was loaded from. Call it before resuming and before training.
    ///
    /// Checkpoints then carry that model's config and tokenizer, and one whose run started from
    /// another config or other weights is refused. Without an origin, only names, shapes and frozen
    /// weights are compared.
    pub fn origin(mut self, network: &dyn Network, files: &ModelFiles) -> Result<Self> {
        self.provenance.add_origin(&network.handle(), ModelAssets::of(files)?)?;
        Ok(self)
    }

    /// The [settings](Self::settings) of the newest checkpoint that can be opened, so that a run which will
    /// resume can build its model as that checkpoint's run did.
    pub fn saved_settings(&self) -> Result<Option<Map<String, Value>>> {
        self.group.share(|| {
            let open = |step| Reader::open(&folder::path_of(&self.folder, step)).ok();
            let newest = folder::steps(&self.folder)?.into_iter().find_map(open);
            Result::Ok(newest.and_then(|reader| from_exact(&reader.manifest.settings).ok()))
        })
    }

    /// Loads the newest whole checkpoint into `states`, or returns `None` if none was ever published.
    ///
    /// Damaged ones are passed over with a warning, and renamed. If all are damaged, or the newest is of
    /// another model, of a later format or cannot be read, it is an error: the folder is left as it is,
    /// but `states` may be partly overwritten.
    pub fn resume(&mut self, states: &mut [(&str, &mut dyn State)]) -> Result<Option<Resumed>> {
        self.resume_if(states, |_| Ok(()))
    }

    /// [`resume`](Self::resume), which `accept` may refuse before anything in the folder changes.
    /// `accept` must answer alike on every rank. What it leaves in [`Resumed::changes`] becomes a
    /// warning.
    pub fn resume_if<E: From<Error>>(
        &mut self,
        states: &mut [(&str, &mut dyn State)],
        accept: impl FnOnce(&mut Resumed) -> std::result::Result<(), E>,
    ) -> std::result::Result<Option<Resumed>, E> {
        self.wait()?;
        let mut damaged: Vec<(u64, String)> = Vec::new();
        for step in self.group.share(|| folder::steps(&self.folder))? {
            let path = folder::path_of(&self.folder, step);
            match restore(&path, &self.group, &mut self.provenance, states)? {
                Restored::Whole(mut resumed, manifest) if resumed.step == step => {
                    let settings = from_exact(&manifest.settings).unwrap_or_default();
                    resumed.changes = changes(&settings, &self.settings);
                    accept(&mut resumed)?;
                    return Ok(Some(self.continue_from(resumed, &manifest, &damaged)?));
                }
                Restored::Whole(other, _) => {
                    damaged.push((step, format!("{} holds step {}", path.display(), other.step)));
                }
                Restored::Damaged(cause) => damaged.push((step, cause)),
            }
        }
        if damaged.is_empty() && !self.must_resume {
            return Ok(None);
        }
        let causes: String = damaged.iter().map(|(_, cause)| format!("\n  {cause}")).collect();
        Err(Error::Checkpoint(format!(
            "every checkpoint in {} is damaged; to start afresh, use another folder{causes}",
            self.folder.display()
        ))
        .into())
    }

    /// Makes the checkpoint that was loaded this run's latest: sets the damaged ones aside, prunes
    /// and warns.
    fn continue_from(
        &mut self,
        mut resumed: Resumed,
        manifest: &Manifest,
        damaged: &[(u64, String)],
    ) -> Result<Resumed> {
        let present = self.group.share(|| folder::steps(&self.folder))?;
        if self.inherits_keep {
            self.kept.last = manifest.keep.or(self.kept.last.max(NonZeroUsize::new(present.len())));
        }
        // A better checkpoint, which has since been found damaged, may have displaced this one's best.
        self.kept.best = manifest.best.filter(|best| present.contains(&best.step));
        self.published_best = self.kept.best;
        self.group.share(|| {
            damaged.iter().try_for_each(|(step, _)| folder::set_aside(&self.folder, *step))?;
            // A kill may have come between publishing and pruning, and this run may never save.
            folder::prune(&self.folder, resumed.step, self.kept)
        })?;
        let skipped = damaged.iter().map(|(step, cause)| {
            format!("skipping the damaged checkpoint of step {step}, which is set aside: {cause}")
        });
        resumed.warnings.splice(..0, skipped);
        let changes = Vec::from_iter(resumed.changes.iter().map(ToString::to_string));
        if !changes.is_empty() {
            resumed.warnings.push(format!(
                "the settings differ from those of step {}: {}",
                resumed.step,
                changes.join(", ")
            ));
        }
        (self.must_resume, self.latest) = (false, Some(resumed.step));
        Ok(resumed.logged(&self.group))
    }

    /// Saves `states` as the checkpoint of `step`, which must be later than [`latest`](Self::latest).
    ///
    /// It first waits for the save before it, and returns that one's error if it failed. After an
    /// error every checkpoint that was published is still there, and saving can be tried again.
    pub fn save(&mut self, step: u64, states: &[(&str, &dyn State)]) -> Result<()> {
        self.wait()?;
        self.save_keeping(self.kept, step, states)
    }

    pub(super) fn save_keeping(
        &mut self,
        kept: Kept,
        step: u64,
        states: &[(&str, &dyn State)],
    ) -> Result<()> {
        self.check_not_of_another_run()?;
        if let Some(latest) = self.latest.filter(|latest| *latest >= step) {
            return Err(Error::Invalid(format!(
                "step {step} cannot be saved, since {} already has step {latest}",
                self.folder.display()
            )));
        }
        let contents = Contents::of(&self.group, Some(&mut self.provenance), |saver| {
            states.iter().try_for_each(|(name, state)| saver.state(name, *state))
        })?;
        let run = self.folder.clone();
        let job = SaveJob {
            what: format!("saving step {step}"),
            parent: run.clone(),
            step,
            settings: to_exact(&self.settings).map_err(candle_core::Error::wrap)?,
            keep: kept.last,
            best: kept.best,
            finish: Box::new(move |whole| folder::publish(&run, whole, step, kept)),
        };
        self.writer.save(job, contents)?;
        (self.latest, self.published_best, self.kept) = (Some(step), self.kept.best, kept);
        Ok(())
    }

    /// Returns once the last save is published. If a rank could not write, all return its error.
    ///
    /// Dropping waits too, but can only log an error.
    pub fn wait(&mut self) -> Result<()> {
        self.writer.wait().inspect_err(|_| {
            let published = self.group.share(|| folder::steps(&self.folder));
            self.latest = published.ok().and_then(|steps| steps.first().copied());
            self.kept.best = self.published_best;
        })
    }

    /// The step that this run last saved, is saving, or resumed from.
    pub fn latest(&self) -> Option<u64> {
        self.latest
    }

    fn check_not_of_another_run(&self) -> Result<()> {
        if !self.must_resume {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{} has the checkpoints of an earlier run; resume that run, or use another folder",
            self.folder.display()
        )))
    }
}

impl std::fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { folder, kept, latest, .. } = self;
        f.debug_struct("Checkpoints")
            .field("folder", folder)
            .field("keep", &kept.last)
            .field("latest", latest)
            .finish_non_exhaustive()
    }
}
