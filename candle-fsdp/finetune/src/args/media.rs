//! The flags that say what is taken of videos and images.

use std::num::NonZeroU16;

/// The most frames a second that can be asked for.
const MAX_RATE: f64 = 1000.;

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Videos and images (Wan)")]
pub struct MediaArgs {
    /// Scale larger frames down to about this area; their aspect stays [default: 832 480]
    #[arg(long, num_args = 2, value_names = ["W", "H"], action = clap::ArgAction::Set)]
    size: Option<Vec<NonZeroU16>>,
    /// Take up to this many frames from the start of a video, cut to 4n + 1 [default: 81]
    #[arg(long, value_name = "N")]
    frames: Option<NonZeroU16>,
    /// Drop or repeat frames to get this many a second; `source` takes each [default: the model's 16, or 24 for TI2V]
    #[arg(long, value_name = "RATE", value_parser = fps)]
    pub fps: Option<Fps>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fps {
    Source,
    Fixed(f64),
}

fn fps(text: &str) -> Result<Fps, String> {
    let rate = text.parse().ok().filter(|rate| 0. < *rate && *rate <= MAX_RATE).map(Fps::Fixed);
    (rate.or(text.eq_ignore_ascii_case("source").then_some(Fps::Source)))
        .ok_or(format!("expected `source`, or a number above 0 and up to {MAX_RATE}"))
}

impl MediaArgs {
    pub fn area(&self) -> usize {
        let product =
            |sides: &Vec<NonZeroU16>| sides.iter().map(|side| usize::from(side.get())).product();
        self.size.as_ref().map_or(832 * 480, product)
    }

    pub fn frames(&self) -> usize {
        self.frames.map_or(81, |frames| frames.get().into())
    }

    /// The first flag that is given of those whose place a dataset file takes.
    pub fn flag_for_folders(&self) -> Option<&'static str> {
        self.size.as_ref().map(|_| "--size").or(self.frames.map(|_| "--frames"))
    }
}
