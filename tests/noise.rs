use candle_core::{Device, Shape, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Repeatable values in [-1, 1).
pub fn noise(shape: impl Into<Shape>, seed: u64) -> Tensor {
    let (shape, mut random) = (shape.into(), ChaCha8Rng::seed_from_u64(seed));
    let values: Vec<f32> =
        (0..shape.elem_count()).map(|_| random.random_range(-1.0..1.0)).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}
