//! Trains a model of your own with finetune's flags, config file, checkpoints and `--plan`.
//! The `config.json` is like `{"inputs": 2, "width": 32, "layers": 3}`, and a line of data like `[[0, 1], 1]`:
//! `own-task --model model --random-init --data points.jsonl --nproc 2 --lr 1e-2 --output trained`.

use anyhow::Context;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fsdp::data::{Dataset, Draw};
use candle_fsdp::nn::{Linear, linear, ops};
use candle_fsdp::{FullyShard, Sharded, Sharder, Unit};
use candle_fsdp_finetune::{DataSource, Task};
use candle_nn::VarBuilder;

/// `--activation-checkpointing` and LoRA apply to the units whose type has `Block` in its name.
struct Block(Linear);

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::gelu(&x.apply(&self.0)?)
    }
}

struct Mlp {
    layers: Vec<Unit<Block>>,
    head: Linear,
}

impl FullyShard for Mlp {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        self.layers.iter().try_for_each(|layer| sharder.shard(layer))
    }
}

struct Points(Vec<(Vec<f32>, f32)>); // the inputs, and the number to predict from them

impl Dataset for Points {
    type MicroBatch = (Tensor, Tensor);

    fn samples(&self) -> usize {
        self.0.len()
    }

    fn load(&self, draws: &[Draw]) -> Result<(Tensor, Tensor)> {
        let (x, y): (Vec<_>, Vec<_>) = draws.iter().map(|draw| self.0[draw.sample].clone()).unzip();
        Ok((Tensor::new(x, &Device::Cpu)?, Tensor::new(y, &Device::Cpu)?))
    }
}

#[derive(serde::Deserialize)]
struct Regression {
    inputs: usize,
    width: usize,
    layers: usize,
}

impl Task for Regression {
    type Model = Mlp;
    type Data = Points;

    fn build(&self, vb: VarBuilder) -> Result<Mlp> {
        let layer = |at| {
            let inputs = if at == 0 { self.inputs } else { self.width };
            Unit::new(vb.pp("layers").pp(at), |vb| {
                linear(inputs, self.width, vb.pp("up")).map(Block)
            })
        };
        let layers = (0..self.layers).map(layer).collect::<Result<_>>()?;
        Ok(Mlp { layers, head: linear(self.width, 1, vb.pp("head"))? })
    }

    fn open_data(&self, source: &DataSource) -> anyhow::Result<Points> {
        let mut points = Vec::new();
        for path in source.paths() {
            let name = || path.display().to_string();
            let text = source.read_text(path).with_context(name)?;
            for point in serde_json::Deserializer::from_str(&text).into_iter() {
                let (x, y): (Vec<f32>, f32) = point.with_context(name)?;
                anyhow::ensure!(x.len() == self.inputs, "{} has {} inputs", name(), x.len());
                points.push((x, y));
            }
        }
        Ok(Points(points))
    }

    fn loss_sum(model: &Sharded<Mlp>, (x, y): (Tensor, Tensor)) -> Result<Tensor> {
        let (x, y) = (model.mesh().all().upload(&x)?, model.mesh().all().upload(&y)?);
        let predicted = model.run(|mlp| {
            let x = x.to_dtype(mlp.head.weight().dtype())?; // as --param-dtype says
            mlp.layers.iter().try_fold(x, |x, layer| x.apply(layer))?.apply(&mlp.head)
        })?;
        (predicted.squeeze(1)?.to_dtype(DType::F32)? - y)?.sqr()?.sum_all()
    }
}

candle_fsdp_finetune::global_allocator!();

fn main() -> std::process::ExitCode {
    candle_fsdp_finetune::run(|files| Ok(files.config::<Regression>()?))
}
