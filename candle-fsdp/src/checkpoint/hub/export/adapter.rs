//! LoRA adapters on their own, as PEFT, diffusers, ComfyUI and musubi-tuner read them.

use candle_core::DType;
use serde_json::{Map, Value, json};

use super::card::{self, CARD};
use super::merge::Update;
use super::modules::saved_whole;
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
use crate::pattern::{covers_end, lies_in};

/// PEFT's name for each task, by how the name of a model's class ends.
const TASKS: [(&str, &str); 8] = [
    ("Gemma3ForConditionalGeneration", "CAUSAL_LM"),
    ("ForCausalLM", "CAUSAL_LM"),
    ("LMHeadModel", "CAUSAL_LM"),
    // This task passes `input_ids`, which other encoders, such as Whisper's, do not take.
    ("T5ForConditionalGeneration", "SEQ_2_SEQ_LM"),
    ("BartForConditionalGeneration", "SEQ_2_SEQ_LM"),
    ("ForSequenceClassification", "SEQ_CLS"),
    ("ForTokenClassification", "TOKEN_CLS"),
    ("ForQuestionAnswering", "QUESTION_ANS"),
];

fn task_of(config: &Map<String, Value>, saved_whole: &[String]) -> Option<&'static str> {
    let class = config.get("architectures")?[0].as_str()?;
    let (_, task) = TASKS.into_iter().find(|(end, _)| class.ends_with(end))?;
    let is_head = |module: &String| {
        ["classifier", "score", "qa_outputs"].iter().any(|head| covers_end(head, module))
    };
    // For the other tasks PEFT expects the head in the file.
    let fits = task.ends_with("_LM") || saved_whole.iter().any(is_head);
    fits.then_some(task)
}

pub(super) fn plan(sources: &Sources, options: &Options) -> Result<Plan> {
    let (network, assets) = (sources.network()?, &options.assets);
    let prefixed = |module: &str| format!("{}{module}", options.prefix);
    let (mut adapted, mut tokens, mut size, mut all_transposed) =
        (Vec::new(), Map::new(), None, true);
    for (module, update) in Update::all(sources)? {
        match update {
            Update::LowRank { rank, alpha, is_transposed, .. } => {
                (size, all_transposed) = (Some((rank, alpha)), all_transposed && is_transposed);
                adapted.push(module);
            }
            Update::Rows { ids, .. } => drop(tokens.insert(prefixed(module), json!(ids))),
        }
    }
    let Some((rank, alpha)) = size else {
        return Err(Error::Invalid("the model has no LoRA adapters to save".into()));
    };
    let (whole, whole_items) = saved_whole(sources)?;
    if assets.is_diffusers_model() && !(whole.is_empty() && tokens.is_empty()) {
        return Err(Error::Invalid(format!(
            "the adapters alone would leave out what is trained in {}, as diffusers' file holds only LoRA's matrices; save the merged model",
            some_of(&Vec::from_iter(whole.iter().chain(tokens.keys())))
        )));
    }
    if let Some(module) = whole.iter().find(|module| spellings(module.to_string()).count() > 1) {
        return Err(Error::Invalid(format!(
            "PEFT would drop the trained `{module}` as it loads the adapter, since versions of transformers name that module differently; save the merged model"
        )));
    }
    let in_dtype = |item: Item| match options.dtype {
        Some(dtype) if item.dtype == DType::F32.into() => Item { dtype: dtype.into(), ..item },
        _ => item,
    };
    let items = || {
        let matrices = network.weights.iter().filter(|(name, _)| adapted_module(name).is_some());
        matrices.map(|(name, weight)| in_dtype(sources.weight(name, weight)))
    };
    // No library reads an adapter that is split.
    let set = |file_name, prefix: &str, items: Vec<Item>| {
        let prefixed = |item| options.prefixed(item).renamed(|name| format!("{prefix}{name}"));
        FileSet::new(file_name, items.into_iter().map(prefixed).collect(), options, u64::MAX)
    };

    // Weights that were drawn are in no file, whatever gave their config.
    let base = Some(&assets.source).filter(|base| !base.is_empty() && !network.drawn);
    let task = assets.parsed_config().and_then(|config| task_of(&config, &whole));
    // Going through its text keeps 0.05 from becoming 0.05000000074505806.
    let dropout = network.lora_dropout.and_then(|share| share.to_string().parse::<f64>().ok());
    let mut fields = vec![
        ("peft_type", json!("LORA")),
        ("task_type", json!(task)),
        ("base_model_name_or_path", json!(base)),
        ("r", json!(rank)),
        ("lora_alpha", if alpha.fract() == 0. { json!(alpha as i64) } else { json!(alpha) }),
        ("lora_dropout", json!(dropout.unwrap_or(0.))),
        ("fan_in_fan_out", json!(all_transposed)),
        ("bias", json!("none")),
        ("target_modules", adapted.iter().flat_map(|module| spellings(prefixed(module))).collect()),
    ];
    // Older versions of PEFT know none of these keys, so each is written only if it is needed.
    if !whole.is_empty() {
        fields.push(("modules_to_save", whole.iter().map(|module| prefixed(module)).collect()));
    }
    if network.ties.iter().any(|[_, second]| whole.iter().any(|module| lies_in(module, second))) {
        fields.push(("ensure_weight_tying", json!(true)));
    }
    if !tokens.is_empty() {
        fields.push(("trainable_token_indices", tokens.into()));
    }
    let with_prefix = |prefix: &str| -> Map<_, _> {
        fields.iter().map(|(key, value)| (format!("{prefix}{key}"), value.clone())).collect()
    };
    let mut sets = vec![set(
        PEFT_ADAPTER,
        PEFT_PREFIX,
        items().chain(whole_items.into_iter().map(in_dtype)).collect(),
    )];
    if assets.is_diffusers_model() {
        let mut set = set(DIFFUSERS_ADAPTER, DIFFUSERS_PREFIX, items().collect());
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
        let mut set = set(COMFYUI_ADAPTER, COMFYUI_PREFIX, items().map(respell).collect());
        // The header states a scale of 1, so that a run from this file cannot apply the scale a
        // second time.
        set.metadata.push((
            FINETRAINERS_METADATA.into(),
            json!({"r": rank, "lora_alpha": rank}).to_string(),
        ));

        let alphas = adapted.iter().map(|module| Item {
            content: Content::Number(alpha),
            dtype: DType::F32.into(),
            outputs: vec![FileTensor {
                name: format!("{module}.alpha"),
                shape: Vec::new(),
                start: 0,
            }],
        });
        let respell = |item: Item| item.renamed(|name| as_kohya(&names.in_files(name)));
        let items = items().chain(alphas).map(respell).collect();
        sets.extend([set, FileSet::new(MUSUBI_ADAPTER, items, options, u64::MAX)]);
    }
    let (files, config) = (assets.files.iter(), with_prefix(""));
    let files = files.map(|(name, bytes)| (name.clone(), bytes.to_vec()));
    Ok(Plan {
        sets,
        card: Some((CARD.into(), card::of(&config, adapted.len(), assets).into_bytes())),
        small_files: files.chain([json_file(ADAPTER_CONFIG, config)]).collect(),
        notes: Vec::new(),
        // If the folder had a model, transformers would put the adapter on that one and not on its
        // base.
        conflicts: |name| is_model_file(name, None),
    })
}

/// The names that a module has in the versions of transformers. Version 5 renames Mixtral's `block_sparse_moe`.
/// PEFT then renames an adapter's tensors but not its targets, and would leave out the routers' adapters.
fn spellings(module: String) -> impl Iterator<Item = String> {
    let renamed = Some(module.replace(".block_sparse_moe.", ".mlp.")).filter(|new| *new != module);
    [module].into_iter().chain(renamed)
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
