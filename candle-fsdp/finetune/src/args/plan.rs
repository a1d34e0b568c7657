//! The flags that ask whether a run will fit.

use super::model::Precision;
use super::values::not_negative;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Planning")]
pub struct PlanArgs {
    /// Train nothing, and print what each rank would hold and send; it reads only the model's config
    #[arg(long, value_enum, value_name = "FORM", num_args = 0..=1, default_missing_value = "text")]
    pub plan: Option<Form>,
    /// Wan: the frames, height and width of the largest clip in pixels, as in 81x480x832
    #[arg(long, value_name = "FxHxW", requires = "plan", value_parser = clip_size)]
    pub clip_size: Option<ClipSize>,
    /// The ranks on all hosts, of which --nproc are on each [default: --nproc]
    #[arg(long, value_name = "N", requires = "plan")]
    pub world_size: Option<usize>,
    /// Train with the fastest settings that fit in this many GiB a rank; with --plan, only name them
    #[arg(long, value_name = "GIB", value_parser = bytes_of_gibibytes)]
    pub memory_limit: Option<usize>,
    /// The dtype of the model's files, which LoRA keeps the frozen weights in [default: the config's, or f32]
    #[arg(long, value_enum, requires = "plan", conflicts_with = "random_init")]
    pub stored_dtype: Option<Precision>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Text,
    Json,
}

/// A clip's frames, height and width, in pixels.
pub type ClipSize = [u16; 3];

pub fn clip_size(text: &str) -> Result<ClipSize, &'static str> {
    let sizes = text.split(['x', 'X', '×']).map(|size| size.parse().ok().filter(|size| *size > 0));
    let sizes = sizes.collect::<Option<Vec<_>>>().and_then(|sizes| sizes.try_into().ok());
    sizes.ok_or("expected frames, height and width, each from 1 to 65535, as in 81x480x832")
}

fn bytes_of_gibibytes(text: &str) -> Result<usize, &'static str> {
    let bytes = not_negative(text).map_or(0, |limit| (limit * f64::from(1 << 30)) as usize);
    (bytes > 0).then_some(bytes).ok_or("expected a positive number of GiB, with no unit")
}
