//! What sets one layer's attention apart from another's: its window, and whether it has rotary embeddings.

use super::family::Windows;
use super::keys::{Keys, parse};
use crate::limits::not_implemented;

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";

#[derive(Clone, Copy, Debug)]
pub(super) struct LayerType {
    /// How many keys a query sees at most, its own included.
    pub window: Option<usize>,
    pub has_rope: bool,
}

pub(super) fn layer_types(keys: &Keys, layers: usize) -> Result<Vec<LayerType>, String> {
    let (has_rope, window) = (with_rope(keys, layers)?, window(keys)?);
    let usual = |layer: usize| -> Result<bool, String> {
        Ok(match keys.family.windows {
            Windows::AllButEvery(period) => {
                !(layer + 1).is_multiple_of(keys.size_or("sliding_window_pattern", period)?)
            }
            _ if window.is_none() => false,
            Windows::Never => false,
            Windows::Always => true,
            Windows::Late => layer >= keys.required("max_window_layers")?,
            Windows::WithoutRope => !has_rope[layer],
        })
    };
    let listed = listed(keys, layers)?;
    let layer_type = |layer: usize| {
        let slides = listed.as_ref().map_or_else(|| usual(layer), |listed| Ok(listed[layer]))?;
        if !keys.reads("layer_types") && slides != usual(layer)? {
            return Err(not_implemented("layer_types", &keys.given["layer_types"]));
        }
        if slides && window.is_none() {
            return Err(format!(
                "`layer_types` makes layer {layer} slide, but `sliding_window` is null or not in use"
            ));
        }
        Ok(LayerType { window: window.filter(|_| slides), has_rope: has_rope[layer] })
    };
    (0..layers).map(layer_type).collect()
}

fn window(keys: &Keys) -> Result<Option<usize>, String> {
    let given = keys.given.get("sliding_window").filter(|window| !window.is_null());
    if let Some(window) = given.filter(|_| keys.family.windows == Windows::Never) {
        return Err(not_implemented("sliding_window", window));
    }
    if keys.reads("use_sliding_window") && !keys.flag("use_sliding_window")? {
        return Ok(None);
    }
    match keys.optional("sliding_window")? {
        Some(0) => Err("`sliding_window` is 0, but must be positive or null".into()),
        window => Ok(window),
    }
}

/// Whether each layer slides, if the config lists that.
fn listed(keys: &Keys, layers: usize) -> Result<Option<Vec<bool>>, String> {
    let given = keys.given.get("layer_types").cloned().unwrap_or_default();
    let Some(types) = parse::<Vec<String>>("layer_types", &given)? else { return Ok(None) };
    if let Some(other) = types.iter().find(|kind| ![FULL, SLIDING].contains(&kind.as_str())) {
        return Err(format!("`layer_types` has {other:?}, which is not implemented"));
    }
    check_covers("layer_types", types.len(), layers)?;
    Ok(Some(types.iter().map(|kind| kind == SLIDING).collect()))
}

fn with_rope(keys: &Keys, layers: usize) -> Result<Vec<bool>, String> {
    if !keys.reads("no_rope_layers") {
        return Ok(vec![keys.family.layout.positions.is_none(); layers]);
    }
    // Despite its name, the list has 1 for a layer with rope.
    if let Some(list) = keys.optional::<Vec<u8>>("no_rope_layers")? {
        check_covers("no_rope_layers", list.len(), layers)?;
        return Ok(list.into_iter().map(|entry| entry != 0).collect());
    }
    let interval = keys.size("no_rope_layer_interval")?;
    Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect())
}

fn check_covers(key: &str, entries: usize, layers: usize) -> Result<(), String> {
    if entries < layers {
        return Err(format!("`{key}` has {entries} entries, but there are {layers} layers"));
    }
    Ok(())
}
