//! Loading files in the Hub's layout into what is already built.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use candle_core::{DType, Shape, Tensor};
use serde_json::Value;

use super::names::{PEFT_PREFIX, state_files};
use super::peft;
use crate::checkpoint::format::with_bytes;
use crate::checkpoint::state::{Loader, Provenance, SavedState, State, overwrite};
use crate::comm::Group;
use crate::error::{Error, Result, some_of};
use crate::load::file_names::{ADAPTER_CONFIG, PEFT_ADAPTER};
use crate::load::{Catalog, ModelFiles, Strictness};
use crate::shard::{Handle, Layout, LoadReport, Network};

/// Files that [`crate::Export`] or another library wrote, to be loaded into a model or a state that is
/// already built. Rank 0 reads them piece by piece, and every rank must make the same calls.
#[derive(Clone, Debug)]
pub struct Import {
    files: ModelFiles,
    prefix: String,
    strictness: Strictness,
}

impl Import {
    /// An import from `files`, which may be in a folder or on the Hub.
    pub fn new(files: &ModelFiles) -> Self {
        Self { files: files.clone(), prefix: String::new(), strictness: Strictness::default() }
    }

    /// Takes only the names that start with `prefix`, and strips it.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// How closely the names must match a model's. A tensor that may be missing keeps its values.
    pub fn strictness(self, strictness: Strictness) -> Self {
        Self { strictness, ..self }
    }

    /// Loads a model's weights and buffers. If names or shapes do not fit, it fails before it changes any.
    /// LoRA adapters may always be missing.
    pub fn load(&self, model: &dyn Network) -> Result<LoadReport> {
        self.fill(&model.handle(), Catalog::of(&self.files)?, false)
    }

    /// Loads LoRA adapters in PEFT's layout into a model that has adapters of that rank and scale.
    pub fn load_adapter(&self, model: &dyn Network) -> Result<LoadReport> {
        let (model, files) = (model.handle(), &self.files);
        let lora = peft::lora_of(&model)?;
        let config: Value = files.parse(ADAPTER_CONFIG, &files.read(ADAPTER_CONFIG)?)?;
        let other_tokens = peft::why_other_tokens(&config, &model);
        if let Some(cause) = peft::why_incompatible(&config, lora).or(other_tokens) {
            return Err(files.invalid(ADAPTER_CONFIG, cause));
        }
        let catalog = Catalog::of_first(files, &[PEFT_ADAPTER])?.unwrapped()?.under(PEFT_PREFIX)?;
        self.fill(&model, catalog, true)
    }

    /// Loads what `catalog` has. With `adapters_only` it must have the adapters, and otherwise all
    /// but the adapters.
    pub(super) fn fill(
        &self,
        model: &Handle,
        catalog: Catalog,
        adapters_only: bool,
    ) -> Result<LoadReport> {
        let catalog = catalog.under(&self.prefix)?;
        let (mut weights, mut buffers, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        let mut unexpected: BTreeSet<String> = catalog.entries.keys().cloned().collect();
        for [first, second] in model.ties() {
            // PEFT would use the adapter's copy for one of the two, and the base's for the other.
            if adapters_only
                && catalog.entries.contains_key(first) != catalog.entries.contains_key(second)
            {
                return Err(Error::Load(format!(
                    "{} has only one of `{first}` and `{second}`, but the model ties them",
                    catalog.name
                )));
            }
            if !catalog.tie(first, second, &self.files.group)? {
                return Err(Error::Load(format!(
                    "{} has `{first}` and `{second}` with different values, but the model ties them",
                    catalog.name
                )));
            }
        }
        for name in catalog.tied_duplicates() {
            unexpected.remove(&name);
        }
        let mut find = |name: &String, shape: &Shape, is_optional: bool| {
            for part in catalog.parts_of(name, shape) {
                unexpected.remove(&part.name);
            }
            let found = catalog.find(name, shape)?;
            missing.extend((found.is_none() && !is_optional).then(|| name.clone()));
            Result::Ok(found)
        };
        for param in model.params() {
            // Rows that the files lack go on from the base's.
            let is_optional = param.is_new != adapters_only || param.rows_of.is_some();
            if let Some(stored) = find(&param.name, &param.layout.shape, is_optional)? {
                weights.push((param, stored.float().map(|_| stored)?));
            }
        }
        for (name, buffer) in model.buffers() {
            buffers
                .extend(find(name, buffer.shape(), adapters_only)?.map(|stored| (buffer, stored)));
        }
        missing.sort();
        let report = LoadReport {
            missing,
            unexpected: unexpected.into_iter().collect(),
            mismatched: Vec::new(),
        };
        self.check_strictness(&report, &catalog)?;

        model.forget_gathered()?;
        for (param, stored) in weights {
            param.mark_changed();
            param.dithered.store(false, Ordering::Relaxed);
            param.drawn.fetch_and(adapters_only, Ordering::Relaxed);
            stored.fill(&param.layout, false, |start, values| param.fill(start, values))?;
        }
        for (buffer, stored) in buffers {
            overwrite(buffer, &stored.broadcast(buffer.shape(), model.mesh().all())?)?;
        }
        Ok(report)
    }

    fn check_strictness(
        &self,
        LoadReport { missing, unexpected, .. }: &LoadReport,
        catalog: &Catalog,
    ) -> Result<()> {
        let fits = match self.strictness {
            Strictness::Strict => missing.is_empty() && unexpected.is_empty(),
            Strictness::AllowUnexpected => missing.is_empty(),
            Strictness::NonStrict => unexpected.len() < catalog.entries.len(),
        };
        if fits {
            return Ok(());
        }
        Err(Error::Load(format!(
            "{} does not fit the model; missing: [{}]; unexpected: [{}]",
            catalog.name,
            some_of(missing),
            some_of(unexpected)
        )))
    }

    /// Loads what [`crate::Export::save_state`] saved under `name`, on any mesh. What `state` asks
    /// for must be there. What `state` leaves unread is a warning or, if the import is strict, an
    /// error.
    pub fn load_state(&self, name: &str, state: &mut dyn State) -> Result<()> {
        let ([tensors, values], files) = (state_files(name)?, &self.files);
        let saved: BTreeMap<String, Value> = files.parse(&values, &files.read(&values)?)?;
        let values = saved
            .into_iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(&self.prefix)?.into(), value)));
        let has_tensors = files.group.share(|| {
            Result::Ok(
                files.fetch(&tensors)?.or(files.fetch(&format!("{tensors}.index.json"))?).is_some(),
            )
        })?;
        let catalog = match has_tensors {
            true => Catalog::of_first(files, &[&tensors])?.under(&self.prefix)?,
            false => Catalog::default(),
        };
        let name = format!("`{name}` of {}", files.source);
        let stored = Exported { name, catalog, values: values.collect(), group: &files.group };
        let loaded =
            Loader::run(&stored, &mut Provenance::default(), &files.group, |from| state.load(from));
        let mut cause = loaded.failed_read.or(loaded.outcome.err()).map(|error| error.to_string());
        for warning in loaded.warnings {
            match self.strictness {
                Strictness::Strict => cause = cause.or(Some(warning)),
                _ if files.group.rank() == 0 && cause.is_none() => crate::warn!("{warning}"),
                _ => {}
            }
        }
        files.group.first_failure("an import", cause.map(Error::Load))?.map_or(Ok(()), Err)
    }
}

/// A state that `Export::save_state` wrote.
struct Exported<'a> {
    name: String,
    catalog: Catalog,
    values: BTreeMap<String, Value>,
    group: &'a Group,
}

impl SavedState for Exported<'_> {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn keys(&self) -> Vec<&String> {
        self.catalog.entries.keys().chain(self.values.keys()).collect()
    }

    fn tensor(&self, key: &str) -> Option<(DType, Vec<usize>)> {
        let entry = self.catalog.entries.get(key)?;
        Some((entry.dtype.try_into().ok()?, entry.shape.clone()))
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    fn read(&self, key: &str, layout: Option<&Layout>, out: &mut [u8]) -> Result<()> {
        let shape = Shape::from_dims(&self.catalog.entries[key].shape);
        let stored = self.catalog.get(key, &shape)?;
        let mut write = |start: usize, values: &Tensor| {
            let out = &mut out[start * values.dtype().size_in_bytes()..];
            Ok(with_bytes(values, |bytes| out[..bytes.len()].copy_from_slice(bytes))?)
        };
        match layout {
            Some(layout) => stored.fill(layout, false, write),
            None => Ok(write(0, &stored.broadcast(&shape, self.group)?)?),
        }
    }
}
