//! The names that exports write and imports look for.

use crate::error::{Error, Result};
use crate::load::file_names::is_model_file;

// Each library puts its own prefix before the name of an adapted layer.
pub const PEFT_PREFIX: &str = "base_model.model.";
pub const DIFFUSERS_PREFIX: &str = "transformer.";
pub const COMFYUI_PREFIX: &str = "diffusion_model.";
/// After kohya's prefix, a layer's name has underscores for dots.
pub const KOHYA_PREFIX: &str = "lora_unet_";

/// The key under which diffusers keeps PEFT's config in a file's header.
pub const DIFFUSERS_METADATA: &str = "lora_adapter_metadata";
/// The key under which finetrainers keeps PEFT's config. Diffusers does not read it.
pub const FINETRAINERS_METADATA: &str = "lora_config";

/// The names of the files for a state's tensors and for its values.
pub fn state_files(name: &str) -> Result<[String; 2]> {
    let files = [format!("{name}.safetensors"), format!("{name}.json")];
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    if name.is_empty() || !is_plain || files.iter().any(|file| is_model_file(file, None)) {
        return Err(Error::Invalid(format!(
            "`{name}` cannot name a state's files: use letters, digits, `_` and `-`, and no name of a model's files"
        )));
    }
    Ok(files)
}
