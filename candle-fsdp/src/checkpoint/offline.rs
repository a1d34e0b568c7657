//! One checkpoint, opened without the run that saved it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use candle_core::Tensor;
use serde_json::Value;

use super::format::{
    Best, MANIFEST, NetworkInfo, Reader, Unreadable, digest, file_key, from_exact,
};
use super::hub::{Export, ExportKind, Options, Sources};
use super::run::{Restored, Resumed, folder, restore};
use super::state::{ModelAssets, Provenance, State, other_models};
use crate::comm::Group;
use crate::error::{Error, Result, some_of};
use crate::load::file_names::{CONFIG, TEMPLATES, is_tokenizer_file};
use crate::load::{Catalog, ModelFiles, VOCABULARY};

/// A checkpoint on this host's disk, to be described (through `Display`), verified or converted.
pub struct Checkpoint {
    reader: Reader,
    network: Option<String>,
    weights: Option<String>,
    base: Option<ModelFiles>,
}

impl Checkpoint {
    /// Opens a checkpoint's own folder, or the newest one in a run's folder. It checks the manifest and
    /// the sizes of the files, and reads no tensor.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let reader = Reader::open(&newest_in(path.as_ref())?)?;
        Ok(Self { reader, network: None, weights: None, base: None })
    }

    /// Opens the checkpoint that a run has kept as its [best](super::Checkpoints::save_if_best), given the
    /// run's folder.
    pub fn open_best(run: impl AsRef<Path>) -> Result<Self> {
        let newest = Self::open(&run)?;
        let Some(Best { step, .. }) = newest.reader.manifest.best else {
            return Err(newest
                .error("its run had no validation loss, so it kept no best checkpoint".into()));
        };
        Self::open(folder::path_of(newest.reader.folder.parent().unwrap_or(run.as_ref()), step))
    }

    /// Loads the checkpoint that [`open`](Self::open) would find into `states`, on every rank of `group`,
    /// and changes nothing on the disk. This is how a new run starts from another's state.
    pub fn load(
        path: impl AsRef<Path>,
        group: &Group,
        states: &mut [(&str, &mut dyn State)],
    ) -> Result<Resumed> {
        let path =
            group.share(|| newest_in(path.as_ref()).map(std::path::PathBuf::into_os_string))?;
        match restore(path.as_ref(), group, &mut Provenance::default(), states)? {
            Restored::Whole(resumed, _) => Ok(resumed.logged(group)),
            Restored::Damaged(cause) => Err(Unreadable::Damaged(cause).into()),
        }
    }

    /// The step that it was saved with.
    pub fn step(&self) -> u64 {
        self.reader.manifest.step
    }

    /// Checks every byte against its checksum.
    pub fn verify(&self) -> Result<()> {
        self.reader.verify()
    }

    /// Picks the network to convert, by the name that it was saved under, if there are several.
    pub fn network(self, name: impl Into<String>) -> Self {
        Self { network: Some(name.into()), ..self }
    }

    /// Converts the weights that `state` holds, such as a moving average, in place of the network's.
    pub fn weights(self, state: impl Into<String>) -> Self {
        Self { weights: Some(state.into()), ..self }
    }

    /// The model that has the frozen weights, which a checkpoint does not store.
    pub fn base(self, base: &ModelFiles) -> Self {
        Self { base: Some(base.clone()), ..self }
    }

    /// Writes what [`Export::save`] would have, one tensor at a time. `export` must be made for a
    /// single rank. It gets the checkpoint's config and tokenizer if it has no config of its own,
    /// or lacks the run's [`crate::Renaming`].
    pub fn convert(&self, export: &Export) -> Result<()> {
        self.write(ExportKind::Model, export)
    }

    /// [`convert`](Self::convert), for what [`Export::save_adapter`] would have written. This needs
    /// no base, unless a module that is saved whole has a frozen weight.
    pub fn convert_adapter(&self, export: &Export) -> Result<()> {
        self.write(ExportKind::Adapter, export)
    }

    fn write(&self, kind: ExportKind, export: &Export) -> Result<()> {
        if export.group.size() > 1 {
            return Err(Error::Invalid("a checkpoint is converted by one rank alone".into()));
        }
        let (manifest, (name, network)) = (&self.reader.manifest, self.chosen()?);
        let is_overlaid = |state: &str| {
            network
                .weights
                .keys()
                .any(|name| manifest.tensors.contains_key(&format!("{state}/{name}")))
        };
        if let Some(state) = self.weights.as_ref().filter(|state| !is_overlaid(state)) {
            return Err(
                self.error(format!("it has no state `{state}` that holds weights of `{name}`"))
            );
        }
        if let Some(origin) = &network.origin {
            // A relative name still finds a model that has moved together with its run.
            export.check_is_not(Some(Path::new(&origin.name)))?;
            export.check_is_not(origin.folder.as_deref().map(Path::new))?;
        }
        // Files that were opened without the run's names would give a config that the tensors do not fit.
        let naming = network.origin.as_ref().map(|origin| &origin.naming);
        let names_of_run = naming.filter(|naming| naming.renames());
        let own = &export.options.assets;
        let is_described = own.naming.renames() || (own.config.is_some() && names_of_run.is_none());
        let of_run = self.assets(name, network)?;
        let mut assets = if is_described { own } else { &of_run }.clone();
        assets.take_replacements(&of_run);
        let sources = Sources {
            name,
            overlay: self.weights.as_deref(),
            networks: &manifest.networks,
            tensors: &manifest.tensors,
            values: &BTreeMap::new(),
        };
        let as_in_run = |base: &ModelFiles| match names_of_run.filter(|_| !base.naming.renames()) {
            Some(naming) => base.clone().renamed(naming.weights.clone()),
            None => base.clone(),
        };
        let mut base = self.base.as_ref().map(as_in_run);
        // The run may have added tokens, whose rows the base lacks.
        let config = Value::from(of_run.parsed_config());
        let vocabulary = VOCABULARY.iter().find_map(|place| config.pointer(place)?.as_u64());
        if let Some(size) = vocabulary.filter(|_| of_run.replaced.iter().any(|name| name == CONFIG))
        {
            base = base.map(|base| base.grow_vocabulary(size as usize)).transpose()?;
        }
        if let Some(base) = &base {
            (assets.paths, assets.other_models) = (base.paths(), other_models(base)?);
        }
        let base = base.as_ref().map(Catalog::of).transpose()?;
        let whole = |key: &str| match manifest.tensors.contains_key(key) {
            true => self.reader.whole(key),
            false => self.frozen(network, &key[name.len() + 1..], base.as_ref(), &export.group),
        };
        export.write_from(kind, &sources, &Options { assets, ..export.options.clone() }, whole)
    }

    fn chosen(&self) -> Result<(&String, &NetworkInfo)> {
        let networks = &self.reader.manifest.networks;
        let chosen = match &self.network {
            Some(name) => networks.get_key_value(name),
            None => networks.first_key_value().filter(|_| networks.len() == 1),
        };
        let names: Vec<_> = networks.keys().collect();
        chosen.ok_or_else(|| self.error(format!("name one of its networks: [{}]", some_of(&names))))
    }

    fn assets(&self, name: &str, network: &NetworkInfo) -> Result<ModelAssets> {
        let Some(origin) = &network.origin else { return Ok(ModelAssets::default()) };
        let mut files = BTreeMap::new();
        // Only a tokenizer's usual names are taken, so that a manifest cannot point outside the folder.
        for file in origin.files.iter().filter(|file| is_tokenizer_file(file)) {
            let bytes =
                self.reader.whole(&format!("{name}/{}", file_key(file)))?.to_vec1::<u8>()?;
            files.insert(file.clone(), bytes.into());
        }
        let folder = origin.folder.clone().map(Into::into);
        Ok(ModelAssets {
            source: origin.name.clone(),
            folder,
            replaced: origin.replaced.clone(),
            config: origin.config.clone(),
            files,
            naming: origin.naming.clone(),
            ..ModelAssets::default()
        })
    }

    /// Reads a frozen weight from the base model, and checks it against the checkpoint's digest.
    fn frozen(
        &self,
        network: &NetworkInfo,
        name: &str,
        base: Option<&Catalog>,
        group: &Group,
    ) -> Result<Tensor> {
        let weight =
            network.weights.get(name).ok_or_else(|| self.error(format!("it has no `{name}`")))?;
        let Some(base) = base else {
            let was = network.origin.as_ref().map(|origin| format!(", which was {}", origin.name));
            return Err(self.error(format!(
                "it does not store frozen weights, such as `{name}`; give the base model{}",
                was.unwrap_or_default()
            )));
        };
        let shape = weight.shape.clone().into();
        // A tied weight may be stored under its other name alone, and then its digest finds it.
        let alike = base.entries.iter().filter(|(_, entry)| base.fits(entry, &weight.shape));
        let others = alike
            .map(|(key, _)| key.as_str())
            .filter(|_| base.find(name, &shape).is_ok_and(|own| own.is_none()));
        for stored in
            others.map(|key| base.find(key, &shape)).chain([base.get(name, &shape).map(Some)])
        {
            let values = stored?.map(|stored| stored.broadcast(&shape, group)).transpose()?;
            if let Some(values) = values
                && weight.digest == Some(digest::of_weight(&values)?)
            {
                return Ok(values);
            }
        }
        Err(self.error(format!("its base is not {}, whose `{name}` has other values", base.name)))
    }

    fn error(&self, cause: String) -> Error {
        Error::Checkpoint(format!("{}: {cause}", self.reader.folder.display()))
    }
}

fn newest_in(path: &Path) -> Result<std::path::PathBuf> {
    if path.is_file() {
        return Err(Error::Invalid(format!(
            "{} is a file, but a checkpoint is a folder",
            path.display()
        )));
    }
    match folder::steps(path)?.first() {
        _ if path.join(MANIFEST).exists() => Ok(path.into()),
        Some(step) => Ok(folder::path_of(path, *step)),
        None => Err(Error::Checkpoint(format!(
            "{} has neither a {MANIFEST} nor checkpoints",
            path.display()
        ))),
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Reader { folder, manifest, indices, .. } = &self.reader;
        let (format, step, ranks) = (manifest.format, manifest.step, manifest.ranks);
        let bytes: u64 = indices.iter().map(|index| index.bytes).sum();
        let folder = folder.display();
        write!(f, "{folder}: step {step}, format {format}, {bytes} bytes from {ranks} rank(s)")?;
        if let Some(Best { step, loss }) = manifest.best {
            write!(f, "\nthe best checkpoint so far is of step {step}, with a loss of {loss}")?;
        }
        for (name, network) in &manifest.networks {
            let weights = || network.weights.values();
            let elements: f64 = weights()
                .map(|weight| weight.shape.iter().map(|dim| *dim as f64).product::<f64>())
                .sum();
            let (count, buffers) = (weights().count(), network.buffers.len());
            let frozen = weights().filter(|weight| weight.digest.is_some()).count();
            write!(f, "\nnetwork `{name}`: {elements} elements in {count} weights")?;
            write!(f, " ({frozen} frozen and not stored), {buffers} buffers")?;
            network
                .lora_alpha
                .iter()
                .try_for_each(|alpha| write!(f, ", LoRA with alpha {alpha}"))?;
            network.origin.iter().try_for_each(|origin| write!(f, ", from {}", origin.name))?;
        }
        let mut states: BTreeMap<&str, [usize; 2]> = BTreeMap::new();
        let tensors = manifest.tensors.keys().map(|key| (key, 0));
        for (key, kind) in tensors.chain(indices[0].values.keys().map(|key| (key, 1))) {
            let state = key.rsplit_once('/').map_or("", |(state, _)| state);
            if !manifest.networks.contains_key(
                state.trim_end_matches(TEMPLATES).trim_end_matches('/').trim_end_matches("/files"),
            ) {
                states.entry(state).or_default()[kind] += 1;
            }
        }
        for (name, [tensors, values]) in states {
            write!(f, "\nstate `{name}`: {tensors} tensors, {values} values")?;
        }
        let settings: serde_json::Map<String, Value> =
            from_exact(&manifest.settings).unwrap_or_default();
        settings.iter().try_for_each(|(key, value)| write!(f, "\nsetting {key}: {value}"))
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Checkpoint").field(&self.reader.folder).finish()
    }
}
