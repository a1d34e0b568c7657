//! Attention: fused by cuDNN where that takes it, and otherwise in tiles.

mod fused;
mod graph;
mod tiled;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use self::fused::Fused;
pub use self::graph::{AttentionGraph, Pass, Role};
use super::{Result, Span, SpanMut};
use crate::memory::ledger;
use crate::{Attention, Float, Mask};

/// How many passes have taken each path: `None` for cuDNN, or the reason for tiles.
static PATHS: Mutex<BTreeMap<Option<String>, usize>> = Mutex::new(BTreeMap::new());
static IS_SILENT: AtomicBool = AtomicBool::new(false);

/// How many passes of attention this process has run on a GPU: through cuDNN, and in tiles.
pub fn attention_paths() -> [usize; 2] {
    let paths = PATHS.lock().unwrap_or_else(PoisonError::into_inner);
    let fused = paths.get(&None).copied().unwrap_or(0);
    [fused, paths.values().sum::<usize>() - fused]
}

/// Keeps this process from logging its paths, since another on its host does.
pub fn silence_attention_paths() {
    IS_SILENT.store(true, Ordering::Relaxed);
}

#[allow(clippy::too_many_arguments)]
pub fn attention(
    sizes: &Attention,
    mask: &Mask,
    q: Span,
    k: Span,
    v: Span,
    bias: Span,
    mut y: SpanMut,
    mut log_sums: SpanMut,
) -> Result {
    match choose(Pass::Forward, sizes, mask, q) {
        Some(calls) => {
            calls.iter().try_for_each(|call| call.forward([q, k, v], &mut y, &mut log_sums))
        }
        None => tiled::forward(sizes, mask, [q, k, v, bias], y, log_sums),
    }
}

#[allow(clippy::too_many_arguments)]
pub fn attention_backward(
    sizes: &Attention,
    mask: &Mask,
    q: Span,
    k: Span,
    v: Span,
    bias: Span,
    y: Span,
    log_sums: Span,
    dy: Span,
    dq: SpanMut,
    dk: SpanMut,
    dv: SpanMut,
    d_bias: SpanMut,
) -> Result {
    let Some(calls) = choose(Pass::backward_of(sizes), sizes, mask, q) else {
        return tiled::backward(sizes, mask, [q, k, v, bias, log_sums, dy], [dq, dk, dv, d_bias]);
    };
    let mut outputs = [dq, dk, dv];
    calls.iter().try_for_each(|call| call.backward([q, k, v, y, log_sums, dy], &mut outputs))
}

/// cuDNN's calls for the pass, or `None` if the pass must run in tiles. Each path is logged the first time
/// that it is taken.
fn choose<'a>(pass: Pass, sizes: &Attention, mask: &Mask, q: Span<'a>) -> Option<Vec<Fused<'a>>> {
    if q.len == 0 {
        return None;
    }
    let fused = Fused::plan(pass, sizes, mask, q);
    if ledger::is_kept() {
        return fused.ok();
    }
    let mut paths = PATHS.lock().unwrap_or_else(PoisonError::into_inner);
    let count = paths.entry(fused.as_ref().err().cloned()).or_default();
    *count += 1;
    match &fused {
        _ if *count > 1 || IS_SILENT.load(Ordering::Relaxed) => {}
        Ok(_) => tracing::info!("attention is fused by cuDNN, which takes its dtype and sizes"),
        Err(cause) if q.float == Float::F32 => tracing::info!("attention runs in tiles: {cause}"),
        Err(cause) => crate::warn!("attention runs in tiles, which is much slower: {cause}"),
    }
    fused.ok()
}
