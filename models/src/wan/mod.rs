//! The video transformer of Wan 2.1 and 2.2, as diffusers' `WanTransformer3DModel`. [`open`] finds one in
//! any of the layouts that it is published in.
//!
//! Under mixed precision the time embedder, the modulation tables and the blocks' layer norms stay in
//! f32, as they do in diffusers.

pub mod flow;
pub mod sampling;
pub mod vae;

mod block;
mod branches;
mod condition;
mod config;
mod encoders;
mod expert;
mod files;
mod layers;
mod original;
mod positions;
mod shapes;
mod timesteps;

use candle_core::{DType, Result, Tensor};
use candle_fsdp::nn::{Linear, TokenSplit, ops};
use candle_fsdp::{FullyShard, Sharder};
use candle_nn::VarBuilder;
pub use config::WanConfig;
pub use encoders::{Clip, Umt5, clean_prompt};
pub use expert::Expert;
pub use files::{check_output, open, open_config};
pub use timesteps::Timesteps;

use self::block::Stack;
use self::branches::Branches;
use self::condition::{Condition, ConditionEmbedder};
use self::layers::{Modulation, linear, linear_of_shape};
use self::positions::in_runs;
use crate::limits::invalid;

/// Predicts the flow from clean latents to noise.
pub struct Wan {
    /// A convolution whose stride is its size, which is a linear layer on each patch.
    patch_embedding: Linear,
    condition_embedder: ConditionEmbedder,
    blocks: Stack,
    branches: Option<Branches>,
    modulation: Modulation<2>,
    proj_out: Linear,
    config: WanConfig,
    dtype: DType,
}

impl Wan {
    /// Asks `vb` for the tensors of a diffusers checkpoint.
    pub fn new(config: &WanConfig, vb: VarBuilder) -> Result<Self> {
        let (dim, [frames, height, width]) = (config.dim(), config.patch_size());

        Ok(Self {
            patch_embedding: linear_of_shape(
                (dim, config.in_channels(), frames, height, width),
                vb.pp("patch_embedding"),
            )?,
            condition_embedder: ConditionEmbedder::new(config, vb.pp("condition_embedder"))?,
            blocks: Stack::new(config, config.0.num_layers, vb.pp("blocks"))?,
            branches: (config.branches() > 0).then(|| Branches::new(config, &vb)).transpose()?,
            modulation: Modulation::new(dim, &vb)?,
            proj_out: linear(
                dim,
                config.out_channels() * frames * height * width,
                vb.pp("proj_out"),
            )?,
            config: config.clone(),
            dtype: vb.dtype(),
        })
    }

    /// `latents` is `[batch, channels, frames, height, width]`, `timestep` is `[batch]`, from 0 to
    /// 1,000, and `text` is `[batch, tokens, text_dim]`. They may have any float dtype; the timestep is
    /// never rounded. The result has the latents' size, in the compute dtype.
    ///
    /// `timestep` may also be `[batch, n]`, for `n` equal runs of a sample's tokens, which are in the order
    /// of frame, row and column. So `n` can be the tokens, as in diffusers, or more cheaply the frames.
    ///
    /// For image-to-video, the [`WanConfig::conditioning_channels`] follow the noisy ones in `latents`.
    ///
    /// It runs the backbone alone, whether or not the model has branches. Under sequence parallelism the ranks
    /// of a group pass the same arguments, and each gets the whole result.
    pub fn forward(&self, latents: &Tensor, timestep: &Tensor, text: &Tensor) -> Result<Tensor> {
        self.forward_with_image(latents, timestep, text, None)
    }

    /// [`forward`](Self::forward) with CLIP's `[batch, tokens, image_dim]`, which a model needs if it has a
    /// [`WanConfig::image_dim`], and refuses if not.
    pub fn forward_with_image(
        &self,
        latents: &Tensor,
        timestep: &Tensor,
        text: &Tensor,
        image: Option<&Tensor>,
    ) -> Result<Tensor> {
        Ok(self.predict(latents, timestep, (text, 1), image, &[])?.0)
    }

    /// [`forward_with_image`](Self::forward_with_image) for `text` that is still to be padded with zeros.
    ///
    /// Those rows all give the same key and value, so on a CPU one of them stands for all. That needs a bias on the
    /// scores, which on a GPU would rule out cuDNN.
    fn forward_unpadded(
        &self,
        latents: &Tensor,
        timestep: &Tensor,
        text: &Tensor,
        image: Option<&Tensor>,
    ) -> Result<Tensor> {
        let padding = self.config.text_len().saturating_sub(text.dim(1)?);
        let rows = if text.device().is_cpu() { padding.min(1) } else { padding };
        let text = (&text.pad_with_zeros(1, 0, rows)?, padding - rows + 1);
        Ok(self.predict(latents, timestep, text, image, &[])?.0)
    }

    /// [`forward`](Self::forward), and a prediction from each group of blocks that `enable_mcp` adds.
    ///
    /// `later` has the noisy latents and timestep of a later chunk for each group, in the shapes of the
    /// first two arguments. The hidden states of the chosen layers are joined and fused by an MLP. A
    /// group projects those and its chunk's tokens to one stream, and runs its blocks on that. The
    /// embedders and the head are the backbone's.
    pub fn forward_with_branches(
        &self,
        latents: &Tensor,
        timestep: &Tensor,
        text: &Tensor,
        later: &[(Tensor, Tensor)],
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let fits = |(chunk, time): &(Tensor, Tensor)| {
            chunk.shape() == latents.shape() && time.shape() == timestep.shape()
        };
        if later.len() != self.config.branches() || !later.iter().all(fits) {
            let shapes: Vec<_> =
                later.iter().map(|(chunk, time)| (chunk.shape(), time.shape())).collect();
            return invalid(format!(
                "a Wan of {} branches needs as many later chunks of {:?}, not {shapes:?}",
                self.config.branches(),
                (latents.shape(), timestep.shape())
            ));
        }
        self.predict(latents, timestep, (text, 1), None, later)
    }

    /// The last token of `text` counts `repeats` times.
    fn predict(
        &self,
        latents: &Tensor,
        timestep: &Tensor,
        (text, repeats): (&Tensor, usize),
        image: Option<&Tensor>,
        later: &[(Tensor, Tensor)],
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let grid = self.check(latents, timestep, text)?;
        self.check_image(image, latents.dim(0)?)?;
        // A rank takes the same part of each run of tokens that shares a timestep, so the runs stay equal. Where
        // each token has its own, the timesteps are split too, unless that would leave a rank with none.
        let (tokens, runs) =
            (grid.iter().product::<usize>(), timestep.dims().get(1).copied().unwrap_or(1));
        let is_by_token = runs == tokens && runs > 1 && tokens >= TokenSplit::ranks();
        let split = if is_by_token {
            TokenSplit::new(tokens)
        } else {
            TokenSplit::of_runs(runs, tokens / runs)
        }?;
        let own_time =
            |time: &Tensor| if is_by_token { split.own(time, 1) } else { Ok(time.clone()) };
        // Attention sees only differences of positions, so the later chunks can use these too.
        let rotary = {
            let (cos, sin) =
                positions::rotary_tables(grid, self.config.0.attention_head_dim, latents.device())?;
            (split.own(&cos, 0)?, split.own(&sin, 0)?)
        };
        let image = image.map(|image| image.to_dtype(self.dtype)).transpose()?;
        let context =
            self.condition_embedder.embed_context(&text.to_dtype(self.dtype)?, repeats, image)?;
        let branches = self.branches.as_ref().filter(|_| !later.is_empty());

        let (condition, mut hidden) =
            (self.condition_embedder.forward(&own_time(timestep)?, &context)?, Vec::new());
        let x = self.blocks.forward(
            self.embed(latents, &condition, grid, &split)?,
            &condition,
            &rotary,
            |layer, x| {
                if branches.is_some() && self.config.0.mcp_hidden_collect_layers.contains(&layer) {
                    hidden.push(x.clone());
                }
            },
        )?;
        let prediction = self.head(&x, &condition, grid, &split)?;
        let Some(branches) = branches else { return Ok((prediction, Vec::new())) };

        let fused = branches.fuse(&hidden)?;
        let predictions = branches.groups.iter().zip(later).map(|(group, (latents, timestep))| {
            let condition = self.condition_embedder.forward(&own_time(timestep)?, &context)?;
            let x = group.merge(&fused, &self.embed(latents, &condition, grid, &split)?)?;
            self.head(
                &group.blocks.forward(x, &condition, &rotary, |_, _| ())?,
                &condition,
                grid,
                &split,
            )
        });
        Ok((prediction, predictions.collect::<Result<_>>()?))
    }

    /// Returns the patches along each axis.
    fn check(&self, latents: &Tensor, timestep: &Tensor, text: &Tensor) -> Result<[usize; 3]> {
        let (config, (batch, channels, frames, height, width)) = (&self.config, latents.dims5()?);
        let text_fits = matches!(*text.dims(), [samples, _, dim] if samples == batch && dim == config.text_dim());
        let time_fits = matches!(*timestep.dims(), [samples] | [samples, _] if samples == batch);
        if channels != config.in_channels() || !time_fits || !text_fits {
            return invalid(format!(
                "a Wan of {} channels and text of width {} cannot take latents of {:?}, timesteps of {:?} and text of {:?}",
                config.in_channels(),
                config.text_dim(),
                latents.shape(),
                timestep.shape(),
                text.shape()
            ));
        }
        let grid = config.grid([frames, height, width])?;
        let tokens: usize = grid.iter().product();
        match *timestep.dims() {
            [_, runs] if !tokens.is_multiple_of(runs) => invalid(format!(
                "{runs} timesteps a sample cannot be shared out evenly among its {tokens} tokens"
            )),
            _ => Ok(grid),
        }
    }

    fn check_image(&self, image: Option<&Tensor>, batch: usize) -> Result<()> {
        match (self.config.image_dim(), image.map(Tensor::dims)) {
            (None, None) => Ok(()),
            (Some(dim), Some(&[samples, (1..), width])) if (samples, width) == (batch, dim) => {
                Ok(())
            }
            (None, Some(_)) => {
                invalid("this Wan has no `image_dim`, so it takes no image tokens".into())
            }
            (Some(dim), given) => invalid(format!(
                "this Wan needs image tokens of [{batch}, tokens, {dim}], but got {}",
                given.map_or("none".into(), |dims| format!("{dims:?}"))
            )),
        }
    }

    fn embed(
        &self,
        latents: &Tensor,
        condition: &Condition,
        grid: [usize; 3],
        split: &TokenSplit,
    ) -> Result<Tensor> {
        let patches =
            positions::patchify(&latents.to_dtype(self.dtype)?, grid, self.config.patch_size())?;
        in_runs(split.own(&patches, 1)?, condition.time.dim(0)?)?.apply(&self.patch_embedding)
    }

    fn head(
        &self,
        x: &Tensor,
        condition: &Condition,
        grid: [usize; 3],
        split: &TokenSplit,
    ) -> Result<Tensor> {
        let [shift, scale] = self.modulation.rows(&condition.time)?;
        let x = ops::modulated_layer_norm(x, &shift, &scale, self.config.0.eps as f32)?
            .apply(&self.proj_out)?;
        positions::unpatchify(
            &split.gather(&in_runs(x, condition.context.0.dim(0)?)?, 1)?,
            grid,
            self.config.patch_size(),
        )
    }
}

impl FullyShard for Wan {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        self.condition_embedder.fully_shard(sharder)?;
        self.blocks.fully_shard(sharder)?;
        self.branches.iter().try_for_each(|branches| branches.fully_shard(sharder))
    }
}
