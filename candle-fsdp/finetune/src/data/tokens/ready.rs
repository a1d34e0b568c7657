//! Rows that come as token ids, in a safetensors file.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::safetensors::Load;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::nn::loss::IGNORED;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::data::text::Row;
use crate::text_file::quoted;

/// TRL's masks, where 0 keeps a token out of the loss.
const LOSS_MASKS: [&str; 2] = ["completion_mask", "assistant_masks"];
/// Tokenizers return these, and a decoder has no use for them.
const UNUSED: [&str; 2] = ["token_type_ids", "special_tokens_mask"];

/// Also returns warnings.
pub fn read(path: &Path) -> Result<(Vec<Row>, Vec<String>)> {
    let bytes = std::fs::read(path)?;
    let file = SafeTensors::deserialize(&bytes).context("it is not a whole safetensors file")?;
    let get = |name: &str| file.tensor(name).ok().map(load).transpose();
    let ids = get("input_ids")?.context("it has no `input_ids`")?;
    let labels = get("labels")?.unwrap_or(ids.clone());
    let is_usable = |tensor: &Tensor| {
        tensor.dtype().is_int() && tensor.rank() == 2 && tensor.shape() == ids.shape()
    };
    ensure!(
        is_usable(&ids) && is_usable(&labels),
        "`input_ids` and `labels` must both be integers of [rows, tokens], not {ids:?} and {labels:?}"
    );
    // A header can claim any number of empty rows.
    ensure!(ids.elem_count() > 0, "it has no token to predict");
    let table = |tensor: &Tensor| tensor.to_dtype(DType::I64)?.to_vec2::<i64>();
    let mut rows = Vec::from_iter(
        table(&ids)?.into_iter().zip(table(&labels)?).map(|(ids, labels)| Row::new(ids, labels)),
    );

    let (mut names, mut warnings) = (file.names(), Vec::new());
    names.retain(|name| !["input_ids", "labels"].contains(name) && !UNUSED.contains(name));
    // The attention mask comes first, since the others are read within it.
    names.sort_by_key(|name| (*name != "attention_mask", *name));
    for name in names {
        let apply = match name {
            "attention_mask" => cut_padding,
            "position_ids" => check_positions,
            _ if LOSS_MASKS.contains(&name) => mask_labels,
            _ if file.tensor(name)?.shape() == ids.dims() => {
                bail!(
                    "{} says something of every token, and would be ignored; put it in the `labels`, or drop it",
                    quoted(name)
                )
            }
            _ => {
                warnings.push(format!("{} is not used", quoted(name)));
                continue;
            }
        };
        let tensor = load(file.tensor(name)?)?;
        ensure!(
            tensor.shape() == ids.shape(),
            "`{name}` is {:?}, but `input_ids` is {:?}",
            tensor.shape(),
            ids.shape()
        );
        for ((number, row), values) in rows.iter_mut().enumerate().zip(table(&tensor)?) {
            apply(row, &values).with_context(|| format!("`{name}` of row {number}"))?;
        }
    }
    Ok((rows, warnings))
}

fn load(view: TensorView) -> Result<Tensor> {
    Ok(match view.dtype() {
        // candle has neither dtype, and masks are often saved in them.
        Dtype::BOOL | Dtype::I8 if view.data().is_ascii() => {
            Tensor::from_raw_buffer(view.data(), DType::U8, view.shape(), &Device::Cpu)?
        }
        _ => view.load(&Device::Cpu)?,
    })
}

/// Rotary positions are relative, so a row without its padding computes the same.
fn cut_padding(row: &mut Row, mask: &[i64]) -> Result<()> {
    mask_labels(row, mask)?;
    let start = mask.iter().position(|on| *on == 1).unwrap_or(0);
    row.tokens = start..start + mask.iter().filter(|on| **on == 1).count();
    ensure!(
        !mask[row.tokens.clone()].contains(&0),
        "it hides tokens between others, and only padding at the ends can be hidden"
    );
    Ok(())
}

fn mask_labels(row: &mut Row, mask: &[i64]) -> Result<()> {
    ensure!(mask.iter().all(|on| [0, 1].contains(on)), "it must be all 0 or 1");
    row.labels
        .iter_mut()
        .zip(mask)
        .filter(|(_, on)| **on == 0)
        .for_each(|(label, _)| *label = IGNORED);
    Ok(())
}

fn check_positions(row: &mut Row, positions: &[i64]) -> Result<()> {
    let counts_up = positions[row.tokens.clone()]
        .windows(2)
        .all(|pair| pair[0].checked_add(1) == Some(pair[1]));
    ensure!(counts_up, "it does not count up by one, and a row must be one sequence");
    Ok(())
}
