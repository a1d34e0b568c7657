//! Running token-wise layers on a few tokens at a time.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use parking_lot::Mutex;

use crate::shard::{Engine, Tensors, emptied, flatten, refill};

/// Returns `body(module, by_token, shared)`, where each token's outputs depend on no other token.
///
/// Under [`ShardConfig::token_tiles`](crate::ShardConfig::token_tiles) the body runs on one tile of tokens after
/// another, and again in the backward pass, so what it makes on the way never exists for all tokens at once.
/// Otherwise this is a plain call.
///
/// The tensors of `by_token` and the outputs are floats with the tokens in their last dimension but one, as
/// `[batch, tokens, width]` and a rotary table have. Every tile gets the whole of `shared`. The body must call
/// no sharded [`crate::Unit`], since ranks may have different numbers of tiles.
pub fn in_tiles<M, T, S, O>(
    module: &M,
    mut by_token: T,
    mut shared: S,
    body: fn(&M, T, S) -> Result<O>,
) -> Result<O>
where
    M: Clone + Send + Sync + 'static,
    T: Tensors + Clone + Send + Sync + 'static,
    S: Tensors + Clone + Send + Sync + 'static,
    O: Tensors + Send + 'static,
{
    let engine = Engine::running().filter(|engine| engine.plan.token_tiles.is_some());
    let Some(engine) = engine else { return body(module, by_token, shared) };
    let mut inputs = flatten(&mut by_token);
    let tiled = inputs.len();
    inputs.extend(flatten(&mut shared));
    let (module, forms) = (module.clone(), (emptied(by_token)?, emptied(shared)?));
    let output_form = Arc::new(Mutex::new(None));
    let last_output = output_form.clone();
    let flat_body = move |inputs: Vec<Tensor>| {
        let (by_token, shared) = refill(forms.clone(), inputs);
        let mut outputs = body(&module, by_token, shared)?;
        let flat = flatten(&mut outputs);
        *last_output.lock() = Some(emptied(outputs)?);
        Ok(flat)
    };
    let outputs = engine.run_in_tiles(inputs, tiled, Box::new(flat_body))?;
    let form = output_form.lock().take().ok_or(candle_core::Error::UnwrapNone)?;
    Ok(refill(form, outputs))
}
