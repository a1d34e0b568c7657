//! Writing results as folders that transformers, diffusers and PEFT load.

mod adapter;
mod card;
mod destination;
mod files;
mod merge;
mod modules;
mod plan;
mod publish;
mod reserve;
mod rounding;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use candle_core::{DType, Tensor};
use parking_lot::Mutex;
use serde_json::Value;

pub use self::destination::Destination;
use self::files::Output;
use self::plan::Plan;
pub(crate) use self::plan::{ExportKind, Options, Sources};
use super::names::state_files;
use crate::checkpoint::format::Reader;
use crate::checkpoint::fs::{Lock, Scratch, check_shared, discard, make_folder, write_synced};
use crate::checkpoint::run::{SaveJob, Writer};
use crate::checkpoint::state::{Contents, Entry, ModelAssets, Saver, State};
use crate::comm::Group;
use crate::error::{Result, refuse};
use crate::load::ModelFiles;
use crate::memory::{Float, float_of};
use crate::shard::Network;

/// A folder on rank 0's disk that a model, an adapter or an optimizer's state is going to be saved in.
///
/// Make it before training: it checks and fetches all that it can at once, and from then on keeps
/// other jobs out of the folder. Every rank must make the same calls. A save replaces an older one
/// as its [`Destination`] says, and never leaves a mixture of the two. If a save fails, every rank
/// returns the error, and the job can try another folder.
pub struct Export {
    to: Destination,
    pub(crate) group: Group,
    pub(crate) options: Options,
    /// Only an asynchronous export has a writer.
    writer: Option<Mutex<Writer>>,
    /// On rank 0: the files that hold disk space for the next save.
    room: Mutex<Vec<File>>,
    /// On rank 0. The lock must be dropped after the writer, which waits for its save.
    _lock: Option<Arc<Lock>>,
}

impl Export {
    /// An export of the weights alone, as `model.safetensors`. The folder is made if it is not there.
    pub fn new(folder: impl Into<Destination>, group: &Group) -> Result<Self> {
        Self::with(group, ModelAssets::default()).in_folder(folder)
    }

    /// An export in the layout of `original`: with its config and tokenizer, its tensors' names,
    /// and its file's name or else the one that its library looks for. The original's own folder is
    /// refused, as is the top folder of any diffusers pipeline.
    pub fn like(original: &ModelFiles, folder: impl Into<Destination>) -> Result<Self> {
        Self::with(&original.group, ModelAssets::of(original)?).in_folder(folder)
    }

    fn with(group: &Group, assets: ModelAssets) -> Self {
        let (prefix, notes, room) = Default::default();
        let options = Options { assets, dtype: None, max_file_size: None, prefix, notes };
        Self { to: "".into(), group: group.clone(), options, writer: None, room, _lock: None }
    }

    /// The same export, with the same buffers, for another folder. It waits for the save in flight.
    pub fn in_folder(mut self, folder: impl Into<Destination>) -> Result<Self> {
        self.wait()?;
        (self.to, self.room, self._lock) = (folder.into(), Mutex::default(), None);
        // Another rank may still be finishing an export that it dropped, whose scratch folder must
        // not be removed as a leftover.
        self.group.barrier()?;
        let folder = &self.to.folder;
        self.group.share(|| {
            self.to.check(&self.options.assets)?;
            make_folder(folder, "a model")?;
            self._lock = Lock::for_output(folder)?;
            // Taking the job's lock removes what killed jobs left unfinished.
            drop(Lock::for_job(folder, Duration::ZERO)?);
            let _in_use = Lock::for_export(folder);
            write_synced(&Scratch::new(folder)?.0.join("probe"), b"probe")
        })?;
        if self.writer.is_some() {
            self.check_shared()?;
        }
        Ok(self)
    }

    fn check_shared(&self) -> Result<()> {
        let _in_use = (self.group.rank() == 0).then(|| Lock::for_export(&self.to.folder));
        check_shared(&self.to.folder, &self.group)
    }

    pub(crate) fn check_is_not(&self, original: Option<&Path>) -> Result<()> {
        self.to.check_is_not(original)
    }

    /// Adds a small file of the program's own, such as its settings. The file is saved with each
    /// model or adapter, and set aside with it.
    pub fn note(mut self, name: &str, bytes: &[u8]) -> Self {
        self.options.notes.insert(name.into(), bytes.into());
        self
    }

    /// Saves weights and optimizer state as `dtype`. By default a weight has the dtype that it was
    /// loaded from, and any other tensor keeps its own. Buffers always keep theirs. A value that
    /// overflows f16 fails the save.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.options.dtype = Some(dtype);
        self
    }

    /// Splits a save of more than `bytes` of tensors over several files, with an index. A larger
    /// tensor gets a file to itself. `u64::MAX` means one file. The default is 1,024,000,000, but a
    /// model that came as one file with a name of its own stays one file.
    pub fn max_file_size(mut self, bytes: u64) -> Self {
        self.options.max_file_size = Some(bytes);
        self
    }

    /// Puts `prefix`, such as `"transformer."`, before the name of every tensor.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.options.prefix = prefix.into();
        self
    }

    /// Makes each save return once the shards are copied, and write while training goes on; see
    /// [`wait`](Self::wait). All ranks must then share the disk, which needs room for the shards too.
    pub fn asynchronous(mut self) -> Result<Self> {
        self.check_shared()?;
        let mut writer = Writer::new(&self.group);
        writer.asynchronous = true;
        self.writer.get_or_insert(Mutex::new(writer));
        Ok(self)
    }

    /// Fails now if [`save`](Self::save) would refuse this model or the disk has no room for it, and holds
    /// that room until the next save.
    pub fn reserve(&self, model: &dyn Network) -> Result<()> {
        self.reserve_for(ExportKind::Model, model)
    }

    /// [`reserve`](Self::reserve), for [`save_adapter`](Self::save_adapter).
    pub fn reserve_adapter(&self, model: &dyn Network) -> Result<()> {
        self.reserve_for(ExportKind::Adapter, model)
    }

    fn reserve_for(&self, kind: ExportKind, model: &dyn Network) -> Result<()> {
        let (_, plan) = self.plan(kind, |saver| saver.state(STATE_NAME, &model))?;
        self.room.lock().clear();
        self.group.share(|| {
            reserve::hold_space(&self.to.folder, &plan).map(|room| *self.room.lock() = room)
        })
    }

    /// Saves a whole model, one tensor at a time and a tied one once. LoRA adapters are merged in.
    pub fn save(&self, model: &dyn Network) -> Result<()> {
        self.run(ExportKind::Model, |saver| saver.state(STATE_NAME, &model))
    }

    /// Saves a model's LoRA adapters alone, for PEFT, with the tokenizer and a model card. A diffusion
    /// model's are saved for diffusers too and, if ComfyUI's names for it are known, for ComfyUI and musubi-tuner.
    ///
    /// Trained rows of tokens go with them, and so does the whole of each module with a weight that is not
    /// the base's, such as a new head. A module that also has an adapter cannot be saved so, nor can any for
    /// diffusers. [`reserve_adapter`](Self::reserve_adapter) says that before training.
    pub fn save_adapter(&self, model: &dyn Network) -> Result<()> {
        self.run(ExportKind::Adapter, |saver| saver.state(STATE_NAME, &model))
    }

    /// Saves a state such as an optimizer or a schedule, for [`super::Import`]. Its tensors go
    /// unsharded, by their weights' names, in `<name>.safetensors`, and its values in
    /// `<name>.json`.
    pub fn save_state(&self, name: &str, state: &dyn State) -> Result<()> {
        state_files(name)?;
        self.run(ExportKind::State(name.into()), |saver| saver.state(STATE_NAME, state))
    }

    /// Returns once the last save is in its folder. If it failed, every rank returns the error.
    ///
    /// The next save waits too, and so does dropping, which can only log an error.
    pub fn wait(&self) -> Result<()> {
        self.writer.as_ref().map_or(Ok(()), |writer| writer.lock().wait())
    }

    fn plan(
        &self,
        kind: ExportKind,
        collect: impl FnOnce(&mut Saver) -> Result<()>,
    ) -> Result<(Contents, Plan)> {
        let contents = Contents::of(&self.group, None, collect)?;
        let has_codes = contents.tensors.values().any(|entry| entry.code.is_some());
        if has_codes && self.writer.is_some() && matches!(kind, ExportKind::Model) {
            refuse!(
                "an asynchronous export would hold all of an 8-bit base in f32 at once; save the adapter, or use an export that is not asynchronous"
            );
        }
        let (networks, tensors) = (&contents.networks, &contents.tensor_infos());
        let sources = Sources {
            name: STATE_NAME,
            overlay: None,
            networks,
            tensors,
            values: &contents.values,
        };
        let plan = kind.plan(&sources, &self.options)?;
        Ok((contents, plan))
    }

    fn run(&self, kind: ExportKind, collect: impl FnOnce(&mut Saver) -> Result<()>) -> Result<()> {
        let (mut contents, plan) = self.plan(kind, collect)?;
        self.room.lock().clear();
        let Some(writer) = &self.writer else { return self.gather_and_write(&plan, &contents) };

        // A background thread may start no collective, so the ranks save a checkpoint, and the last
        // to finish converts it.
        let keys = std::collections::BTreeSet::from_iter(plan.items().flat_map(|item| item.keys()));
        contents.tensors.retain(|key, _| keys.contains(key.as_str()));
        contents.networks.clear();
        let (to, in_use) = (self.to.clone(), Lock::for_export(&self.to.folder));
        let finish = move |shards: &Path| {
            // Each rank's lock lasts as long as its part in the save.
            let _in_use = &in_use;
            let reader = Reader::open(shards)?;
            write_plan(&to, &plan, |key| reader.whole(key)).inspect(|()| discard(shards))
        };
        let job = SaveJob {
            what: "an export".into(),
            parent: self.to.folder.clone(),
            keep: None,
            best: None,
            step: 0,
            settings: Value::Null,
            finish: Box::new(finish),
        };
        writer.lock().save(job, contents)
    }

    fn gather_and_write(&self, plan: &Plan, contents: &Contents) -> Result<()> {
        let whole = |key: &str| match &contents.tensors[key] {
            entry @ Entry { layout: Some(layout), .. } if layout.is_first_replica() => {
                match entry.values()? {
                    // Only floats are gathered, and f32 holds every byte exactly.
                    bytes if bytes.dtype() == DType::U8 => Ok(layout
                        .gather(&bytes.to_dtype(DType::F32)?, Float::F32)?
                        .to_dtype(DType::U8)?),
                    values => layout.gather(&values, float_of(values.dtype())?),
                }
            }
            Entry { tensor, .. } => Ok(tensor.clone()),
        };
        let mut output = (self.group.rank() == 0).then(|| Output::new(&self.to, plan));
        for item in plan.items() {
            // After a failed write rank 0 goes on gathering, so that the job survives.
            let inputs = item.keys().into_iter().map(whole).collect::<Result<Vec<_>>>()?;
            output = output.map(|output| output?.write(item, &inputs));
        }
        self.group.share(|| output.map_or(Ok(()), |output| output?.publish()))
    }

    /// On rank 0: writes an export from tensors that need no other rank, as a checkpoint's do.
    pub(crate) fn write_from(
        &self,
        kind: ExportKind,
        sources: &Sources,
        options: &Options,
        whole: impl Fn(&str) -> Result<Tensor>,
    ) -> Result<()> {
        self.to.check(&options.assets)?;
        write_plan(&self.to, &kind.plan(sources, options)?, whole)
    }
}

/// The name of the one state that an export collects.
const STATE_NAME: &str = "export";

fn write_plan(to: &Destination, plan: &Plan, whole: impl Fn(&str) -> Result<Tensor>) -> Result<()> {
    let mut output = Output::new(to, plan)?;
    for item in plan.items() {
        output = output
            .write(item, &item.keys().into_iter().map(&whole).collect::<Result<Vec<_>>>()?)?;
    }
    output.publish()
}

impl std::fmt::Debug for Export {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { to, options, .. } = self;
        f.debug_struct("Export")
            .field("folder", &to.folder)
            .field("options", options)
            .finish_non_exhaustive()
    }
}
