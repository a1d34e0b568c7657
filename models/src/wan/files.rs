//! Finding a Wan's config and weights, in any of the layouts that it is published in.

use std::path::Path;

use candle_fsdp::{Error, Group, ModelFiles, Result, Source, Variant};
use serde_json::{Map, Value};

use super::shapes::Shapes;
use super::{Expert, WanConfig, expert, original};

const UNNAMED_EXPERT: &str = "it is image-to-video without CLIP, and so one of the two models of \
    Wan 2.2 I2V-A14B: say which with `expert: high` or `expert: low`";

/// Opens a Wan in diffusers' layout, in Wan-AI's original one, or as one file with no config. Every rank
/// must call it, and rank 0 alone reads.
///
/// The files load into [`super::Wan`] whatever their names, and exports like them get the same layout.
/// Wan 2.2 A14B needs an `expert`, which picks the weights and sets [`WanConfig::sigmas`]. An export of
/// one says itself which it is.
pub fn open(
    source: Source,
    expert: Option<Expert>,
    group: &Group,
) -> Result<(ModelFiles, WanConfig)> {
    Found::new(source, expert, true, group)?.describe(true)
}

/// [`open`] for when the weights will not be loaded. It downloads none if there is a config: what that
/// leaves out is then as in the released models.
pub fn open_config(
    source: Source,
    expert: Option<Expert>,
    group: &Group,
) -> Result<(ModelFiles, WanConfig)> {
    Found::new(source, expert, false, group)?.describe(false)
}

/// Refuses to save a model in a folder that is meant for both of A14B's experts, or for the other one.
/// Every rank must call it, and rank 0 alone looks. An export like the files of [`open`] checks this itself.
pub fn check_output(folder: &Path, config: &WanConfig, group: &Group) -> Result<()> {
    group.share(|| Variant::check_folder(Expert::variant_of(config).as_ref(), folder))
}

/// The files of one transformer.
struct Found {
    source: Source,
    place: Place,
    files: ModelFiles,
    /// The `model_index.json` of the diffusers pipeline that holds the transformer; empty if none does.
    pipeline: Map<String, Value>,
    expert: Option<Expert>,
}

/// The last parts of a model's path.
struct Place {
    folder: String,
    file: Option<String>,
}

impl Place {
    fn of(source: &Source, group: &Group) -> Result<Self> {
        // `.` has a name only in rank 0's working directory.
        let path = group.share(|| {
            std::path::absolute(source.to_string()).map(|path| path.to_string_lossy().into_owned())
        })?;
        let mut parts =
            path.rsplit('/').filter(|part| !part.is_empty()).map(String::from).peekable();
        let file = parts.next_if(|part| part.ends_with(".safetensors"));
        Ok(Self { folder: parts.next().unwrap_or_default(), file })
    }
}

impl Found {
    fn new(
        mut source: Source,
        mut expert: Option<Expert>,
        loads_weights: bool,
        group: &Group,
    ) -> Result<Self> {
        let mut files = ModelFiles::open(source.clone(), group)?;
        let mut pipeline = files.pipeline_config()?.unwrap_or_default();
        let mut place = Place::of(&source, group)?;
        if let Some(folder_of) = expert_folders(&place, &files, &pipeline)? {
            let [high, low] = Expert::BOTH.map(folder_of);
            let expert = expert.ok_or_else(|| {
                wrong_expert(&source, format!(
                    "it is a Wan 2.2 A14B, whose two models are trained apart: choose `expert: high` ({high}/) or `expert: low` ({low}/)"
                ))
            })?;
            place.folder = folder_of(expert).into();
            source = source.join(&place.folder);
            files = ModelFiles::open(source.clone(), group)?;
        }
        let is_in_reach = loads_weights || !files.is_on_hub();
        let header = if is_in_reach { files.metadata()? } else { Default::default() };
        if let Some((marked, boundary)) = Expert::marked_in(&header) {
            if expert.replace(marked).is_some_and(|given| given != marked) {
                let cause = format!(
                    "it was exported as the {marked}-noise model of Wan 2.2 A14B, so it needs `expert: {marked}`"
                );
                return Err(wrong_expert(&source, cause));
            }
            pipeline.extend(boundary.map(|boundary| ("boundary_ratio".into(), boundary.into())));
            return Ok(Self { source, place, files, pipeline, expert });
        }
        let found = Self { source, place, files, pipeline, expert };
        found.check_expert(group).map_err(|cause| wrong_expert(&found.source, cause))?;
        Ok(found)
    }

    /// Refuses a choice of expert that the files' names contradict. An expert that is trained on the other's
    /// timesteps, or on all, is spoilt without a sign.
    fn check_expert(&self, group: &Group) -> std::result::Result<(), String> {
        let Place { folder, file } = &self.place;
        let named = file.as_deref().and_then(Expert::named_in).or_else(|| {
            match expert::has_two(&self.pipeline) {
                true => in_pipeline(folder),
                // A lone `transformer` may be of any Wan, but only A14B has a second.
                false if in_pipeline(folder) == Some(Expert::Low) => Some(Expert::Low),
                false => Expert::named_in(folder),
            }
        });
        match (named, self.expert) {
            (Some(named), given) if given != Some(named) => Err(format!(
                "by its name it is the {named}-noise model of Wan 2.2 A14B, so it needs `expert: {named}`"
            )),
            (None, Some(_)) if !self.pipeline.is_empty() => {
                Err("its pipeline has one transformer, and so no experts: leave out `expert`"
                    .into())
            }
            (None, Some(given)) if group.rank() == 0 => {
                candle_fsdp::warn!(
                    "nothing shows that {} is the {given}-noise model of Wan 2.2 A14B, but it is taken for that",
                    self.source
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn describe(self, loads_weights: bool) -> Result<(ModelFiles, WanConfig)> {
        let Self { source, place, mut files, pipeline, expert } = self;
        let unusable = |cause| unusable(&source, cause);
        let mut keys: Map<String, Value> = match files.has_config() {
            true => files.config()?,
            false => Map::from_iter([("_class_name".into(), original::CLASS.into())]),
        };
        let is_original = original::is_config(&keys);
        let is_in_reach = loads_weights || !files.is_on_hub() || !files.has_config();
        // Diffusers' config is complete, and its own files have its names.
        let wants_shapes = is_in_reach && (is_original || place.file.is_some());
        match if wants_shapes { files.shapes()? } else { None } {
            Some(shapes) => {
                let shapes = Shapes::new(shapes).map_err(unusable)?;
                shapes.check_all_are_known(files.has_config()).map_err(unusable)?;
                if is_original {
                    shapes.complete(&mut keys).map_err(unusable)?;
                }
                files = files.renamed(shapes.names);
            }
            None if wants_shapes && place.file.is_some() => {
                return Err(unusable("there is no such file".into()));
            }
            None if is_original => {
                // With no weights either, this says that the config is missing.
                files.config::<Value>()?;
                if loads_weights {
                    return Err(unusable("it has a config.json but no weights".into()));
                }
                // Both generations say `i2v`, and only the one without experts takes CLIP's tokens.
                keys.extend(expert.map(|_| ("image_dim".into(), Value::Null)));
                files = files.renamed(original::names());
            }
            None => {}
        }
        let mut config = WanConfig::try_from(keys).map_err(unusable)?;
        config.0.expand_timesteps |= pipeline.get("expand_timesteps") == Some(&true.into());
        expert
            .iter()
            .try_for_each(|expert| expert.apply(&mut config, &pipeline))
            .map_err(|cause| wrong_expert(&source, cause))?;
        // A pipeline says itself whether it has experts.
        if loads_weights && expert.is_none() && pipeline.is_empty() && expert::is_one(&config) {
            return Err(wrong_expert(&source, UNNAMED_EXPERT.into()));
        }
        Ok((files.comfyui_names(original::names()).variant(Expert::variant_of(&config)), config))
    }
}

type FolderOf = fn(Expert) -> &'static str;

/// What the two experts' folders are called, if `files` is the folder that has them.
fn expert_folders(
    place: &Place,
    files: &ModelFiles,
    pipeline: &Map<String, Value>,
) -> Result<Option<FolderOf>> {
    if place.file.is_some() {
        return Ok(None);
    }
    if expert::has_two(pipeline) && in_pipeline(&place.folder).is_none() {
        return Ok(Some(Expert::pipeline_folder));
    }
    // Even beside a model at the top, which would otherwise pass for either expert.
    for expert in Expert::BOTH {
        if files.read_if_present(&expert.original_config())?.is_some() {
            return Ok(Some(Expert::original_folder));
        }
    }
    Ok(None)
}

fn in_pipeline(folder: &str) -> Option<Expert> {
    Expert::BOTH.into_iter().find(|expert| expert.pipeline_folder() == folder)
}

fn unusable(source: &Source, cause: String) -> Error {
    Error::Load(format!("cannot use {source}: {cause}"))
}

fn wrong_expert(source: &Source, cause: String) -> Error {
    Error::argument("expert", unusable(source, cause).to_string())
}
