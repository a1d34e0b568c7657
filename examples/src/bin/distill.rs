//! Four networks on one mesh: `candle-fsdp-run --nproc 2 distill`.
//!
//! A small student learns to turn noise into the points that a frozen teacher does. A critic learns to
//! tell the two apart, and the student also learns to fool it. A moving average follows the student.

use candle_core::{Device, Module, Result, Tensor};
use candle_fsdp::nn::{Linear, linear, ops};
use candle_fsdp::optim::AdamW;
use candle_fsdp::{
    AutoWrap, Mesh, ShardConfig, ShardedVarBuilder, World, frozen, no_grad, no_sync,
};
use candle_nn::{Optimizer, ParamsAdamW, VarBuilder};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const STEPS: usize = 150;
const MICRO_BATCHES: usize = 2;

struct Mlp(Linear, Linear);

impl Mlp {
    fn new(width: usize, outputs: usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self(linear(4, width, vb.pp("up"))?, linear(width, outputs, vb.pp("down"))?))
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::gelu(&x.apply(&self.0)?)?.apply(&self.1)
    }
}

fn mean_square(x: Result<Tensor>) -> Result<Tensor> {
    x?.sqr()?.mean_all()
}

fn main() -> Result<()> {
    let world = World::from_env()?;
    let mesh = Mesh::sharded(&world)?;
    let network = |seed, config, width, outputs| {
        ShardedVarBuilder::from_seed(seed, &mesh, config)
            .build_auto(AutoWrap::by_size(100), |vb| Mlp::new(width, outputs, vb))
    };
    let named = |name| ShardConfig::new().named(name);
    let teacher = network(0, named("teacher").freeze("*"), 128, 4)?;
    let student = network(1, named("student"), 32, 4)?;
    let critic = network(2, named("critic"), 32, 1)?;
    let ema = network(3, named("ema").freeze("*"), 32, 4)?; // its name leaves it unsharded
    ema.follow(&student, 0.)?;

    let settings = ParamsAdamW { lr: 1e-2, ..Default::default() };
    let mut student_optimizer = AdamW::new(student.vars(), settings.clone())?;
    let mut critic_optimizer = AdamW::new(critic.vars(), settings)?;
    let mut random = ChaCha8Rng::seed_from_u64(world.rank() as u64); // each rank has its own batches
    let mut noise = || {
        let values = (0..256).map(|_| random.sample::<f32, _>(rand_distr::StandardNormal));
        Tensor::from_iter(values, &Device::Cpu)?.reshape((64, 4))
    };

    for step in 0..=STEPS {
        // The critic's turn: it should say 1 for the teacher's points and 0 for the student's.
        let z = noise()?;
        let (real, fake) = {
            let _evaluating = no_grad();
            (teacher.forward(&z)?, student.forward(&z)?)
        };
        let critic_loss =
            (mean_square(critic.forward(&real)? - 1.)? + mean_square(critic.forward(&fake))?)?;
        critic_optimizer.backward_step(&critic_loss)?;

        // The student's turn. Gradients pass through the critic, and are reduced once, when they are taken.
        let guards = (frozen(&[&critic]), no_sync(&[&student]));
        for _ in 0..MICRO_BATCHES {
            let z = noise()?;
            let points = student.forward(&z)?;
            let fooling = mean_square(critic.forward(&points)? - 1.)?;
            let loss = (mean_square(points - teacher.forward(&z)?)? + fooling * 0.1)?;
            student.accumulate(&(loss / MICRO_BATCHES as f64)?)?;
        }
        drop(guards);
        student_optimizer.step(&student.take_gradients()?)?;
        ema.follow(&student, 0.9)?;

        if step % 25 == 0 {
            let error = mean_square(ema.forward(&z)? - real)?.to_scalar::<f32>()?;
            if world.rank() == 0 {
                let critic_loss = critic_loss.to_scalar::<f32>()?;
                println!("step {step}: critic's loss {critic_loss:.3}, average's error {error:.3}");
            }
        }
    }
    Ok(())
}
