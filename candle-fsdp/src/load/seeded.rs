//! Initial values that depend on the seed, the tensor's name and the element's index alone, so that
//! every mesh starts from the same model.

use candle_core::{Device, Shape, Tensor};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::error::refuse;
use crate::hash::stable_hash;
use crate::memory::Float;
use crate::shard::{Param, Supply};

/// The most elements in one tensor: 256 GiB of f32. Past it a config is wrong, not large.
const ELEMENT_LIMIT: usize = 1 << 36;

pub(super) struct Seeded(pub u64);

impl Seeded {
    pub fn fill(&self, params: &[Param]) -> candle_core::Result<()> {
        params.iter().try_for_each(|param| {
            let mut values = vec![0.; param.layout.shard_len()];
            for (at, run) in param.layout.own_region().runs() {
                self.draw(
                    &param.name,
                    &param.layout.shape,
                    param.init,
                    run.start,
                    &mut values[at..][..run.len()],
                );
            }
            param.fill(0, &Tensor::from_vec(values, param.layout.shard_len(), &Device::Cpu)?)
        })
    }

    /// Element `i` takes the `i`-th 64 bits of a stream that the name picks.
    fn draw(&self, name: &str, shape: &Shape, init: Init, start: usize, out: &mut [f32]) {
        const PIECE: usize = 1 << 16;
        let (centre, spread, distribution) = match init {
            Init::Const(value) => return out.fill(value as f32),
            Init::Randn { mean, stdev } => (mean, stdev, NormalOrUniform::Normal),
            Init::Uniform { lo, up } => {
                ((lo + up) / 2., (up - lo) / 12f64.sqrt(), NormalOrUniform::Uniform)
            }
            Init::Kaiming { dist, fan, non_linearity } => {
                (0., non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt(), dist)
            }
        };
        out.par_chunks_mut(PIECE).enumerate().for_each(|(piece, out)| {
            let mut bits = ChaCha8Rng::seed_from_u64(self.0);
            bits.set_stream(stable_hash(name.bytes()));
            bits.set_word_pos(2 * (start + piece * PIECE) as u128);
            for value in out {
                let [a, b] = [(); 2].map(|()| (f64::from(bits.next_u32()) + 0.5) / 2f64.powi(32));
                let standard = match distribution {
                    NormalOrUniform::Uniform => (a - 0.5) * 12f64.sqrt(),
                    NormalOrUniform::Normal => {
                        (-2. * a.ln()).sqrt() * (std::f64::consts::TAU * b).cos()
                    }
                };
                *value = (centre + spread * standard) as f32;
            }
        });
    }
}

impl Supply for Seeded {
    fn shape_of(&self, _: &str) -> Option<Shape> {
        None
    }

    fn check(&self, name: &str, shape: &Shape) -> candle_core::Result<Float> {
        match shape.dims().iter().try_fold(1usize, |len, dim| len.checked_mul(*dim)) {
            Some(..=ELEMENT_LIMIT) => Ok(Float::F32),
            _ => refuse!(
                "`{name}` would be {shape:?}, past the limit of {ELEMENT_LIMIT} elements in a tensor"
            ),
        }
    }

    fn buffer(&self, name: &str, shape: &Shape, init: Init) -> candle_core::Result<Tensor> {
        self.check(name, shape)?;
        let mut values = vec![0.; shape.elem_count()];
        self.draw(name, shape, init, 0, &mut values);
        Tensor::from_vec(values, shape, &Device::Cpu)
    }
}
