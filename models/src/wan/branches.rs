//! Multi-chunk prediction: groups of blocks beside the backbone, each of which denoises a later chunk
//! of the video from the backbone's hidden states.

use candle_core::{D, Module, Result, Tensor};
use candle_fsdp::nn::Linear;
use candle_fsdp::{Sharder, Unit};
use candle_nn::VarBuilder;

use super::WanConfig;
use super::block::Stack;
use super::layers::linear;

pub(super) struct Branches {
    mlp_hidden: Unit<Fusion>,
    pub groups: Vec<Group>,
}

pub(super) struct Group {
    projection: Unit<Linear>,
    pub blocks: Stack,
}

/// Two linear layers with a SiLU between them.
struct Fusion(Linear, Linear);

impl Branches {
    pub fn new(config: &WanConfig, vb: &VarBuilder) -> Result<Self> {
        let (json, dim) = (&config.0, config.dim());
        let collected = json.mcp_hidden_collect_layers.len() * dim;
        let group = |at| {
            let projection = vb.pp("mcp_projections").pp(at);
            Ok(Group {
                projection: Unit::new(projection, |vb| linear(2 * dim, dim, vb))?,
                blocks: Stack::new(config, json.mcp_blocks_per_group, vb.pp("mcp_blocks").pp(at))?,
            })
        };
        Ok(Self {
            mlp_hidden: Unit::new(vb.pp("mcp_mlp_hidden"), |vb| {
                Ok(Fusion(linear(collected, dim, vb.pp(0))?, linear(dim, dim, vb.pp(2))?))
            })?,
            groups: (0..config.branches()).map(group).collect::<Result<_>>()?,
        })
    }

    /// One stream from the hidden states of the chosen layers.
    pub fn fuse(&self, hidden: &[Tensor]) -> Result<Tensor> {
        Tensor::cat(hidden, D::Minus1)?.apply(&self.mlp_hidden)
    }

    pub fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        sharder.shard(&self.mlp_hidden)?;
        self.groups.iter().try_for_each(|group| {
            sharder.shard(&group.projection)?;
            group.blocks.fully_shard(sharder)
        })
    }
}

impl Group {
    /// The input of the first block, from the fused stream and the tokens of the group's own chunk.
    pub fn merge(&self, fused: &Tensor, tokens: &Tensor) -> Result<Tensor> {
        Tensor::cat(&[fused, tokens], D::Minus1)?.apply(&self.projection)
    }
}

impl Module for Fusion {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.apply(&self.0)?.silu()?.apply(&self.1)
    }
}
