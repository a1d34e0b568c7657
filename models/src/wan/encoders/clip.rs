//! CLIP's vision transformer, as transformers' `CLIPVisionModel`, up to the last block but one.

use candle_core::{DType, Device, Result, Tensor};
use candle_fsdp::nn::{self, Attention, LayerNorm, Linear, ops};
use candle_fsdp::{ModelFiles, Renaming};
use candle_nn::VarBuilder;

use super::stored::{Stored, Wanted};
use crate::limits::{invalid, not_implemented};

/// Wan-AI's names, and then transformers'. Wan-AI joins the queries, keys and values, which keep its name.
const ORIGINAL: [(&str, &str); 10] = [
    ("patch_embedding", "embeddings.patch_embedding"),
    ("cls_embedding", CLASS),
    ("pos_embedding", POSITIONS),
    ("pre_norm", "pre_layrnorm"),
    ("transformer.*.norm1", "encoder.layers.*.layer_norm1"),
    ("transformer.*.attn.to_qkv", "encoder.layers.*.self_attn.to_qkv"),
    ("transformer.*.attn.proj", "encoder.layers.*.self_attn.out_proj"),
    ("transformer.*.norm2", "encoder.layers.*.layer_norm2"),
    ("transformer.*.mlp.0", "encoder.layers.*.mlp.fc1"),
    ("transformer.*.mlp.2", "encoder.layers.*.mlp.fc2"),
];
const PATCHES: &str = "embeddings.patch_embedding.weight";
const CLASS: &str = "embeddings.class_embedding";
const POSITIONS: &str = "embeddings.position_embedding.weight";

/// The image encoder of Wan 2.1's image-to-video. Every rank holds all of it.
pub struct Clip {
    sizes: Sizes,
    patches: Linear,
    class: Tensor,
    positions: Tensor,
    norm: LayerNorm,
    blocks: Vec<Block>,
}

#[derive(Clone, Copy)]
struct Sizes {
    is_original: bool,
    width: usize,
    heads: usize,
    mlp: usize,
    patch: usize,
    /// The patches along each side of an image.
    grid: usize,
    /// The blocks that run, which are all but the last.
    layers: usize,
    eps: f64,
    has_quick_gelu: bool,
}

struct Block {
    norms: [LayerNorm; 2],
    qkv: [Linear; 3],
    out: Linear,
    mlp: [Linear; 2],
}

impl Clip {
    /// Loads transformers' files or Wan-AI's. Every rank must call it. Without a config, what no shape tells is as
    /// in the released model.
    pub fn load(files: ModelFiles, dtype: DType) -> candle_fsdp::Result<Self> {
        let (stored, sizes) = Sizes::read(files)?;
        let vb = stored.files.var_builder(dtype)?;
        let [patches, class, positions] =
            sizes.embeddings().map(|(name, shape)| vb.get(shape, &name));
        let block = |at| Block::new(&sizes, vb.pp("encoder.layers").pp(at));
        Ok(Self {
            patches: Linear::new(patches?.flatten_from(1)?, None),
            class: class?.reshape((1, sizes.width))?,
            positions: positions?.reshape(((), sizes.width))?,
            norm: nn::layer_norm(sizes.width, sizes.eps, vb.pp("pre_layrnorm"))?,
            blocks: (0..sizes.layers).map(block).collect::<Result<_>>()?,
            sizes,
        })
    }

    /// Checks the names and shapes in `files` as [`load`](Self::load) does, and reads no weights. It returns the
    /// tokens and the width of a result.
    pub fn check(files: ModelFiles) -> candle_fsdp::Result<[usize; 2]> {
        Sizes::read(files).map(|(_, sizes)| [sizes.grid.pow(2) + 1, sizes.width])
    }

    /// The side of the square that it takes.
    pub fn image_size(&self) -> usize {
        self.sizes.grid * self.sizes.patch
    }

    /// From normalised pixels of `[3, side, side]` to `[tokens, width]`, in f32 on the
    /// CPU. No other rank takes part.
    pub fn encode(&self, pixels: &Tensor) -> Result<Tensor> {
        let (Sizes { grid, patch, .. }, side) = (self.sizes, self.image_size());
        if pixels.dims() != [3, side, side] {
            return invalid(format!(
                "CLIP takes images of [3, {side}, {side}], but its preprocessor made {:?}",
                pixels.shape()
            ));
        }
        let _no_grad = candle_fsdp::no_grad();
        let patches = pixels.reshape((3, grid, patch, grid, patch))?.permute((1, 3, 0, 2, 4))?;
        let patches = patches.reshape((grid * grid, ()))?.to_dtype(self.class.dtype())?;
        let tokens = patches.to_device(self.class.device())?.apply(&self.patches)?;
        let tokens = ops::add(&Tensor::cat(&[&self.class, &tokens], 0)?, &self.positions)?;
        let mut x = tokens.unsqueeze(0)?.apply(&self.norm)?;
        for block in &self.blocks {
            x = block.forward(&x, &self.sizes)?;
        }
        x.squeeze(0)?.to_device(&Device::Cpu)?.to_dtype(DType::F32)
    }
}

impl Sizes {
    fn read(files: ModelFiles) -> candle_fsdp::Result<(Stored, Self)> {
        let layouts = [
            Renaming::default(),
            Renaming::default().prefix("vision_model."),
            Renaming::new(ORIGINAL).prefix("visual."),
        ];
        let stored = Stored::open(files, "CLIP, Wan's image encoder", PATCHES, layouts)?;
        let config = stored.config("clip_vision_model")?;
        let is_original = stored.has("encoder.layers.0.self_attn.to_qkv.weight");
        let [width, _, patch, _] = stored.shape(PATCHES)?;
        let tokens = match is_original {
            true => stored.shape::<3>(POSITIONS)?[1],
            false => stored.shape::<2>(POSITIONS)?[0],
        };
        let [mlp, _] = stored.shape("encoder.layers.0.mlp.fc1.weight")?;
        let heads = config["num_attention_heads"].as_u64().unwrap_or(16) as usize;
        if !width.is_multiple_of(heads) {
            return Err(stored.refuse(format!("its width of {width} is not {heads} whole heads")));
        }
        let has_quick_gelu = match config["hidden_act"].as_str() {
            None | Some("gelu") => false,
            Some("quick_gelu") => true,
            Some(other) => return Err(stored.refuse(not_implemented("hidden_act", other))),
        };
        let sizes = Self {
            is_original,
            width,
            heads,
            mlp,
            patch,
            grid: (tokens - 1).isqrt(),
            layers: stored.layers("encoder.layers.").saturating_sub(1),
            eps: config["layer_norm_eps"].as_f64().unwrap_or(1e-5),
            has_quick_gelu,
        };
        stored.check(sizes.embeddings().into_iter().chain(sizes.layer_tensors()))?;
        Ok((stored, sizes))
    }

    fn embeddings(&self) -> [Wanted; 3] {
        let (width, tokens) = (self.width, self.grid.pow(2) + 1);
        [
            (PATCHES.into(), vec![width, 3, self.patch, self.patch]),
            (CLASS.into(), if self.is_original { vec![1, 1, width] } else { vec![width] }),
            (POSITIONS.into(), [1, tokens, width][usize::from(!self.is_original)..].into()),
        ]
    }

    fn layer_tensors(&self) -> impl Iterator<Item = Wanted> {
        let (width, mlp) = (self.width, self.mlp);
        let mut block = vec![
            ("layer_norm1", vec![width]),
            ("layer_norm2", vec![width]),
            ("self_attn.out_proj", vec![width, width]),
            ("mlp.fc1", vec![mlp, width]),
            ("mlp.fc2", vec![width, mlp]),
        ];
        match self.is_original {
            true => block.push(("self_attn.to_qkv", vec![3 * width, width])),
            false => block.extend(PROJECTIONS.map(|name| (name, vec![width, width]))),
        }
        let of_block = move |at| {
            block
                .clone()
                .into_iter()
                .map(move |(name, shape)| (format!("encoder.layers.{at}.{name}"), shape))
        };
        let layers =
            (0..self.layers).flat_map(of_block).chain([("pre_layrnorm".into(), vec![width])]);
        layers.flat_map(|(layer, shape): Wanted| {
            [(format!("{layer}.bias"), vec![shape[0]]), (format!("{layer}.weight"), shape)]
        })
    }
}

const PROJECTIONS: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];

impl Block {
    fn new(sizes: &Sizes, vb: VarBuilder) -> Result<Self> {
        let Sizes { width, mlp, eps, .. } = *sizes;
        let linear = |inputs, outputs, name| nn::linear(inputs, outputs, vb.pp(name));
        let [q, k, v] = if sizes.is_original {
            let joined = linear(width, 3 * width, "self_attn.to_qkv")?;
            [0, 1, 2].map(|third| {
                let part = |all: &Tensor| all.narrow(0, third * width, width)?.force_contiguous();
                Ok(Linear::new(part(joined.weight())?, joined.bias().map(part).transpose()?))
            })
        } else {
            PROJECTIONS.map(|name| linear(width, width, name))
        };
        let norm = |name| nn::layer_norm(width, eps, vb.pp(name));
        Ok(Self {
            norms: [norm("layer_norm1")?, norm("layer_norm2")?],
            qkv: [q?, k?, v?],
            out: linear(width, width, "self_attn.out_proj")?,
            mlp: [linear(width, mlp, "mlp.fc1")?, linear(mlp, width, "mlp.fc2")?],
        })
    }

    fn forward(&self, x: &Tensor, sizes: &Sizes) -> Result<Tensor> {
        let normed = x.apply(&self.norms[0])?;
        let [q, k, v] = self.qkv.each_ref().map(|projection| normed.apply(projection));
        let attended = Attention::new(sizes.width / sizes.heads).forward(&q?, &k?, &v?)?;
        let x = ops::add(x, &attended.apply(&self.out)?)?;
        let inner = x.apply(&self.norms[1])?.apply(&self.mlp[0])?;
        let inner = match sizes.has_quick_gelu {
            // x · sigmoid(1.702 x)
            true => {
                ((inner.to_dtype(DType::F32)? * 1.702)?.silu()? / 1.702)?.to_dtype(x.dtype())?
            }
            false => ops::gelu_erf(&inner)?,
        };
        ops::add(&x, &inner.apply(&self.mlp[1])?)
    }
}
