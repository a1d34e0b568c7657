//! Where each token is: cutting a clip into patches, and their rotary tables.

use candle_core::{Device, Result, Tensor};

const THETA: f64 = 10_000.;

/// From `[batch, channels, frames, height, width]` to `[batch, tokens, features]`, with a patch's
/// features in the order of the convolution's weight: channel first.
pub(super) fn patchify(
    latents: &Tensor,
    [f, h, w]: [usize; 3],
    [pf, ph, pw]: [usize; 3],
) -> Result<Tensor> {
    let (batch, channels) = (latents.dim(0)?, latents.dim(1)?);
    let split = latents.reshape(vec![batch, channels, f, pf, h, ph, w, pw])?;
    split.permute([0, 2, 4, 6, 1, 3, 5, 7])?.reshape((batch, f * h * w, channels * pf * ph * pw))
}

/// The inverse of [`patchify`], but for features that have the channel last.
pub(super) fn unpatchify(
    tokens: &Tensor,
    [f, h, w]: [usize; 3],
    [pf, ph, pw]: [usize; 3],
) -> Result<Tensor> {
    let (batch, channels) = (tokens.dim(0)?, tokens.dim(2)? / (pf * ph * pw));
    let split = tokens.reshape(vec![batch, f, h, w, pf, ph, pw, channels])?;
    split.permute([0, 7, 1, 4, 2, 5, 3, 6])?.reshape((batch, channels, f * pf, h * ph, w * pw))
}

/// The same tokens as `[runs, tokens, features]`. Blocks hold a run for each timestep, and attention
/// needs one for each sample.
pub(super) fn in_runs(tokens: Tensor, runs: usize) -> Result<Tensor> {
    let (now, len, features) = tokens.dims3()?;
    // Even a reshape that changes nothing would keep its input for the backward pass.
    if now == runs { Ok(tokens) } else { tokens.reshape((runs, now * len / runs, features)) }
}

/// The rotary cosines and sines, `[tokens, head_dim / 2]`. Height and width each turn a third of a head's pairs,
/// and the frame turns the rest.
pub(super) fn rotary_tables(
    grid: [usize; 3],
    head_dim: usize,
    device: &Device,
) -> Result<(Tensor, Tensor)> {
    let spatial = head_dim / 6;
    let pairs = [head_dim / 2 - 2 * spatial, spatial, spatial];
    // Only a short table for each axis is made on the host.
    let table = |wave: fn(f64) -> f64| {
        let of_axis = |axis: usize| {
            let (positions, pairs) = (grid[axis], pairs[axis]);
            let value = |at: usize| {
                wave((at / pairs) as f64 / THETA.powf((at % pairs) as f64 / pairs as f64)) as f32
            };
            let mut shape = vec![1, 1, 1, pairs];
            shape[axis] = positions;
            Tensor::from_iter((0..positions * pairs).map(value), device)?
                .reshape(shape)?
                .broadcast_as((grid[0], grid[1], grid[2], pairs))?
                .contiguous()
        };
        let axes = (0..3).filter(|axis| pairs[*axis] > 0).map(of_axis);
        Tensor::cat(&axes.collect::<Result<Vec<_>>>()?, 3)?.flatten_to(2)
    };
    Ok((table(f64::cos)?, table(f64::sin)?))
}
