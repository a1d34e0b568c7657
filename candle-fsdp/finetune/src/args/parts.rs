//! The flags that say where the rest of a Wan pipeline is.

use std::path::PathBuf;

/// Each part is looked for beside `--model` unless one of these flags names it.
#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Pipeline (Wan)")]
pub struct PartArgs {
    /// The Hub id or folder that has the VAE and the encoders, if --model is only a transformer
    #[arg(long, value_name = "ID_OR_PATH")]
    pub pipeline: Option<PathBuf>,
    /// The VAE, as one file or a folder [default: the pipeline's]
    #[arg(long, value_name = "ID_OR_PATH")]
    pub vae: Option<PathBuf>,
    /// UMT5, as one file or a folder [default: the pipeline's]
    #[arg(long, value_name = "ID_OR_PATH")]
    pub text_encoder: Option<PathBuf>,
    /// A tokenizer.json, or what has one, such as google/umt5-xxl [default: the pipeline's]
    #[arg(long, value_name = "ID_OR_PATH")]
    pub tokenizer: Option<PathBuf>,
    /// Wan 2.1 image-to-video: CLIP, as one file or a folder [default: the pipeline's]
    #[arg(long, value_name = "ID_OR_PATH")]
    pub image_encoder: Option<PathBuf>,
}
