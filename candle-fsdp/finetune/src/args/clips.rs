//! The flags that say how clips are made, noised and scored.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_fsdp_models::wan::flow::TIMESTEPS;
use candle_fsdp_models::wan::{Timesteps, WanConfig};

use super::media::MediaArgs;

#[derive(clap::Args, Clone, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Timesteps (Wan)")]
pub struct ClipArgs {
    /// What timesteps are drawn from [default: uniform]
    #[arg(long, value_enum)]
    timestep_sampling: Option<Sampling>,
    /// With logit-normal, the mean of the normal [default: 0]
    #[arg(long, value_name = "MEAN")]
    logit_mean: Option<f64>,
    /// With logit-normal, its standard deviation [default: 1]
    #[arg(long, value_name = "STD")]
    logit_std: Option<f64>,
    /// A drawn s becomes K·s / (1 + (K − 1)·s); above 1 means more noise [default: 1]
    #[arg(long, value_name = "K")]
    timestep_shift: Option<f64>,
    /// The least timestep after the shift, from 0 (clean) to 1000 (noise) [default: 0, or the --expert's]
    #[arg(long, value_name = "T", value_parser = timestep)]
    min_timestep: Option<f64>,
    /// The greatest [default: 1000, or the --expert's]
    #[arg(long, value_name = "T", value_parser = timestep)]
    max_timestep: Option<f64>,
    /// TI2V: train image-to-video on this share of the clips, whose first frame gets no noise and no loss
    #[arg(long, value_name = "SHARE", num_args = 0..=1, default_missing_value = "1", value_parser = share)]
    clean_first_frame: Option<f64>,

    #[command(flatten)]
    #[serde(skip)]
    pub media: MediaArgs,
    /// A folder with an image for each video or image, of the same name: the loss counts where it is white
    #[arg(long, value_name = "DIR")]
    #[serde(skip)]
    pub masks: Option<PathBuf>,
    /// The chance that a clip is trained on with the empty caption
    #[arg(long, value_name = "SHARE", value_parser = share)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caption_dropout: Option<f64>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Sampling {
    Uniform,
    /// The sigmoid of a normal variable
    LogitNormal,
}

/// Other trainers count from 0 to 1, and their values must not pass for ours.
fn timestep(text: &str) -> Result<f64, &'static str> {
    let is_valid = |number: &f64| *number == 0. || (*number > 1. && *number <= TIMESTEPS);
    (text.parse().ok().filter(is_valid))
        .ok_or("expected 0, or a timestep above 1 and up to 1000: for 0.875 write 875")
}

fn share(text: &str) -> Result<f64, &'static str> {
    let is_valid = |number: &f64| (0. ..=1.).contains(number);
    text.parse().ok().filter(is_valid).ok_or("expected a share from 0 to 1")
}

impl ClipArgs {
    pub fn are_set(&self) -> bool {
        *self != Self::default()
    }

    pub fn sets_timesteps(&self) -> bool {
        let numbers = [
            self.logit_mean,
            self.logit_std,
            self.timestep_shift,
            self.min_timestep,
            self.max_timestep,
        ];
        self.timestep_sampling.is_some() || numbers.iter().any(Option::is_some)
    }

    pub fn timesteps(&self, config: &WanConfig) -> Result<Timesteps> {
        let base = if self.timestep_sampling == Some(Sampling::LogitNormal) {
            Timesteps::logit_normal(self.logit_mean.unwrap_or(0.), self.logit_std.unwrap_or(1.))?
        } else {
            ensure!(
                self.logit_mean.or(self.logit_std).is_none(),
                "--logit-mean and --logit-std need --timestep-sampling logit-normal"
            );
            Timesteps::uniform()
        };
        let level =
            |flag: Option<f64>, default| flag.map_or(default, |timestep| timestep / TIMESTEPS);
        let served = config.sigmas();
        let range = level(self.min_timestep, served.start)..level(self.max_timestep, served.end);
        ensure!(
            !range.is_empty(),
            "there are no timesteps from {:.0} to {:.0}; --min-timestep and --max-timestep default to this model's {:.0} and {:.0}",
            range.start * TIMESTEPS,
            range.end * TIMESTEPS,
            served.start * TIMESTEPS,
            served.end * TIMESTEPS
        );
        Ok(base.shift(self.timestep_shift.unwrap_or(1.))?.within(range)?)
    }

    /// The share of the clips whose first frame gets no noise.
    pub fn clean_first_frames(&self, config: &WanConfig) -> Result<f64> {
        ensure!(
            self.clean_first_frame.is_none()
                || (config.has_timestep_per_token() && config.patch_size()[0] == 1),
            "--clean-first-frame needs a model that takes a timestep for each frame, as Wan 2.2 TI2V-5B does"
        );
        Ok(self.clean_first_frame.unwrap_or(0.))
    }
}
