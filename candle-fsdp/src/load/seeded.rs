//! Initial values that depend on the seed, the tensor's name and the element's index alone, so that
//! every mesh starts from the same model.

use candle_core::{Device, Result, Shape, Tensor};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::error::refuse;
use crate::hash::stable_hash;
use crate::shard::{FileTensor, Layout, Region};

/// The most elements in one tensor: 256 GiB of f32. Past it a config is wrong, not large.
const ELEMENT_LIMIT: usize = 1 << 36;
/// Elements that are drawn at a time.
const CHUNK: usize = 1 << 20;
/// Elements that one thread draws at a time.
const PIECE: usize = 1 << 16;

/// The values of one tensor. Element `i` takes the `i`-th 64 bits of a stream that the name picks.
pub(crate) struct Drawn {
    bits: ChaCha8Rng,
    centre: f64,
    spread: f64,
    /// `None` if every element is `centre`.
    distribution: Option<NormalOrUniform>,
}

impl Drawn {
    pub fn new(seed: u64, name: &str, shape: &Shape, init: Init) -> Result<Self> {
        let len = shape.dims().iter().try_fold(1usize, |len, dim| len.checked_mul(*dim));
        if len.is_none_or(|len| len > ELEMENT_LIMIT) {
            refuse!(
                "`{name}` would be {shape:?}, past the limit of {ELEMENT_LIMIT} elements in a tensor"
            );
        }
        let (centre, spread, distribution) = match init {
            Init::Const(value) => (value, 0., None),
            Init::Randn { mean, stdev } => (mean, stdev, Some(NormalOrUniform::Normal)),
            Init::Uniform { lo, up } => {
                ((lo + up) / 2., (up - lo) / 12f64.sqrt(), Some(NormalOrUniform::Uniform))
            }
            Init::Kaiming { dist, fan, non_linearity } => {
                // The fan of a stack is that of one of its layers.
                let layer = FileTensor::list(name, shape).pop().map(|layer| layer.shape);
                let fan = fan.for_shape(&layer.unwrap_or_default().into());
                (0., non_linearity.gain() / (fan as f64).sqrt(), Some(dist))
            }
        };
        let mut bits = ChaCha8Rng::seed_from_u64(seed);
        bits.set_stream(stable_hash(name.bytes()));
        Ok(Self { bits, centre, spread, distribution })
    }

    /// Gives `write` this rank's shard in pieces, each with its offset.
    pub fn fill(
        &self,
        layout: &Layout,
        mut write: impl FnMut(usize, &Tensor) -> Result<()>,
    ) -> Result<()> {
        (0..layout.shard_len()).step_by(CHUNK).try_for_each(|start| {
            let within = start..layout.shard_len().min(start + CHUNK);
            write(start, &self.draw(&layout.own_region().part(within))?)
        })
    }

    pub fn whole(&self, shape: &Shape) -> Result<Tensor> {
        let len = shape.elem_count();
        self.draw(&Region { start: 0, rows: 1, width: len, stride: len, pitch: len, held: 0..len })?
            .reshape(shape)
    }

    fn draw(&self, region: &Region) -> Result<Tensor> {
        let mut values = vec![0f32; region.held.len()];
        values.par_chunks_mut(PIECE).enumerate().for_each(|(piece, values)| {
            let mut bits = self.bits.clone();
            for (at, run) in region.part(piece * PIECE..piece * PIECE + values.len()).runs() {
                bits.set_word_pos(2 * run.start as u128);
                values[at..][..run.len()].fill_with(|| self.next(&mut bits));
            }
        });
        Tensor::from_vec(values, region.held.len(), &Device::Cpu)
    }

    fn next(&self, bits: &mut ChaCha8Rng) -> f32 {
        let Some(distribution) = self.distribution else { return self.centre as f32 };
        let [a, b] = [(); 2].map(|()| (f64::from(bits.next_u32()) + 0.5) / 2f64.powi(32));
        let standard = match distribution {
            NormalOrUniform::Uniform => (a - 0.5) * 12f64.sqrt(),
            NormalOrUniform::Normal => (-2. * a.ln()).sqrt() * (std::f64::consts::TAU * b).cos(),
        };
        (self.centre + self.spread * standard) as f32
    }
}
