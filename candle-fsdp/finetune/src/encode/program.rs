//! The program `wan-encode`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_fsdp::{World, say};
use clap::Parser;

use super::{Order, publish};
use crate::args::{MediaArgs, ModelArgs, PartArgs, RankArgs};
use crate::data::clips::media::Options;
use crate::memory::ADVICE;
use crate::pipeline::Pipeline;
use crate::report::show_warnings;

const EXAMPLES: &str = "Example:
  wan-encode videos/ cache/ --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --nproc 2 --device cuda";

/// Encodes a folder of videos, images and captions for a Wan, in the format of musubi-tuner's cache.
#[derive(Parser, Debug)]
#[command(name = "wan-encode", version, args_override_self = true, after_help = EXAMPLES)]
struct Flags {
    /// The folder of videos and images; the caption of NAME.mp4 is NAME.txt
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The folder for the clips, which finetune takes as --data; running again brings it up to date
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Leave out files that cannot be used, with a warning, and do not refuse them
    #[arg(long)]
    skip_unusable: bool,

    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    parts: PartArgs,
    #[command(flatten)]
    ranks: RankArgs,
}

/// The whole `main` of `wan-encode`.
pub fn run_wan_encode() -> ExitCode {
    let flags = Flags::parse();
    show_warnings();
    ADVICE.get_or_init(|| "To need less, try a smaller --size, or fewer ranks on a host".into());
    flags.ranks.run(|world| encode(&flags, world))
}

fn encode(flags: &Flags, world: &World) -> Result<()> {
    let Flags { input, output, .. } = flags;
    world.share(|| {
        ensure!(
            input.is_dir(),
            "{} is not a folder; a dataset file goes straight to finetune's --data",
            input.display()
        );
        ensure!(input.to_str().and(output.to_str()).is_some(), "the folders' paths must be UTF-8");
        Ok(())
    })?;
    let config = flags.model.config_of_any_expert(world)?;
    let pipeline = Pipeline::new(&flags.model, &flags.parts, &config, world)?;
    world.share(|| publish::prepare(input, output))?;
    let others = std::slice::from_ref(output);
    let order = Order {
        paths: std::slice::from_ref(input),
        options: Options {
            flags: &flags.media,
            masks: None,
            model_rate: config.frame_rate(),
            others,
        },
        skips_unusable: flags.skip_unusable,
        needs_empty_caption: false,
        check: publish::check_names,
    };
    let encoded = order.encode(output.join(publish::CACHE), &pipeline, &config, world)?;
    Ok(world.share(|| {
        let clips = encoded.clips_of(input).unwrap_or_default();
        publish::publish(input, output, clips)?;
        say(format_args!("{} clip(s) are in {}", clips.len(), output.display()));
        anyhow::Ok(())
    })?)
}
