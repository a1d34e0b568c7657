//! LoRA adapters: merged into their weights, or on their own as PEFT, diffusers, ComfyUI and musubi-tuner read them.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use serde_json::{Map, Value, json};

use super::plan::{Content, FileSet, Item, Options, Plan, Sources, json_file};
use crate::checkpoint::format::{FileTensor, adapted_module};
use crate::checkpoint::hub::names::{
    COMFYUI_PREFIX, DIFFUSERS_METADATA, DIFFUSERS_PREFIX, FINETRAINERS_METADATA, KOHYA_PREFIX,
    PEFT_PREFIX,
};
use crate::error::{Error, Result, some_of};
use crate::load::file_names::{
    ADAPTER_CONFIG, COMFYUI_ADAPTER, DIFFUSERS_ADAPTER, MUSUBI_ADAPTER, PEFT_ADAPTER, is_model_file,
};

/// One layer's adapter, which adds `alpha / rank · B·A` to the layer's weight.
pub(super) struct Adapter {
    /// The keys of A and B.
    pub keys: [String; 2],
    rank: usize,
    alpha: f64,
    /// Whether the weight is `[inputs, outputs]`.
    is_transposed: bool,
}

impl Adapter {
    /// The network's adapters, by the names of their modules.
    pub fn all<'a>(sources: &'a Sources) -> Result<BTreeMap<&'a str, Self>> {
        let network = sources.network()?;
        let of_matrix = |(name, shape): (&'a String, &[usize])| {
            let module = name.strip_suffix(".lora_A.weight")?;
            let keys = [sources.key(name), sources.key(&format!("{module}.lora_B.weight"))];
            let base = network.weights.get(&format!("{module}.weight"));
            let is_transposed = base.is_some_and(|base| base.transposed);
            Some((
                module,
                Self { keys, rank: *shape.first()?, alpha: network.lora_alpha?, is_transposed },
            ))
        };
        let shapes = network.weights.iter().map(|(name, weight)| (name, &weight.shape[..]));
        Ok(shapes.filter_map(of_matrix).collect())
    }

    pub fn merge(&self, weight: &Tensor, a: &Tensor, b: &Tensor) -> candle_core::Result<Tensor> {
        let [weight, a, b] = [weight, a, b].map(|tensor| tensor.to_dtype(DType::F32));
        let update = if self.is_transposed { a?.t()?.matmul(&b?.t()?)? } else { b?.matmul(&a?)? };
        weight?.flatten_all()? + (update.flatten_all()? * (self.alpha / self.rank as f64))?
    }
}

pub(super) fn plan(sources: &Sources, options: &Options) -> Result<Plan> {
    let (weights, adapters) = (&sources.network()?.weights, Adapter::all(sources)?);
    let Some(&Adapter { rank, alpha, .. }) = adapters.values().next() else {
        return Err(Error::Invalid("the model has no LoRA adapters to save".into()));
    };
    let (matrices, mut others): (Vec<&String>, Vec<&String>) =
        weights.keys().partition(|name| adapted_module(name).is_some());
    others.retain(|name| weights[*name].changed);
    if !others.is_empty() {
        return Err(Error::Invalid(format!(
            "the adapters alone would leave out weights that were trained, so save the merged model: {}",
            some_of(&others)
        )));
    }
    let items = || {
        let item = |name: &&String| {
            Ok(Item { dtype: options.dtype.unwrap_or(DType::F32).into(), ..sources.item(name)? })
        };
        matrices.iter().map(item).collect::<Result<Vec<_>>>()
    };
    // No library reads an adapter that is split.
    let set = |file_name, prefix: &str, items: Vec<Item>| {
        let prefixed = |item| options.prefixed(item).renamed(|name| format!("{prefix}{name}"));
        FileSet::new(file_name, items.into_iter().map(prefixed).collect(), options, u64::MAX)
    };

    let (assets, drawn) = (&options.assets, sources.network()?.drawn);
    // Weights that were drawn are in no file, whatever gave their config.
    let base = Some(&assets.source).filter(|base| !base.is_empty() && !drawn);
    let config = assets.parsed_config();
    let class = config.as_ref().and_then(|config| config.get("architectures")?[0].as_str());
    let modules: Vec<_> =
        adapters.keys().map(|module| format!("{}{module}", options.prefix)).collect();
    let fields = [
        ("peft_type", json!("LORA")),
        (
            "task_type",
            json!(class.filter(|class| class.ends_with("ForCausalLM")).map(|_| "CAUSAL_LM")),
        ),
        ("base_model_name_or_path", json!(base)),
        ("r", json!(rank)),
        ("lora_alpha", if alpha.fract() == 0. { json!(alpha as i64) } else { json!(alpha) }),
        ("lora_dropout", json!(0.)),
        ("fan_in_fan_out", json!(adapters.values().all(|adapter| adapter.is_transposed))),
        ("bias", json!("none")),
        ("target_modules", json!(modules)),
    ];
    let with_prefix = |prefix: &str| -> Map<_, _> {
        fields.iter().map(|(key, value)| (format!("{prefix}{key}"), value.clone())).collect()
    };
    let mut sets = vec![set(PEFT_ADAPTER, PEFT_PREFIX, items()?)];
    if assets.is_diffusers_model() {
        let mut set = set(DIFFUSERS_ADAPTER, DIFFUSERS_PREFIX, items()?);
        set.metadata.push((
            DIFFUSERS_METADATA.into(),
            Value::Object(with_prefix(DIFFUSERS_PREFIX)).to_string(),
        ));
        sets.push(set);
    }
    if let Some(names) = &assets.naming.comfyui {
        // Not every reader of these names looks for an alpha, so the scale goes into B.
        let respell = |mut item: Item| {
            if let Content::Tensor { key, scale } = &mut item.content
                && key.ends_with(".lora_B.weight")
            {
                *scale = alpha / rank as f64;
            }
            item.renamed(|name| names.in_files(name))
        };
        let mut set =
            set(COMFYUI_ADAPTER, COMFYUI_PREFIX, items()?.into_iter().map(respell).collect());
        // The header states a scale of 1, so that a run from this file cannot apply the scale a
        // second time.
        set.metadata.push((
            FINETRAINERS_METADATA.into(),
            json!({"r": rank, "lora_alpha": rank}).to_string(),
        ));

        let alphas = adapters.keys().map(|module| Item {
            content: Content::Number(alpha),
            dtype: DType::F32.into(),
            outputs: vec![FileTensor {
                name: format!("{module}.alpha"),
                shape: Vec::new(),
                start: 0,
            }],
        });
        let respell = |item: Item| item.renamed(|name| as_kohya(&names.in_files(name)));
        let items = items()?.into_iter().chain(alphas).map(respell).collect();
        sets.extend([set, FileSet::new(MUSUBI_ADAPTER, items, options, u64::MAX)]);
    }
    let replaced = assets.files.iter().filter(|(name, _)| assets.replaced.contains(name));
    let replaced = replaced.map(|(name, bytes)| (name.clone(), bytes.to_vec()));
    Ok(Plan {
        sets,
        small_files: replaced.chain([json_file(ADAPTER_CONFIG, with_prefix(""))]).collect(),
        notes: Vec::new(),
        // If the folder had a model, transformers would put the adapter on that one and not on its
        // base.
        conflicts: |name| is_model_file(name, None),
    })
}

fn as_kohya(name: &str) -> String {
    let ends = [
        (".lora_A.weight", ".lora_down.weight"),
        (".lora_B.weight", ".lora_up.weight"),
        (".alpha", ".alpha"),
    ];
    let split =
        ends.into_iter().find_map(|(ours, theirs)| Some((name.strip_suffix(ours)?, theirs)));
    let (layer, end) = split.unwrap_or((name, ""));
    format!("{KOHYA_PREFIX}{}{end}", layer.replace('.', "_"))
}
