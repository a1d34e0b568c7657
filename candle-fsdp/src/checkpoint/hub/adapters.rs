//! LoRA files of other trainers, in their several spellings.

use std::collections::{BTreeMap, HashMap};

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::Init;
use serde_json::{Value, json};

use super::names::{
    COMFYUI_PREFIX, DIFFUSERS_METADATA, DIFFUSERS_PREFIX, FINETRAINERS_METADATA, KOHYA_PREFIX,
    PEFT_PREFIX,
};
use super::{Import, peft};
use crate::error::{Error, Result};
use crate::load::file_names::{ADAPTER_CONFIG, DIFFUSERS_ADAPTER, PEFT_ADAPTER};
use crate::load::{Catalog, Drawn, ModelFiles, Renaming, Source, Strictness, read_header};
use crate::pattern::lies_in;
use crate::shard::{Lora, Network, TOKEN_ROWS};

/// The prefixes that may stand before a layer's dotted name. The last is DiffSynth's.
const PREFIXES: [&str; 5] =
    [PEFT_PREFIX, DIFFUSERS_PREFIX, COMFYUI_PREFIX, "model.diffusion_model.", "pipe.dit."];

pub(super) const DOWN: &str = ".lora_A.weight";
pub(super) const UP: &str = ".lora_B.weight";
const ALPHA: &str = ".alpha";
/// Each suffix that may follow a layer's name, with our spelling of it.
const SUFFIXES: [(&str, &str); 7] = [
    (DOWN, DOWN),
    (UP, UP),
    (ALPHA, ALPHA),
    (".lora_A.default.weight", DOWN),
    (".lora_B.default.weight", UP),
    (".lora_down.weight", DOWN),
    (".lora_up.weight", UP),
];

const NO_ALPHA: &str = "it has PEFT's names, whose alpha is in the adapter_config.json beside an \
    adapter_model.safetensors, and there is none: put that back, or give `alpha`";

/// LoRA adapters to go on training from, as PEFT, diffusers, kohya's trainers, ComfyUI or DiffSynth
/// spell them. Build the model with [`lora`](Self::lora), and then [`load`](Self::load) them into it.
///
/// Rank 0 reads the files, and every rank must make the same calls.
pub struct Adapters {
    pub(super) files: ModelFiles,
    /// The tensors, under the model's names.
    pub(super) catalog: Catalog,
    /// The rank, the alpha, and all that the files change in a model.
    pub(super) lora: Lora,
}

impl Adapters {
    /// Opens a `.safetensors` file, or a folder with PEFT's or diffusers' adapter. Layers may have
    /// the names of the model in `base`, or those that ComfyUI has for it.
    ///
    /// Layers of different ranks or scales are brought to the largest rank and its scale, without
    /// changing what they compute. If no alpha is stated, it equals the rank. PEFT always states
    /// one, so files with PEFT's names and no alpha are refused.
    pub fn open(source: Source, base: &ModelFiles) -> Result<Self> {
        Self::read(source, base, None)
    }

    /// [`open`](Self::open), with the alpha that the adapters were trained with, in case the files
    /// state none.
    pub fn open_with_alpha(source: Source, base: &ModelFiles, alpha: f64) -> Result<Self> {
        Self::read(source, base, Some(alpha))
    }

    fn read(source: Source, base: &ModelFiles, given_alpha: Option<f64>) -> Result<Self> {
        let files = ModelFiles::open(source, &base.group)?;
        let names = match &files.naming.file {
            Some(file) => vec![file.as_str()],
            None => vec![PEFT_ADAPTER, DIFFUSERS_ADAPTER],
        };
        let unfit = |cause: String| {
            Error::Load(format!("{} is not a LoRA that can be trained: {cause}", files.source))
        };
        let layers = base.naming.comfyui.clone().unwrap_or_default();
        let catalog = Catalog::of_first(&files, &names)?.unwrapped()?;
        let has_peft_names = catalog.entries.keys().any(|name| name.starts_with(PEFT_PREFIX));
        let config = files.group.share(|| config_of(&files, &names))?;
        if let Some(cause) = peft::why_not_plain(&config) {
            return Err(unfit(cause));
        }
        let mut modules = peft::modules_to_save(&config, catalog.entries.keys());
        let is_kept_as_it_is = |name: &&str| {
            name.ends_with(TOKEN_ROWS) || modules.iter().any(|module| lies_in(module, name))
        };
        let is_renamed = has_peft_names && base.naming.comfyui.is_none() && base.naming.renames();
        let stored = if is_renamed { base.shapes()? } else { None }.unwrap_or_default();
        let mut catalog = catalog.renamed(|name| {
            let bare = name.strip_prefix(PEFT_PREFIX);
            let name = if bare.is_some_and(|name| peft::is_spare_copy(&config, name)) {
                return Ok(None);
            } else if let Some(weight) = bare.and_then(peft::base_weight) {
                weight
            } else if let Some(name) = bare.filter(is_kept_as_it_is) {
                name.into()
            } else {
                our_name(name, &layers).map_err(unfit)?
            };
            Ok(Some(in_model(name, &stored, &base.naming.weights)))
        })?;
        // For a classifier, PEFT lists every name that a head may have.
        modules.retain(|module| catalog.entries.keys().any(|name| lies_in(module, name)));

        let mut sizes = BTreeMap::new();
        for layer in layers_of(&catalog) {
            let rank = rank_of(layer, &catalog).map_err(unfit)?;
            let stated = alpha_of(layer, &catalog, &files)?
                .or(peft::alpha_of(&config, layer).map_err(unfit)?);
            let alpha = stated.or(given_alpha);
            if alpha.is_none() && has_peft_names {
                return Err(Error::argument("alpha", unfit(NO_ALPHA.into()).to_string()));
            }
            let alpha = alpha.map_or(rank as f64, |alpha| peft::plain_alpha(&config, alpha, rank));
            if !alpha.is_finite() {
                return Err(unfit(format!("the alpha of `{layer}` is {alpha}")));
            }
            sizes.insert(layer.to_owned(), (rank, alpha));
        }
        let largest =
            sizes.values().copied().max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let (rank, alpha) = largest.ok_or_else(|| unfit("it has no tensors".into()))?;
        catalog.entries.retain(|name, _| !name.ends_with(ALPHA));
        if sizes.values().any(|size| *size != (rank, alpha)) {
            let with_one_rank = || with_one_rank(&catalog, &sizes, (rank, alpha));
            catalog = Catalog::in_memory(&catalog.name, &files.group, with_one_rank)?;
        }
        let lora = sizes.keys().fold(Lora::new(rank).alpha(alpha), Lora::target);
        let mut lora = modules.into_iter().fold(lora, Lora::modules_to_save);
        for (name, entry) in &catalog.entries {
            let Some(layer) = name.strip_suffix(TOKEN_ROWS) else { continue };
            let ids = peft::tokens_of(&config, layer)
                .filter(|ids| entry.shape.first() == Some(&ids.len()));
            let ids = ids.ok_or_else(|| {
                unfit(format!(
                    "`trainable_token_indices` does not give one token for each row of `{name}`"
                ))
            })?;
            lora.tokens_by_layer.push((layer.into(), ids));
        }
        Ok(Self { files, catalog, lora })
    }

    /// The files that the adapters are in.
    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    /// The `__metadata__` in the header of their file.
    #[doc(hidden)]
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.catalog.metadata
    }

    /// The adapters' rank.
    pub fn rank(&self) -> usize {
        self.lora.rank
    }

    /// The adapters' alpha. Their update is scaled by `alpha / rank`.
    pub fn alpha(&self) -> f64 {
        self.lora.alpha
    }

    /// The configuration that gives a model adapters of this rank and alpha on the same layers, and trains the
    /// same whole modules and rows of tokens. It has no dropout.
    pub fn lora(&self) -> Lora {
        self.lora.clone()
    }

    /// Loads the values into the model's adapters. If those differ from [`lora`](Self::lora), it
    /// fails and changes nothing. The model may train more tokens, whose rows stay as they are.
    pub fn load(mut self, model: &dyn Network) -> Result<()> {
        let (model, Lora { rank, alpha, tokens_by_layer, .. }) = (model.handle(), &self.lora);
        let unfit = |cause: String| Error::Load(format!("{}: {cause}", self.files.source));
        let config = json!({"r": rank, "lora_alpha": alpha});
        if let Some(cause) = peft::why_incompatible(&config, peft::lora_of(&model)?) {
            return Err(unfit(cause));
        }
        let mut rows = Vec::new();
        for (layer, ids) in tokens_by_layer {
            let name = format!("{layer}{TOKEN_ROWS}");
            let param = model.params().iter().find(|param| param.name == name);
            let place_of = |id| param?.rows_of.as_ref()?.ids.iter().position(|own| own == id);
            let Some((param, places)) =
                param.zip(ids.iter().map(place_of).collect::<Option<Vec<_>>>())
            else {
                return Err(unfit(format!(
                    "it trains the tokens {ids:?} of `{layer}`, and the model does not"
                )));
            };
            let shape = Shape::from((ids.len(), param.layout.shape.dim(1)?));
            let stored = self.catalog.get(&name, &shape)?.broadcast(&shape, &self.files.group)?;
            let (all, stored) =
                (param.gather()?.to_device(&Device::Cpu)?.copy()?, stored.to_dtype(DType::F32)?);
            for (row, place) in places.into_iter().enumerate() {
                all.slice_set(&stored.narrow(0, row, 1)?, 0, place)?;
            }
            self.catalog.entries.remove(&name);
            rows.push((param, param.layout.own_region().cut(&all)?));
        }
        Import::new(&self.files).strictness(Strictness::Strict).fill(&model, self.catalog, true)?;
        for (param, shard) in rows {
            param.mark_changed();
            param.fill(0, &shard)?;
        }
        Ok(())
    }
}

impl std::fmt::Debug for Adapters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { files, lora: Lora { rank, alpha, .. }, .. } = self;
        f.debug_tuple("Adapters").field(files).field(rank).field(alpha).finish()
    }
}

/// Our name for a tensor that another trainer calls `name`.
fn our_name(name: &str, layers: &Renaming) -> std::result::Result<String, String> {
    let (layer, suffix) = SUFFIXES
        .iter()
        .find_map(|(theirs, ours)| Some((name.strip_suffix(theirs)?, ours)))
        .ok_or_else(|| format!("`{name}` is neither a matrix of plain LoRA nor an alpha"))?;
    let layer = match layer.strip_prefix(KOHYA_PREFIX) {
        // Wan-Fun has one more underscore.
        Some(underscored) => layers.in_model_underscored(underscored.trim_start_matches('_')),
        None => {
            let bare = PREFIXES.iter().find_map(|prefix| layer.strip_prefix(prefix));
            layers.in_model(bare.unwrap_or(layer))
        }
    };
    Ok(layer.ok_or_else(|| format!("`{name}` is of no layer of this model"))? + suffix)
}

/// The model's name for a tensor whose layer is named as among the base's `stored` tensors. An adapter has such names
/// if it was trained before transformers renamed the model's layers.
fn in_model(name: String, stored: &BTreeMap<String, Vec<usize>>, renaming: &Renaming) -> String {
    let is_stored = |(end, _)| stored.contains_key(&format!("{}.weight", &name[..end]));
    renaming.in_model(&name).filter(|_| name.match_indices('.').any(is_stored)).unwrap_or(name)
}

/// On rank 0: converts layers whose ranks and alphas are `sizes` to one rank and alpha. A layer's
/// own scale goes into its B. New columns of B are zeros, and new rows of A start as a new
/// adapter's do, so that they train.
fn with_one_rank(
    catalog: &Catalog,
    sizes: &BTreeMap<String, (usize, f64)>,
    (rank, alpha): (usize, f64),
) -> Result<HashMap<String, Tensor>> {
    let read = |name: &String| read_in_f32(catalog, name);
    let mut matrices = HashMap::new();
    for name in
        catalog.entries.keys().filter(|name| ![DOWN, UP].iter().any(|end| name.ends_with(end)))
    {
        matrices.insert(name.clone(), read(name)?);
    }
    for (layer, (own_rank, own_alpha)) in sizes {
        let [down, up] = [DOWN, UP].map(|end| format!("{layer}{end}"));
        let (a, b, more) = (read(&down)?, read(&up)?, rank - own_rank);
        let (shape, bound) = (Shape::from((more, a.dim(1)?)), (a.dim(1)? as f64).powf(-0.5));
        let rows =
            || Drawn::new(0, &down, &shape, Init::Uniform { lo: -bound, up: bound })?.whole(&shape);
        let a = if more > 0 { Tensor::cat(&[a, rows()?], 0)? } else { a };
        let factor = (own_alpha / *own_rank as f64) / (alpha / rank as f64);
        matrices.extend([(down, a), (up, (b * factor)?.pad_with_zeros(1, 0, more)?.contiguous()?)]);
    }
    Ok(matrices)
}

/// On rank 0: the whole of one of the catalog's tensors.
pub(super) fn read_in_f32(catalog: &Catalog, name: &str) -> Result<Tensor> {
    let shape = Shape::from_dims(&catalog.entries[name].shape);
    let values = catalog.get(name, &shape)?.part(0..shape.elem_count())?;
    Ok(values.to_dtype(DType::F32)?.reshape(shape)?)
}

pub(super) fn layers_of(catalog: &Catalog) -> std::collections::BTreeSet<&str> {
    let names = catalog.entries.keys();
    names
        .filter_map(|name| [DOWN, UP, ALPHA].iter().find_map(|end| name.strip_suffix(end)))
        .collect()
}

fn rank_of(layer: &str, catalog: &Catalog) -> std::result::Result<usize, String> {
    let shape = |end| catalog.entries.get(&format!("{layer}{end}")).map(|entry| &entry.shape[..]);
    match (shape(DOWN), shape(UP)) {
        (Some(&[rank, _]), Some(&[_, columns])) if rank == columns && rank > 0 => Ok(rank),
        (Some(down), Some(up)) => Err(format!(
            "the matrices of `{layer}` are {down:?} and {up:?}, not [rank, inputs] and [outputs, rank]"
        )),
        _ => Err(format!("`{layer}` lacks one of its two matrices")),
    }
}

fn alpha_of(layer: &str, catalog: &Catalog, files: &ModelFiles) -> Result<Option<f64>> {
    let name = format!("{layer}{ALPHA}");
    let Some(entry) = catalog.entries.get(&name) else { return Ok(None) };
    let one_number = Shape::from(vec![1; entry.shape.len()]);
    let alpha = catalog.get(&name, &one_number)?.broadcast(&one_number, &files.group)?;
    Ok(Some(alpha.to_dtype(DType::F64)?.reshape(())?.to_scalar()?))
}

/// On rank 0: PEFT's settings for the first of `names` that exists, from that file's header or from
/// the config beside it.
fn config_of(files: &ModelFiles, names: &[&str]) -> Result<Value> {
    for name in names {
        let Some(path) = files.fetch(name)? else { continue };
        let metadata = read_header(&path)?.1.metadata().clone().unwrap_or_default();
        let in_header =
            [DIFFUSERS_METADATA, FINETRAINERS_METADATA].iter().find_map(|key| metadata.get(*key));
        let (place, text) = match in_header {
            Some(text) => ("the header", Some(text.clone().into_bytes())),
            None if *name == PEFT_ADAPTER => {
                (ADAPTER_CONFIG, files.read_on_rank_0(ADAPTER_CONFIG)?)
            }
            None => break,
        };
        let Some(text) = text else { break };
        let config: BTreeMap<String, Value> = files.parse(place, &text)?;
        let bare = |key: String| key.trim_start_matches(DIFFUSERS_PREFIX).to_owned();
        return Ok(config.into_iter().map(|(key, value)| (bare(key), value)).collect());
    }
    Ok(Value::Null)
}
