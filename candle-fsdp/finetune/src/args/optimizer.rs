//! The flags that say how gradients become steps.

use anyhow::{Result, ensure};
use candle_core::Var;
use candle_fsdp::optim::{
    AdamW, LossScaler, OptimizerConfig, ParamGroup, ParamsAdamW8bit, Schedule,
};
use candle_fsdp::train::Booster;
use candle_nn::ParamsAdamW;
use clap::builder::ArgPredicate;

use super::values::{below_one, not_negative};

#[derive(clap::Args, Debug, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Optimizer (AdamW)")]
pub struct OptimizerArgs {
    /// adamw-8bit keeps the moments in two bytes for each weight, not eight
    #[arg(long, value_enum, default_value_t)]
    #[serde(skip_serializing_if = "Kind::is_default")]
    optimizer: Kind,
    /// The learning rate; with LoRA the default is 1e-4
    #[arg(long, default_value = "2e-5", default_value_ifs = ["lora_rank", "lora_init"].map(|flag| (flag, ArgPredicate::IsPresent, "1e-4")), value_parser = not_negative)]
    lr: f64,
    /// How the learning rate changes after the warm-up; linear and cosine fall to 0 over --steps
    #[arg(long, value_enum, default_value_t)]
    lr_schedule: Decay,
    /// The learning rate first rises from 0 for this many steps
    #[arg(long, value_name = "K", default_value_t = 0)]
    warmup_steps: u64,
    /// The same as a share of the steps, as in 0.03
    #[arg(long, value_name = "SHARE", conflicts_with = "warmup_steps", value_parser = share)]
    #[serde(skip_serializing_if = "Option::is_none")]
    warmup_ratio: Option<f64>,
    /// Decoupled decay, on every trained weight
    #[arg(long, default_value = "0", value_parser = not_negative)]
    weight_decay: f64,
    /// Weights with their own rate or decay, as in '*.bias,lr=1e-3,weight-decay=0'. Repeat it for more; the first that matches wins
    #[arg(long, value_name = "PATTERN,SETTINGS", value_parser = param_group)]
    param_group: Vec<ParamGroup>,
    /// The decay of the gradient's moving average [default: 0.9]
    #[arg(long, value_name = "BETA", value_parser = below_one)]
    #[serde(skip_serializing_if = "Option::is_none")]
    adam_beta1: Option<f64>,
    /// The decay of the moving average of the gradient's square [default: 0.999]
    #[arg(long, value_name = "BETA", value_parser = below_one)]
    #[serde(skip_serializing_if = "Option::is_none")]
    adam_beta2: Option<f64>,
    /// Added to the root of the second moment
    #[arg(long, default_value = "1e-8", value_parser = not_negative)]
    adam_eps: f64,
    /// Clip the gradient to this norm; 0 turns clipping off
    #[arg(long, default_value = "1", value_parser = not_negative)]
    max_grad_norm: f64,
    /// With f16, the loss scale to start from [default: 65536]
    #[arg(long, value_name = "SCALE")]
    #[serde(skip)]
    loss_scale: Option<f64>,
    /// Skip up to K steps in a row whose loss or gradient is not finite; one more stops the run
    #[arg(long, value_name = "K", default_value_t = 0)]
    #[serde(skip)]
    skip_non_finite: u64,
    /// Keep a moving average of the weights with this decay; --output saves it in its folder ema/
    #[arg(long, value_name = "DECAY", value_parser = not_negative)]
    pub ema_decay: Option<f64>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Decay {
    #[default]
    Constant,
    Linear,
    Cosine,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    #[default]
    Adamw,
    #[value(name = "adamw-8bit")]
    #[serde(rename = "adamw-8bit")]
    Adamw8bit,
}

impl Kind {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// The optimizer that the flags ask for.
#[derive(Clone, Debug)]
pub struct Optimizer(Kind, ParamsAdamW);

impl OptimizerConfig for Optimizer {
    type Optimizer = AdamW;

    fn build(&self, vars: Vec<Var>) -> candle_fsdp::Result<AdamW> {
        match self.0 {
            Kind::Adamw => self.1.build(vars),
            Kind::Adamw8bit => ParamsAdamW8bit(self.1.clone()).build(vars),
        }
    }
}

fn share(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|share| *share <= 1.).ok_or("expected a number from 0 to 1")
}

fn param_group(text: &str) -> Result<ParamGroup, String> {
    let usage = "expected a pattern and then `,lr=RATE`, `,weight-decay=DECAY` or both";
    let (pattern, settings) = text.split_once(',').ok_or(usage)?;
    settings.split(',').try_fold(ParamGroup::new(pattern), |group, setting| {
        match setting.trim().split_once('=') {
            Some(("lr", rate)) => Ok(group.lr(not_negative(rate)?)),
            Some(("weight-decay", decay)) => Ok(group.weight_decay(not_negative(decay)?)),
            _ => Err(usage.into()),
        }
    })
}

impl OptimizerArgs {
    /// Whether the schedule depends on how many steps the run has.
    pub fn depends_on_steps(&self) -> bool {
        !matches!(self.lr_schedule, Decay::Constant) || self.warmup_ratio.is_some()
    }

    pub fn has_8_bits(&self) -> bool {
        self.optimizer == Kind::Adamw8bit
    }

    pub fn config(&self) -> Optimizer {
        let params = ParamsAdamW {
            lr: self.lr,
            beta1: self.adam_beta1.unwrap_or(0.9),
            beta2: self.adam_beta2.unwrap_or(0.999),
            eps: self.adam_eps,
            weight_decay: self.weight_decay,
        };
        Optimizer(self.optimizer, params)
    }

    pub fn booster(&self, steps: u64, uses_f16: bool) -> Result<Booster<Optimizer>> {
        let schedule = match self.lr_schedule {
            Decay::Constant => Schedule::constant(),
            Decay::Linear => Schedule::linear(steps),
            Decay::Cosine => Schedule::cosine(steps),
        };
        // transformers rounds up too.
        let warm_up = self.warmup_ratio.map(|share| (share * steps as f64).ceil() as u64);
        let mut booster = (self.param_group.iter().cloned())
            .fold(Booster::new(self.config()), Booster::group)
            .schedule(schedule.warm_up(warm_up.unwrap_or(self.warmup_steps)))
            .skip_non_finite(self.skip_non_finite);
        if let Some(decay) = self.ema_decay {
            booster = booster.ema(decay);
        }
        if self.max_grad_norm > 0. {
            booster = booster.max_grad_norm(self.max_grad_norm);
        }
        ensure!(
            uses_f16 || self.loss_scale.is_none(),
            "--loss-scale needs --param-dtype f16 or --reduce-dtype f16"
        );
        if uses_f16 {
            let scaler = self.loss_scale.map(LossScaler::starting_at).transpose()?;
            booster = booster.loss_scaler(scaler.unwrap_or_default());
        }
        Ok(booster)
    }
}
