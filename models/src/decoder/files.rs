//! Files whose tensors have other names than transformers gives them in the model.

use candle_fsdp::{ModelFiles, Renaming, Result};

use super::DecoderConfig;

/// Patterns for the tensors that older files have and that a decoder does without, such as rotary tables and
/// GPT-2's causal masks. Give them to [`candle_fsdp::ShardedVarBuilder::leftover`].
pub const LEFTOVERS: &[&str] = &[
    "*.inv_freq",
    "*.position_ids",
    "*.cos_cached",
    "*.sin_cached",
    "*._extra_state",
    "*.attn.bias",
    "*.attn.masked_bias",
];

/// Reads a decoder's config, and returns files that load into [`super::Decoder`] whatever their names. Every
/// rank must call it.
///
/// GPT-2's released files lack the prefix `transformer.`, and Gemma 3's may hold a vision tower too. An export like
/// the returned files has the same names, and a copy of the tower.
pub fn open(files: ModelFiles) -> Result<(ModelFiles, DecoderConfig)> {
    let config: DecoderConfig = files.config()?;
    let layout = config.family.layout;
    let parts =
        [layout.embedding, layout.layers, layout.last_norm].into_iter().chain(layout.positions);
    let without_prefix =
        Renaming::new(parts.map(|part| (part.into(), format!("{}.{part}", layout.model))));
    let renamings = match config.family.model_type {
        "gpt2" => vec![without_prefix],
        "gemma3" => vec![
            Renaming::new([("model", layout.model)]).prefix("language_model."),
            without_prefix.prefix(format!("{}.", layout.model)),
        ],
        _ => return Ok((files, config)),
    };
    let (shapes, embedding) =
        (files.shapes()?.unwrap_or_default(), config.embedding_name() + ".weight");
    let fits = |renaming: &Renaming| shapes.contains_key(&renaming.in_files(&embedding));
    Ok((renamings.into_iter().find(fits).into_iter().fold(files, ModelFiles::renamed), config))
}
