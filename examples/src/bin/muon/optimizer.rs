//! Muon on sharded matrices, as `torch.optim.Muon` with its defaults, and AdamW on the other weights.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_fsdp::checkpoint::{Loader, Saver, State};
use candle_fsdp::optim::{AdamW, OptimizerConfig, ShardedOptimizer};
use candle_fsdp::{Result, WeightRecord};
use candle_nn::ParamsAdamW;

#[derive(Clone)]
pub struct MuonConfig {
    pub lr: f64,
    pub weight_decay: f64,
    pub momentum: f64,
    /// The settings for the weights that are not matrices.
    pub adamw: ParamsAdamW,
}

pub struct Muon {
    config: MuonConfig,
    rate_factor: f64,
    vars: Vec<Var>,
    matrices: Vec<Matrix>,
    adamw: AdamW,
}

struct Matrix {
    shard: Var,
    record: WeightRecord,
    /// Sharded like the weight.
    momentum: Tensor,
}

impl OptimizerConfig for MuonConfig {
    type Optimizer = Muon;

    fn build(&self, vars: Vec<Var>) -> Result<Muon> {
        let (mut matrices, mut others) = (Vec::new(), Vec::new());
        for shard in vars.iter().cloned() {
            // A shard is flat, so only its record tells whether the weight is a matrix.
            let record = WeightRecord::of(&shard)?;
            match record.shape.rank() {
                2 => matrices.push(Matrix { momentum: shard.zeros_like()?, shard, record }),
                _ => others.push(shard),
            }
        }
        let adamw = self.adamw.build(others)?;
        Ok(Muon { config: self.clone(), rate_factor: 1., vars, matrices, adamw })
    }
}

impl ShardedOptimizer for Muon {
    fn vars(&self) -> &[Var] {
        &self.vars
    }

    fn step_scaled(&mut self, gradients: &GradStore, gradient_scale: f64) -> Result<()> {
        let MuonConfig { lr, weight_decay, momentum: beta, .. } = self.config;
        let lr = lr * self.rate_factor;
        for Matrix { shard, record, momentum } in &mut self.matrices {
            let Some(gradient) = gradients.get(shard) else { continue };
            // Momentum works element by element, so it needs only this rank's shard.
            let gradient = (gradient.detach() * gradient_scale)?;
            *momentum = lerp(momentum, &gradient, 1. - beta)?;
            let nesterov = lerp(&gradient, momentum, beta)?;

            // Orthogonalising needs the whole matrix. It starts by rounding to bf16, so that is what travels.
            let full = record.gather(&nesterov.to_dtype(DType::BF16)?)?;
            let update = record.shard_of(&orthogonalize(&full)?)?;

            let (rows, columns) = record.shape.dims2()?;
            let step_size = lr * (rows as f64 / columns as f64).max(1.).sqrt();
            shard.set(&((shard.detach() * (1. - lr * weight_decay))? - (update * step_size)?)?)?;
        }
        self.adamw.step_scaled(gradients, gradient_scale)
    }

    fn set_rate_factor(&mut self, factor: f64) {
        self.rate_factor = factor;
        self.adamw.set_rate_factor(factor);
    }

    fn base_rate(&self) -> f64 {
        self.config.lr
    }

    fn state_bytes(&self, var: &Var) -> usize {
        match self.matrices.iter().any(|matrix| matrix.shard.id() == var.id()) {
            true => var.elem_count() * size_of::<f32>(),
            false => self.adamw.state_bytes(var),
        }
    }
}

/// `Saver::shard` stores a tensor by its place in the full weight, so a run can resume on any number of ranks.
impl State for Muon {
    fn save(&self, to: &mut Saver) -> Result<()> {
        for matrix in &self.matrices {
            to.shard(&matrix.shard, "momentum_buffer", &matrix.momentum)?;
        }
        self.adamw.save(to)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        for matrix in &mut self.matrices {
            matrix.momentum = from.shard(&matrix.shard, "momentum_buffer")?;
        }
        self.adamw.load_keeping_settings(from)
    }
}

fn lerp(start: &Tensor, end: &Tensor, weight: f64) -> candle_core::Result<Tensor> {
    start + ((end - start)? * weight)?
}

/// Five Newton-Schulz iterations, which bring every singular value near to 1. Like PyTorch's bf16 ops, each
/// line sums in f32 and rounds its result once.
fn orthogonalize(matrix: &Tensor) -> candle_core::Result<Tensor> {
    let (a, b, c) = (3.4445, -4.7750, 2.0315);
    let round = |x: candle_core::Result<Tensor>| x?.to_dtype(DType::BF16)?.to_dtype(DType::F32);
    // The Gram matrix of a wide matrix is the smaller one.
    let is_tall = matrix.dim(0)? > matrix.dim(1)?;
    let x = if is_tall { matrix.t()? } else { matrix.clone() }.to_dtype(DType::F32)?;
    let norm = round(x.sqr()?.sum_all()?.sqrt())?.maximum(1e-7)?;
    let mut x = round(x.broadcast_div(&norm))?;
    for _ in 0..5 {
        let gram = round(x.matmul(&x.t()?))?;
        let polynomial = round((&gram * b)? + (gram.matmul(&gram)? * c)?)?;
        x = round((&x * a)? + polynomial.matmul(&x)?)?;
    }
    if is_tall { x.t() } else { Ok(x) }
}
