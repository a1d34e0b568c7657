//! Clips in which a coloured shape crosses the picture. Their pixels stand in for a VAE's latents.

use candle_core::{Device, Result, Tensor};
use candle_fsdp::data::{Dataset, Draw};
use candle_fsdp_models::wan::Timesteps;
use candle_fsdp_models::wan::flow::{self, Example, Noised};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub const FRAMES: usize = 8;
pub const SIDE: usize = 16;
const COLOURS: [[f32; 3]; 3] = [[1., 0.3, 0.2], [0.2, 0.9, 0.3], [0.3, 0.5, 1.]];
/// How far outside a disc, a square and a cross a point is, in pixels.
const OUTLINES: [fn(f32, f32) -> f32; 3] = [
    |x, y| x.hypot(y) - 4.,
    |x, y| x.abs().max(y.abs()) - 4.,
    |x, y| (x.abs().max(y.abs()) - 4.).max(x.abs().min(y.abs()) - 1.),
];
const DIRECTIONS: [[f32; 2]; 4] = [[1., 0.], [0., 1.], [-1., 0.], [0., -1.]];
pub const WORDS: usize = COLOURS.len() + OUTLINES.len() + DIRECTIONS.len();

/// Three words, such as "red disc right".
#[derive(Clone, Copy)]
pub struct Caption {
    colour: usize,
    outline: usize,
    direction: usize,
}

impl Caption {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..COLOURS.len() * OUTLINES.len() * DIRECTIONS.len()).map(|at| Self {
            colour: at % COLOURS.len(),
            outline: at / COLOURS.len() % OUTLINES.len(),
            direction: at / (COLOURS.len() * OUTLINES.len()),
        })
    }

    /// One caption for each direction is held out. The model meets its words only in other captions.
    pub fn is_held_out(&self) -> bool {
        (self.colour, self.outline) == [(0, 0), (1, 1), (2, 2), (0, 1)][self.direction]
    }

    /// The three words, joined as a file's name.
    pub fn name(&self) -> String {
        let colour = ["red", "green", "blue"][self.colour];
        let outline = ["disc", "square", "cross"][self.outline];
        format!("{colour}-{outline}-{}", ["right", "down", "left", "up"][self.direction])
    }

    /// The caption's embedding: a one-hot token for each word.
    pub fn text(&self) -> Result<Tensor> {
        let words =
            [self.colour, COLOURS.len() + self.outline, WORDS - DIRECTIONS.len() + self.direction];
        let tokens =
            words.map(|word| std::array::from_fn::<_, WORDS, _>(|at| f32::from(at == word)));
        Tensor::new(&tokens, &Device::Cpu)? * (WORDS as f64).sqrt()
    }

    /// The clip that the caption describes, with values from −1 to 1.
    pub fn clip(&self) -> Result<Tensor> {
        let [right, down] = DIRECTIONS[self.direction];
        video(|channel, [time, y, x]| {
            let outside = OUTLINES[self.outline](x - right * (time + 0.5), y - down * (time + 0.5));
            2. * (0.5 - outside).clamp(0., 1.) * COLOURS[self.colour][channel] - 1.
        })
    }
}

/// Each pixel's time, row and column, as three more channels of input. A Wan's attention sees only
/// relative positions, and one this small would take long to find the middle of the picture from those.
pub fn coordinates() -> Result<Tensor> {
    video(|axis, place| place[axis] / 2.)
}

/// Makes `[3, frames, height, width]`. `value` takes a channel, and a place that is measured from the middle.
fn video(value: impl Fn(usize, [f32; 3]) -> f32) -> Result<Tensor> {
    let centred = |at: usize, len: usize| (at % len) as f32 - (len - 1) as f32 / 2.;
    let values = (0..3 * FRAMES * SIDE * SIDE).map(|at| {
        let place =
            [centred(at / SIDE / SIDE, FRAMES), centred(at / SIDE, SIDE), centred(at, SIDE)];
        value(at / (FRAMES * SIDE * SIDE), place)
    });
    Tensor::from_iter(values, &Device::Cpu)?.reshape((3, FRAMES, SIDE, SIDE))
}

pub struct Shapes {
    /// Each caption, with the pixels that were read from its video.
    pub clips: Vec<(Caption, Tensor)>,
    pub timesteps: Timesteps,
}

impl Dataset for Shapes {
    type MicroBatch = Noised;

    fn samples(&self) -> usize {
        self.clips.len()
    }

    fn load(&self, draws: &[Draw]) -> Result<Noised> {
        let example = |draw: &Draw| {
            let (caption, latents) = self.clips[draw.sample].clone();
            let mut random = ChaCha8Rng::seed_from_u64(draw.position);
            Ok(Example {
                sigma: self.timesteps.quantile(random.random()) as f32,
                noise: flow::noise(&mut random, latents.shape())?,
                latents,
                clean_first_frame: false,
                mask: None,
                text: caption.text()?,
                image_latents: Some(coordinates()?),
                image_embeds: None,
            })
        };
        Noised::new(&draws.iter().map(example).collect::<Result<Vec<_>>>()?)
    }
}
