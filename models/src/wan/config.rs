use std::ops::Range;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Expert, original};
use crate::limits::{check_sizes, not_implemented};

pub(super) const CLASS: &str = "WanTransformer3DModel";
pub(super) const QK_NORM: &str = "rms_norm_across_heads";
/// The latent channels of the VAE that only TI2V-5B uses.
const TI2V_CHANNELS: usize = 48;

/// The `config.json` of diffusers' `WanTransformer3DModel`. What it leaves out has diffusers' default.
/// The config of Wan-AI's `WanModel` is read too; [`super::open`] completes it from the weights.
///
/// `enable_mcp` adds `num_mcp_modules` (3) groups of `mcp_blocks_per_group` (3) blocks, fed by the layers
/// `mcp_hidden_collect_layers` (3, 11, 19 and 29); see [`super::Wan::forward_with_branches`].
///
/// Any other option that is set, such as those of VACE, is refused by name.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct WanConfig(pub(super) Json);

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub(super) struct Json {
    pub patch_size: [usize; 3],
    pub num_attention_heads: usize,
    pub attention_head_dim: usize,
    pub in_channels: usize,
    out_channels: Option<usize>,
    pub text_dim: usize,
    pub freq_dim: usize,
    pub ffn_dim: usize,
    pub num_layers: usize,
    pub cross_attn_norm: bool,
    qk_norm: Value,
    pub eps: f64,
    pub rope_max_seq_len: usize,
    image_dim: Option<usize>,
    added_kv_proj_dim: Option<usize>,
    text_len: usize,
    pub expand_timesteps: bool,
    /// Which of A14B's experts this is, and the noise level at which the other takes over.
    #[serde(skip)]
    pub expert: Option<(Expert, f64)>,
    enable_mcp: bool,
    num_mcp_modules: usize,
    pub mcp_blocks_per_group: usize,
    pub mcp_hidden_collect_layers: Vec<usize>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Default for Json {
    fn default() -> Self {
        Self {
            patch_size: [1, 2, 2],
            num_attention_heads: 40,
            attention_head_dim: 128,
            in_channels: 16,
            out_channels: Some(16),
            text_dim: 4096,
            freq_dim: 256,
            ffn_dim: 13824,
            num_layers: 40,
            cross_attn_norm: true,
            qk_norm: QK_NORM.into(),
            eps: 1e-6,
            rope_max_seq_len: 1024,
            image_dim: None,
            added_kv_proj_dim: None,
            text_len: 512,
            expand_timesteps: false,
            expert: None,
            enable_mcp: false,
            num_mcp_modules: 3,
            mcp_blocks_per_group: 3,
            mcp_hidden_collect_layers: vec![3, 11, 19, 29],
            rest: Map::new(),
        }
    }
}

impl WanConfig {
    /// The channels of the latents that go in.
    pub fn in_channels(&self) -> usize {
        self.0.in_channels
    }

    /// The channels of the prediction.
    pub fn out_channels(&self) -> usize {
        self.0.out_channels.filter(|channels| *channels > 0).unwrap_or(self.0.in_channels)
    }

    /// The channels that follow the noisy ones in the input: image-to-video's mask and encoded image.
    pub fn conditioning_channels(&self) -> usize {
        self.in_channels().saturating_sub(self.out_channels())
    }

    /// The width of the image's CLIP tokens, which only Wan 2.1's image-to-video takes.
    pub fn image_dim(&self) -> Option<usize> {
        self.0.image_dim
    }

    /// Whether the model was trained with a timestep for each token, as TI2V-5B was.
    pub fn has_timestep_per_token(&self) -> bool {
        self.0.expand_timesteps || [self.in_channels(), self.out_channels()] == [TI2V_CHANNELS; 2]
    }

    /// Which of A14B's two models [`super::open`] chose.
    pub fn expert(&self) -> Option<Expert> {
        self.0.expert.map(|(expert, _)| expert)
    }

    /// The noise levels, which are timesteps over 1,000, that the model serves: all, or an expert's share.
    pub fn sigmas(&self) -> Range<f64> {
        match self.0.expert {
            Some((Expert::High, boundary)) => boundary..1.,
            Some((Expert::Low, boundary)) => 0. ..boundary,
            None => 0. ..1.,
        }
    }

    /// This model as the expert that serves the noise levels which the expert `first` does not.
    pub fn beside(mut self, first: &Self) -> Self {
        self.0.expert = first.0.expert.map(|(expert, boundary)| (expert.other(), boundary));
        self
    }

    /// The frames in a second of the videos that the released models of this kind were trained on.
    pub fn frame_rate(&self) -> f64 {
        if self.has_timestep_per_token() { 24. } else { 16. }
    }

    /// The tokens that a text is padded to, with zeros.
    pub fn text_len(&self) -> usize {
        self.0.text_len
    }

    /// The width of the text embeddings.
    pub fn text_dim(&self) -> usize {
        self.0.text_dim
    }

    /// The frames, height and width of a patch.
    pub fn patch_size(&self) -> [usize; 3] {
        self.0.patch_size
    }

    /// The groups of blocks beside the backbone: none unless `enable_mcp` is set.
    pub fn branches(&self) -> usize {
        if self.0.enable_mcp { self.0.num_mcp_modules } else { 0 }
    }

    /// The patches along each axis of latents of these frames, height and width, if the model takes them.
    pub fn grid(&self, size: [usize; 3]) -> candle_core::Result<[usize; 3]> {
        let (patch, limit) = (self.0.patch_size, self.0.rope_max_seq_len);
        let grid = [0, 1, 2].map(|axis| size[axis] / patch[axis]);
        if (0..3).any(|axis| {
            grid[axis] * patch[axis] != size[axis] || !(1..=limit).contains(&grid[axis])
        }) {
            return crate::limits::invalid(format!(
                "latents of {size:?} frames, height and width are not 1 to {limit} whole patches of {patch:?} each way"
            ));
        }
        Ok(grid)
    }

    pub(super) fn dim(&self) -> usize {
        self.0.num_attention_heads * self.0.attention_head_dim
    }
}

impl TryFrom<Map<String, Value>> for WanConfig {
    type Error = String;

    fn try_from(mut keys: Map<String, Value>) -> Result<Self, String> {
        if original::is_config(&keys) {
            original::translate(&mut keys)?;
        }
        let json: Json = serde_json::from_value(keys.into()).map_err(|cause| cause.to_string())?;
        let is_unknown = |(option, value): &(&String, &Value)| match option.as_str() {
            "_class_name" => *value != CLASS,
            _ => !option.starts_with('_') && !value.is_null(),
        };
        if let Some((option, value)) = json.rest.iter().find(is_unknown) {
            return Err(not_implemented(option, value));
        }
        if json.qk_norm != QK_NORM {
            return Err(not_implemented("qk_norm", &json.qk_norm));
        }
        let config = Self(json);
        let json = &config.0;
        let sizes = [
            ("patch_size", json.patch_size.into_iter().fold(1, usize::saturating_mul)),
            ("num_attention_heads", json.num_attention_heads),
            ("attention_head_dim", json.attention_head_dim),
            ("in_channels", json.in_channels),
            ("out_channels", config.out_channels()),
            ("text_dim", json.text_dim),
            ("freq_dim", json.freq_dim),
            ("ffn_dim", json.ffn_dim),
            ("image_dim", json.image_dim.unwrap_or(1)),
            ("text_len", json.text_len),
        ];
        check_sizes(("num_layers", json.num_layers), &sizes)?;
        if !json.attention_head_dim.is_multiple_of(2) {
            return Err(format!(
                "`attention_head_dim` is {}, but rotary embeddings need an even one",
                json.attention_head_dim
            ));
        }
        if json.added_kv_proj_dim != json.image_dim.map(|_| config.dim()) {
            return Err(format!(
                "`image_dim` is {} and `added_kv_proj_dim` is {}, but the second must be {} if the first is set, and null if not",
                Value::from(json.image_dim),
                Value::from(json.added_kv_proj_dim),
                config.dim()
            ));
        }
        if json.enable_mcp {
            json.check_branches()?;
        }
        Ok(config)
    }
}

impl Json {
    fn check_branches(&self) -> Result<(), String> {
        let (groups, blocks) = (self.num_mcp_modules, self.mcp_blocks_per_group);
        check_sizes(
            ("num_mcp_modules * mcp_blocks_per_group", groups.saturating_mul(blocks)),
            &[("num_mcp_modules", groups), ("mcp_blocks_per_group", blocks)],
        )?;
        let layers = &self.mcp_hidden_collect_layers;
        if !layers.is_sorted_by(|a, b| a < b)
            || layers.last().is_none_or(|last| *last >= self.num_layers)
        {
            return Err(format!(
                "`mcp_hidden_collect_layers` is {layers:?}, but must name some of the {} layers, from 0, in rising order",
                self.num_layers
            ));
        }
        Ok(())
    }
}
