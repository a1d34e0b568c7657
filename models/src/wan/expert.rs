//! Wan 2.2 A14B, which is two models that share out the timesteps.

use std::collections::BTreeMap;
use std::path::Path;

use candle_fsdp::Variant;
use serde_json::{Map, Value};

use super::WanConfig;

/// The noise levels at which the released models hand over.
const TEXT_TO_VIDEO_BOUNDARY: f64 = 0.875;
const IMAGE_TO_VIDEO_BOUNDARY: f64 = 0.9;
/// The conditioning channels of image-to-video: four of a mask, and sixteen of the encoded image.
const IMAGE_CHANNELS: usize = 20;

/// The keys under which an export's header has its expert and the expert's boundary.
const MARK: &str = "wan_expert";
const BOUNDARY_MARK: &str = "wan_boundary";

/// One of the two dense models of Wan 2.2 A14B.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expert {
    /// The model for the noisiest timesteps, which sampling starts with.
    High,
    /// The model for the other timesteps.
    Low,
}

impl Expert {
    pub(super) const BOTH: [Self; 2] = [Self::High, Self::Low];

    /// The one that this is not.
    pub fn other(self) -> Self {
        if self == Self::High { Self::Low } else { Self::High }
    }

    /// The expert that a LoRA is for, if the `header` of its file or the last part of its `path` says.
    pub fn of_lora(header: &BTreeMap<String, String>, path: &Path) -> Option<Self> {
        let named = || Self::named_in(&path.file_name()?.to_string_lossy());
        Self::marked_in(header).map(|(expert, _)| expert).or_else(named)
    }

    pub(super) fn original_folder(self) -> &'static str {
        match self {
            Self::High => "high_noise_model",
            Self::Low => "low_noise_model",
        }
    }

    pub(super) fn original_config(self) -> String {
        format!("{}/config.json", self.original_folder())
    }

    pub(super) fn pipeline_folder(self) -> &'static str {
        match self {
            Self::High => "transformer",
            Self::Low => "transformer_2",
        }
    }

    /// The expert that a file or folder is called after, as `wan2.2_t2v_low_noise_14B` or `Wan2_2-A14B-LOW` is.
    pub(super) fn named_in(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let words: Vec<_> = name.split(|c: char| !c.is_alphanumeric()).collect();
        Self::BOTH.into_iter().find(|expert| {
            let level = &*expert.to_string();
            words.windows(2).any(|pair| pair == [level, "noise"])
                || words.contains(&&*format!("{level}noise"))
                || (words.contains(&"a14b") && words.contains(&level))
        })
    }

    /// The expert that an export's `header` is marked with, and its boundary.
    pub(super) fn marked_in(header: &BTreeMap<String, String>) -> Option<(Self, Option<f64>)> {
        let expert =
            Self::BOTH.into_iter().find(|expert| header.get(MARK) == Some(&expert.to_string()))?;
        Some((expert, header.get(BOUNDARY_MARK).and_then(|boundary| boundary.parse().ok())))
    }

    /// What marks the exports of a model that is an expert, and keeps them from the other's folder.
    pub(super) fn variant_of(config: &WanConfig) -> Option<Variant> {
        let (own, boundary) = config.0.expert?;
        let other = own.other();
        let in_pipeline = format!("_{}_", other.pipeline_folder());
        // The names that `named_in` takes for the other expert's.
        let named = ["*_?_noise_*", "*_?noise_*", "*_a14b*_?_*", "*_?_*a14b_*"];
        Some(Variant {
            name: format!("the {own}-noise one"),
            marks: [(MARK.into(), own.to_string()), (BOUNDARY_MARK.into(), boundary.to_string())]
                .into(),
            rival: format!("the {other}-noise model"),
            rival_folders: named
                .iter()
                .map(|name| name.replace('?', &other.to_string()))
                .chain([in_pipeline])
                .collect(),
        })
    }

    /// Limits `config` to this expert's timesteps. The boundary is the `pipeline`'s, if that has one.
    pub(super) fn apply(
        self,
        config: &mut WanConfig,
        pipeline: &Map<String, Value>,
    ) -> Result<(), String> {
        if config.image_dim().is_some() || config.has_timestep_per_token() {
            let kind = if config.image_dim().is_some() { "2.1 image-to-video" } else { "2.2 TI2V" };
            return Err(format!("it is a Wan {kind}, which has no experts: leave out `expert`"));
        }
        let boundary = match pipeline.get("boundary_ratio").filter(|ratio| !ratio.is_null()) {
            Some(ratio) => {
                ratio.as_f64().filter(|ratio| 0. < *ratio && *ratio < 1.).ok_or_else(|| {
                    format!(
                        "its pipeline's `boundary_ratio` is {ratio}, but must be between 0 and 1"
                    )
                })?
            }
            None if config.conditioning_channels() > 0 => IMAGE_TO_VIDEO_BOUNDARY,
            None => TEXT_TO_VIDEO_BOUNDARY,
        };
        config.0.expert = Some((self, boundary));
        Ok(())
    }
}

impl std::fmt::Display for Expert {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::High => "high",
            Self::Low => "low",
        })
    }
}

/// Whether a diffusers pipeline has two transformers. It lists a part that it lacks as `[null, null]`.
pub(super) fn has_two(pipeline: &Map<String, Value>) -> bool {
    pipeline.get(Expert::Low.pipeline_folder()).is_some_and(|part| !part[0].is_null())
        || pipeline.get("boundary_ratio").is_some_and(|ratio| !ratio.is_null())
}

/// Whether the sizes alone show an expert, which they do only for image-to-video.
pub(super) fn is_one(config: &WanConfig) -> bool {
    config.conditioning_channels() == IMAGE_CHANNELS
        && config.image_dim().is_none()
        && !config.has_timestep_per_token()
}
