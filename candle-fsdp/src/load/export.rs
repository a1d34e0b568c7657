//! Writing a sharded model as a folder that `from_pretrained` loads.

use std::collections::HashMap;
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use candle_core::{DType, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value};
use tempfile::NamedTempFile;

use super::ModelFiles;
use super::catalog::WEIGHTS;
use super::files::CONFIG;
use crate::memory::{Float, dtype_of, float_of, to_bytes};
use crate::shard::Param;
use crate::{Error, Group, Result, Sharded};

/// What a model needs beside its weights and config, if it has them.
const COMPANIONS: [&str; 9] = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];

/// A folder on rank 0's disk that a model is going to be saved in.
///
/// Make it before training: whatever can be checked or fetched is, then. Every rank must make the
/// same calls.
#[derive(Debug)]
pub struct Export {
    folder: PathBuf,
    weights_name: &'static str,
    dtype: Option<DType>,
    /// On rank 0.
    config: Option<Map<String, Value>>,
    companions: Vec<(&'static str, Vec<u8>)>,
}

enum Part<'a> {
    Weight(&'a Param, Float),
    Buffer(Tensor),
}

impl Export {
    /// For the weights alone, as `model.safetensors`. The folder is made if it is not there.
    pub fn new(folder: impl Into<PathBuf>, group: &Group) -> Result<Self> {
        let export = Self::named(folder.into(), WEIGHTS[0]);
        group.share(|| export.prepare_folder())?;
        Ok(export)
    }

    /// For the weights under the name that the library of `original` looks for, with its config and
    /// tokenizer. The original's own folder is refused.
    pub fn like(original: &ModelFiles, folder: impl Into<PathBuf>) -> Result<Self> {
        let config: Map<String, Value> = original.config()?;
        let of_diffusers = config.contains_key("_class_name");
        let mut export = Self {
            config: Some(config),
            ..Self::named(folder.into(), WEIGHTS[usize::from(of_diffusers)])
        };
        original.group.share(|| {
            let original_folder =
                original.fetch(CONFIG)?.and_then(|path| path.parent()?.canonicalize().ok());
            if original_folder.is_some() && original_folder == export.folder.canonicalize().ok() {
                return Err(Error::Load(format!(
                    "saving in {} would overwrite the original model",
                    export.folder.display()
                )));
            }
            for name in COMPANIONS.into_iter().filter(|_| !of_diffusers) {
                export.companions.extend(original.read_here(name)?.map(|bytes| (name, bytes)));
            }
            if !of_diffusers
                && original.is_offline()
                && !export.companions.iter().any(|(name, _)| name.starts_with("tokenizer"))
            {
                tracing::warn!("{}, so none will be saved", original.lacks("tokenizer"));
            }
            export.prepare_folder()
        })?;
        Ok(export)
    }

    /// Saves every weight as `dtype`, not in the dtype that it was loaded from.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Gathers and writes one tensor at a time, a tied one once. Each file appears whole or not at all.
    pub fn save<M>(&self, model: &Sharded<M>) -> Result<()> {
        let (all, float) = (model.mesh().all(), self.dtype.map(float_of).transpose()?);
        let weights = model
            .params()
            .iter()
            .map(|param| (&param.name, Part::Weight(param, float.unwrap_or(param.stored))));
        let buffers =
            model.buffers().iter().map(|(name, buffer)| (name, Part::Buffer(buffer.detach())));
        let mut parts: Vec<(&String, Part)> = weights.chain(buffers).collect();
        // The widest first, which keeps every tensor aligned.
        parts.sort_by_key(|(name, part)| (std::cmp::Reverse(part.dtype().size_in_bytes()), *name));

        let header = header(&parts)?;
        let mut file = None;
        all.share(|| self.start_file(&header).map(|started| file = Some(started)))?;
        // After a failed write rank 0 goes on gathering, so that the job survives to try elsewhere.
        let mut written = Ok(());
        for (_, part) in &parts {
            let mut write = |bytes: &[u8]| {
                if let (Some(file), Ok(())) = (&mut file, &written) {
                    written = file.write_all(bytes);
                }
            };
            match part {
                Part::Weight(param, float) if param.layout.is_first_replica() => {
                    write(&to_bytes(&model.gather(param, *float)?)?)
                }
                Part::Weight(..) => {}
                Part::Buffer(buffer) => write(&to_bytes(buffer)?),
            }
        }
        all.share(|| {
            written.map_err(Error::io(self.folder.join(self.weights_name)))?;
            let largest =
                parts.iter().max_by_key(|(_, part)| part.shape().iter().product::<usize>());
            self.write_companions(largest.map(|(_, part)| part.dtype()))?;
            file.map_or(Ok(()), |file| self.publish(file, self.weights_name))
        })
    }

    fn named(folder: PathBuf, weights_name: &'static str) -> Self {
        Self { folder, weights_name, dtype: None, config: None, companions: Vec::new() }
    }

    fn prepare_folder(&self) -> Result<()> {
        let index = self.folder.join(format!("{}.index.json", self.weights_name));
        if index.exists() {
            return Err(Error::Load(format!(
                "{} is another model's, and would be loaded in place of this one",
                index.display()
            )));
        }
        if self.folder.is_file() {
            return Err(Error::Load(format!(
                "{} is a file, but a model is saved in a folder",
                self.folder.display()
            )));
        }
        std::fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
        self.start_file(&[]).map(drop)
    }

    fn write_companions(&self, dtype: Option<DType>) -> Result<()> {
        for (name, bytes) in &self.companions {
            self.publish(self.start_file(bytes)?, name)?;
        }
        let Some(mut config) = self.config.clone() else { return Ok(()) };
        let name = match dtype {
            Some(DType::BF16) => "bfloat16",
            Some(DType::F16) => "float16",
            _ => "float32",
        };
        // transformers loads in the dtype that the config names.
        for key in ["dtype", "torch_dtype"] {
            config.entry(key).and_modify(|value| *value = name.into());
        }
        self.publish(self.start_file(format!("{:#}\n", Value::Object(config)).as_bytes())?, CONFIG)
    }

    fn start_file(&self, bytes: &[u8]) -> Result<NamedTempFile> {
        let start = || -> std::io::Result<_> {
            let mut file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(&self.folder)?;
            file.write_all(bytes).map(|()| file)
        };
        start().map_err(Error::io(&self.folder))
    }

    fn publish(&self, file: NamedTempFile, name: impl AsRef<Path>) -> Result<()> {
        let path = self.folder.join(name);
        file.as_file()
            .sync_all()
            .and_then(|()| Ok(file.persist(&path)?))
            .map(drop)
            .map_err(Error::io(path))
    }
}

impl Part<'_> {
    fn dtype(&self) -> DType {
        match self {
            Self::Weight(_, float) => dtype_of(*float),
            Self::Buffer(buffer) => buffer.dtype(),
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Weight(param, _) => param.whole.dims(),
            Self::Buffer(buffer) => buffer.dims(),
        }
    }
}

fn header(parts: &[(&String, Part)]) -> candle_core::Result<Vec<u8>> {
    let mut end = 0;
    let infos = parts.iter().map(|(name, part)| {
        let start = end;
        end += part.shape().iter().product::<usize>() * part.dtype().size_in_bytes();
        (
            name.to_string(),
            TensorInfo {
                dtype: part.dtype().into(),
                shape: part.shape().into(),
                data_offsets: (start, end),
            },
        )
    });
    let metadata =
        Metadata::new(Some(HashMap::from([("format".into(), "pt".into())])), infos.collect())?;
    let mut json = serde_json::to_vec(&metadata).map_err(candle_core::Error::wrap)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
