//! Which tensors an export writes, under which names, and what it makes them from.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;
use serde_json::{Map, Value};

use super::adapter;
use super::destination::MARK;
use super::merge::Update;
use super::rounding::rounded;
use crate::checkpoint::format::{FileTensor, NetworkInfo, TensorInfo, WeightInfo, adapted_module};
use crate::checkpoint::hub::names::state_files;
use crate::checkpoint::state::{ForeignTensor, ModelAssets};
use crate::error::{Error, Result};
use crate::load::file_names::{
    ADAPTER_CONFIG, CONFIG, WEIGHTS, is_model_file, is_tokenizer_file, is_weights_file,
};
use crate::memory::float_of;

const MAX_FILE_SIZE: u64 = 1_024_000_000;

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub assets: ModelAssets,
    pub dtype: Option<DType>,
    pub max_file_size: Option<u64>,
    pub prefix: String,
    /// The program's own small files.
    pub notes: BTreeMap<String, Vec<u8>>,
}

pub(crate) enum ExportKind {
    Model,
    Adapter,
    State(String),
}

/// What there is to export, in a run or in a checkpoint.
pub(crate) struct Sources<'a> {
    /// The name of the state to export.
    pub name: &'a str,
    /// A state whose tensors stand in for the weights of their names, as an average's do.
    pub overlay: Option<&'a str>,
    pub networks: &'a BTreeMap<String, NetworkInfo>,
    pub tensors: &'a BTreeMap<String, TensorInfo>,
    pub values: &'a BTreeMap<String, Value>,
}

/// All that one save writes.
pub(super) struct Plan {
    pub sets: Vec<FileSet>,
    pub small_files: Vec<(String, Vec<u8>)>,
    /// The name and bytes of a model card, which is not written over the user's own.
    pub card: Option<(String, Vec<u8>)>,
    /// The small files that are the program's own.
    pub notes: Vec<String>,
    /// Whether an old file of this name must be set aside, because a loader would take it with the
    /// new ones or in their place.
    pub conflicts: fn(&str) -> bool,
}

/// Tensors that go in one safetensors file, or in several with an index.
pub(super) struct FileSet {
    /// The file's name, if the set is not split.
    pub file_name: String,
    pub max_file_size: u64,
    pub metadata: Vec<(String, String)>,
    pub items: Vec<Item>,
}

/// One computed tensor, and the tensors of the files that it is cut into.
pub(super) struct Item {
    pub content: Content,
    pub dtype: Dtype,
    pub outputs: Vec<FileTensor>,
}

/// What an item is computed from.
pub(super) enum Content {
    /// A tensor of the source, times a factor.
    Tensor {
        key: String,
        scale: f64,
    },
    /// A weight, with its adapter or its trained rows merged in if it has any.
    Weight {
        key: String,
        update: Option<Update>,
        rounds_stochastically: bool,
    },
    Number(f64),
    Copied(ForeignTensor),
}

impl Plan {
    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.sets.iter().flat_map(|set| &set.items)
    }
}

impl Item {
    /// The keys of the tensors that `compute` needs, in its order.
    pub fn keys(&self) -> Vec<&str> {
        match &self.content {
            Content::Tensor { key, .. } => vec![key],
            Content::Weight { key, update, .. } => {
                let matrices = update.iter().flat_map(Update::keys);
                [key].into_iter().chain(matrices).map(String::as_str).collect()
            }
            Content::Number(_) | Content::Copied(_) => Vec::new(),
        }
    }

    pub fn renamed(mut self, rename: impl Fn(&str) -> String) -> Self {
        for output in &mut self.outputs {
            output.name = rename(&output.name);
        }
        self
    }

    /// The item's values, flat and on the CPU; `None` if it is copied from a file.
    pub fn compute(&self, inputs: &[Tensor]) -> Result<Option<Tensor>> {
        let whole = match (&self.content, inputs) {
            (Content::Copied(_), _) => return Ok(None),
            (Content::Number(number), _) => Tensor::new(*number as f32, &Device::Cpu)?,
            (Content::Weight { update: Some(update), .. }, [weight, matrices @ ..]) => {
                update.merge(weight, matrices)?
            }
            (Content::Tensor { scale, .. }, _) if *scale != 1. => (&inputs[0] * *scale)?,
            _ => inputs[0].clone(),
        };
        let stochastic =
            matches!(self.content, Content::Weight { rounds_stochastically: true, .. });
        let name = self.outputs.first().map_or("", |first| &first.name);
        let whole =
            rounded(name, &whole.detach().flatten_all()?, self.dtype.try_into()?, stochastic)?;
        Ok(Some(whole.to_device(&Device::Cpu)?))
    }
}

impl FileSet {
    pub fn new(
        file_name: &str,
        mut items: Vec<Item>,
        options: &Options,
        max_file_size: u64,
    ) -> Self {
        // The widest dtype comes first, which keeps every tensor aligned.
        items.sort_by_key(|item| Reverse(item.dtype.bitsize()));
        let variant =
            options.assets.naming.variant.iter().flat_map(|variant| variant.marks.clone());
        let metadata = variant.chain([(MARK.0.into(), MARK.1.into())]).collect();
        Self { file_name: file_name.into(), max_file_size, metadata, items }
    }
}

impl Options {
    pub(super) fn prefixed(&self, item: Item) -> Item {
        item.renamed(|name| format!("{}{name}", self.prefix))
    }
}

impl Sources<'_> {
    pub(super) fn network(&self) -> Result<&NetworkInfo> {
        let network = self.networks.get(self.name);
        network.ok_or_else(|| Error::Invalid(format!("there is no network `{}`", self.name)))
    }

    pub(super) fn key(&self, name: &str) -> String {
        let overlaid = self.overlay.map(|overlay| format!("{overlay}/{name}"));
        overlaid
            .filter(|key| self.tensors.contains_key(key))
            .unwrap_or_else(|| format!("{}/{name}", self.name))
    }

    /// A weight under its own name and in f32. A checkpoint describes a frozen one, though it stores none.
    pub(super) fn weight(&self, name: &str, weight: &WeightInfo) -> Item {
        let content = Content::Tensor { key: self.key(name), scale: 1. };
        Item { content, dtype: Dtype::F32, outputs: weight.in_files(name) }
    }

    /// A tensor under its own name and in its own dtype.
    pub(super) fn item(&self, name: &str) -> Result<Item> {
        let key = self.key(name);
        let TensorInfo { dtype, shape, .. } =
            self.tensors.get(&key).ok_or_else(|| Error::Invalid(format!("there is no `{key}`")))?;
        let outputs = vec![FileTensor { name: name.into(), shape: shape.clone(), start: 0 }];
        Ok(Item { content: Content::Tensor { key, scale: 1. }, dtype: *dtype, outputs })
    }
}

impl ExportKind {
    pub(super) fn plan(&self, sources: &Sources, options: &Options) -> Result<Plan> {
        options.dtype.map(float_of).transpose()?;
        let mut plan = match self {
            Self::Model => model(sources, options)?,
            Self::Adapter => adapter::plan(sources, options)?,
            Self::State(name) => return state(name, sources, options),
        };
        for (name, bytes) in &options.notes {
            let is_file_name =
                Path::new(name).file_name().is_some_and(|file| file == name.as_str());
            if !is_file_name || is_model_file(name, options.assets.custom_file_name()) {
                return Err(Error::Invalid(format!("`{name}` cannot name a note beside a model")));
            }
            plan.small_files.push((name.clone(), bytes.clone()));
            plan.notes.push(name.clone());
            plan.card.take_if(|(card, _)| card == name);
        }
        Ok(plan)
    }
}

fn model(sources: &Sources, options: &Options) -> Result<Plan> {
    let (network, assets) = (sources.network()?, &options.assets);
    let (mut updates, mut items) = (Update::all(sources)?, Vec::new());
    for (name, weight) in &network.weights {
        if network.lora_alpha.is_none() || adapted_module(name).is_none() {
            let update = name.strip_suffix(".weight").and_then(|module| updates.remove(module));
            let dtype = options.dtype.map_or(weight.dtype, Dtype::from);
            // Rounding to the nearest loses small updates only if the weight started at a value
            // that `dtype` holds exactly.
            let was_on_the_grid = !weight.dithered
                && matches!(
                    (weight.dtype, dtype),
                    (Dtype::BF16, Dtype::BF16) | (Dtype::BF16 | Dtype::F16, Dtype::F16)
                );
            let rounds_stochastically = was_on_the_grid && (weight.changed || update.is_some());
            let content = Content::Weight { key: sources.key(name), update, rounds_stochastically };
            items.push(Item { content, dtype, outputs: weight.in_files(name) });
        }
    }
    if let Some(module) = updates.keys().next() {
        return Err(Error::Invalid(format!(
            "the adapter of `{module}` cannot be merged, since `{module}.weight` is tied or ignored"
        )));
    }
    let len = |item: &&Item| item.outputs.iter().map(FileTensor::len).sum::<usize>();
    let config = config_for(assets, network, items.iter().max_by_key(len).map(|item| item.dtype));
    items
        .extend(network.buffers.iter().map(|name| sources.item(name)).collect::<Result<Vec<_>>>()?);
    let in_files =
        |item: Item| options.prefixed(item.renamed(|name| assets.naming.weights.in_files(name)));
    let copied = assets.other_models.iter().map(|tensor| Item {
        content: Content::Copied(tensor.clone()),
        dtype: tensor.dtype,
        outputs: vec![FileTensor {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            start: 0,
        }],
    });
    let items = items.into_iter().map(in_files).chain(copied).collect();

    let usual = WEIGHTS[usize::from(assets.is_diffusers_model())];
    // Programs that read a single named file look for no index, so it is not split.
    let (name, usual_size) =
        assets.custom_file_name().map_or((usual, MAX_FILE_SIZE), |own| (own, u64::MAX));
    let conflicts = match (assets.custom_file_name(), &config) {
        (Some(_), None) => |name: &str| name == CONFIG,
        (Some(_), Some(_)) => is_tokenizer_file,
        // With no config of ours, a config and a tokenizer there may be the user's own for these weights.
        (None, None) => |name: &str| is_weights_file(name, None) || name == ADAPTER_CONFIG,
        (None, Some(_)) => |name: &str| is_model_file(name, None),
    };
    let files = assets.files.iter().map(|(name, bytes)| (name.clone(), bytes.to_vec()));
    Ok(Plan {
        sets: vec![FileSet::new(name, items, options, options.max_file_size.unwrap_or(usual_size))],
        small_files: files.chain(config.map(|config| json_file(CONFIG, config))).collect(),
        card: None,
        notes: Vec::new(),
        conflicts,
    })
}

/// The config to export. Its dtype and its tying must fit the files: transformers loads in the
/// dtype that the config names, and some versions tie whatever the config ties.
fn config_for(
    assets: &ModelAssets,
    network: &NetworkInfo,
    dtype: Option<Dtype>,
) -> Option<Map<String, Value>> {
    let mut config = assets.parsed_config()?;
    let has = |end: &str| network.weights.keys().any(|name| name.ends_with(end));
    if has("lm_head.weight") && (has("embed_tokens.weight") || has("wte.weight")) {
        config.entry("tie_word_embeddings").and_modify(|tied| *tied = false.into());
    }
    let name = match dtype {
        Some(Dtype::BF16) => "bfloat16",
        Some(Dtype::F16) => "float16",
        _ => "float32",
    };
    for key in ["dtype", "torch_dtype"] {
        config.entry(key).and_modify(|value| *value = name.into());
    }
    // The export has none of the model's own Python, so it names the repository that has.
    if let (Some(id), Some(Value::Object(classes))) = (assets.hub_id(), config.get_mut("auto_map"))
    {
        for class in classes.values_mut() {
            if let Some(name) = class.as_str().filter(|name| !name.contains("--")) {
                *class = format!("{id}--{name}").into();
            }
        }
    }
    Some(config)
}

fn state(name: &str, sources: &Sources, options: &Options) -> Result<Plan> {
    let ([tensors_file, values_file], prefix) = (state_files(name)?, format!("{}/", sources.name));
    let mut items = Vec::new();
    for name in sources.tensors.keys().filter_map(|key| key.strip_prefix(&prefix)) {
        let item = sources.item(name)?;
        let is_float = DType::try_from(item.dtype)?.is_float();
        let dtype = options.dtype.filter(|_| is_float).map_or(item.dtype, Dtype::from);
        items.push(options.prefixed(Item { dtype, ..item }));
    }
    let values = sources.values.iter().filter_map(|(key, value)| {
        Some((format!("{}{}", options.prefix, key.strip_prefix(&prefix)?), value.clone()))
    });
    Ok(Plan {
        small_files: vec![json_file(&values_file, values.collect())],
        sets: vec![FileSet::new(
            &tensors_file,
            items,
            options,
            options.max_file_size.unwrap_or(MAX_FILE_SIZE),
        )],
        card: None,
        notes: Vec::new(),
        conflicts: |_| false,
    })
}

pub(super) fn json_file(name: &str, fields: Map<String, Value>) -> (String, Vec<u8>) {
    (name.into(), format!("{:#}\n", Value::Object(fields)).into_bytes())
}
