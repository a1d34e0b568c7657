//! Finding a VAE's config and weights, in any of the layouts that it is published in.

use candle_fsdp::{Error, Group, ModelFiles, Result, Source};
use serde_json::{Map, Value};

use super::VaeConfig;
use super::config::{CLASS, with_defaults};
use super::shapes::Shapes;

const FOLDER: &str = "vae";

/// Opens a VAE: that of a diffusers pipeline, a folder in diffusers' layout, or one `.pth` or `.safetensors` file
/// under Wan-AI's names or diffusers'. Every rank must call it, and rank 0 alone reads.
///
/// With no VAE's config beside them, the weights' shapes give the sizes, and the statistics of the latents are those
/// of the released VAE.
pub fn open(source: Source, ranks: &Group) -> Result<(ModelFiles, VaeConfig)> {
    Found::new(source, ranks)?.describe()
}

impl VaeConfig {
    /// The config that [`open`] gives. If there is a `config.json`, no weights are downloaded or read.
    pub fn load(source: Source, ranks: &Group) -> Result<Self> {
        match Found::new(source, ranks)? {
            Found { source, keys: Some(keys), .. } => {
                keys.try_into().map_err(|cause| unusable(&source, cause))
            }
            found => Ok(found.describe()?.1),
        }
    }
}

struct Found {
    source: Source,
    files: ModelFiles,
    keys: Option<Map<String, Value>>,
}

impl Found {
    fn new(source: Source, ranks: &Group) -> Result<Self> {
        let found = Self::at(source, ranks)?;
        // A pipeline opens at its transformer, and a single file does not change its folder.
        let in_pipeline = found.keys.is_none() && !found.files.is_one_file();
        match in_pipeline
            && found.files.pipeline_config()?.is_some_and(|parts| parts.contains_key(FOLDER))
        {
            true => Self::at(found.source.subfolder(FOLDER), ranks),
            false => Ok(found),
        }
    }

    fn at(source: Source, ranks: &Group) -> Result<Self> {
        let files = ModelFiles::open(source.clone(), ranks)?;
        // In Wan-AI's releases, the config beside the VAE is the transformer's.
        let is_own = |keys: &Map<_, _>| {
            keys.get("_class_name")
                .map_or(keys.contains_key("latents_mean"), |class| class == CLASS)
        };
        let keys = files.has_config().then(|| files.config()).transpose()?.filter(is_own);
        Ok(Self { source, files, keys })
    }

    fn describe(self) -> Result<(ModelFiles, VaeConfig)> {
        let Self { source, files, keys } = self;
        let unusable = |cause| unusable(&source, cause);
        if keys.is_none() && files.has_config() && !files.is_one_file() {
            return Err(unusable(format!("its config.json is not that of an {CLASS}")));
        }
        let shapes = files
            .shapes()?
            .ok_or_else(|| unusable("there are no weights of a VAE there".into()))?;
        let shapes = Shapes::new(shapes).map_err(unusable)?;
        let keys = keys
            .map_or_else(|| shapes.config(), |keys| Ok(with_defaults(keys)))
            .map_err(unusable)?;
        let config = VaeConfig::try_from(keys.clone()).map_err(unusable)?;
        // A config with too few blocks would otherwise load, and leave the rest out.
        match shapes.sizes().map_err(unusable)?.iter().find(|(key, size)| keys[*key] != **size) {
            Some((key, size)) => Err(unusable(format!(
                "`{key}` is {} in its config.json, but {size} in its weights",
                keys[key]
            ))),
            None => Ok((files.renamed(shapes.names), config)),
        }
    }
}

fn unusable(source: &Source, cause: String) -> Error {
    Error::Load(format!("cannot use {source} as a VAE: {cause}"))
}
