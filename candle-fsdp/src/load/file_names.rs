//! The names that transformers, diffusers and PEFT give to a model's files.

pub const CONFIG: &str = "config.json";
/// The list of a diffusers pipeline's models, in the folder above them.
pub const PIPELINE: &str = "model_index.json";
pub const EXTENSION: &str = ".safetensors";
/// A model's weights in transformers, and in diffusers.
pub const WEIGHTS: [&str; 2] = ["model.safetensors", "diffusion_pytorch_model.safetensors"];
/// A model's weights in those two libraries, if they were saved with `torch.save`.
pub const PICKLES: [&str; 2] = ["pytorch_model.bin", "diffusion_pytorch_model.bin"];

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const PEFT_ADAPTER: &str = "adapter_model.safetensors";
pub const DIFFUSERS_ADAPTER: &str = "pytorch_lora_weights.safetensors";
pub const COMFYUI_ADAPTER: &str = "comfyui_lora.safetensors";
pub const MUSUBI_ADAPTER: &str = "musubi_lora.safetensors";

pub const TEMPLATE: &str = "chat_template.jinja";
/// The folder of a tokenizer's other chat templates.
pub const TEMPLATES: &str = "additional_chat_templates";
/// The chat template of a processor, in older repositories.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// The files of a tokenizer and of a processor, and the settings for generating text.
pub const TOKENIZER_FILES: [&str; 12] = [
    PROCESSOR_TEMPLATE,
    "preprocessor_config.json",
    "processor_config.json",
    "added_tokens.json",
    TEMPLATE,
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];

/// Whether `name` has one of the extensions that files of `torch.save` are given.
pub fn is_pickle(name: &str) -> bool {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    ["bin", "pt", "pth"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// Whether `name` is any file of a model or an adapter: weights, a config or a tokenizer's file.
/// `custom` is the name of the model's weights, if it is none of the usual ones.
pub fn is_model_file(name: &str, custom: Option<&str>) -> bool {
    is_weights_file(name, custom)
        || is_tokenizer_file(name)
        || [CONFIG, ADAPTER_CONFIG].contains(&name)
}

/// Whether `name` holds the weights of a model or an adapter, or some of them, or is their index.
pub fn is_weights_file(name: &str, custom: Option<&str>) -> bool {
    is_usual_weights_file(name)
        || [PEFT_ADAPTER, DIFFUSERS_ADAPTER, COMFYUI_ADAPTER, MUSUBI_ADAPTER].contains(&name)
        || custom.is_some_and(|custom| belongs_to_set(name, custom))
}

fn is_usual_weights_file(name: &str) -> bool {
    let name = name.strip_suffix(".index.json").unwrap_or(name);
    let is_pickle =
        |usual: &&str| name.ends_with(".bin") && name.starts_with(usual.trim_end_matches(".bin"));
    WEIGHTS.contains(&unsplit_name(name).as_deref().unwrap_or(name))
        || PICKLES.iter().any(is_pickle)
}

/// Whether `name` is one of [`TOKENIZER_FILES`], or a chat template in [`TEMPLATES`].
pub fn is_tokenizer_file(name: &str) -> bool {
    let template = name.strip_prefix(TEMPLATES).and_then(|rest| rest.strip_prefix('/'));
    TOKENIZER_FILES.contains(&name)
        || template.is_some_and(|name| name.ends_with(".jinja") && !name.contains('/'))
}

/// Whether transformers may prefer this file to [`TEMPLATE`]. It must go when that one is replaced.
pub fn is_other_template(name: &str) -> bool {
    name == PROCESSOR_TEMPLATE || name.starts_with(TEMPLATES)
}

/// Whether `name` is the file `unsplit`, one of the files that it can be split into, or their index.
pub fn belongs_to_set(name: &str, unsplit: &str) -> bool {
    name.strip_suffix(".index.json").unwrap_or(name) == unsplit
        || unsplit_name(name).as_deref() == Some(unsplit)
}

/// Gives `model.safetensors` for `model-00001-of-00006.safetensors`, and `None` for a file that is
/// not one of several.
pub fn unsplit_name(name: &str) -> Option<String> {
    let (rest, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let is_number = |text: &str| text.len() >= 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(number) && is_number(count)).then(|| format!("{stem}{EXTENSION}"))
}
