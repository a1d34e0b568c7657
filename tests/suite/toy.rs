//! A small run with every awkward kind of state, for the tests of checkpoints and exports.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{Device, Module, Tensor, Var};
use candle_fsdp::checkpoint::{Checkpoints, Loader, Resumed, Saver, State};
use candle_fsdp::{
    FullyShard, Mesh, ModelFiles, ShardConfig, Sharded, ShardedVarBuilder, Sharder, Source,
};
use candle_fsdp_models::llama::Llama;
use candle_nn::{Init, Linear, VarBuilder, linear};

use crate::support::*;

/// No size divides by 2, 3 or 4 ranks, and some are smaller than that.
pub struct Toy {
    base: Linear,
    layers: Chain<Linear>,
    gain: Tensor,
    /// It follows this rank's own data.
    running_sum: Tensor,
}

impl Toy {
    pub fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self {
            base: linear(5, 7, vb.pp("base"))?,
            layers: Chain::new(2, vb.pp("layers"), |vb| linear(7, 7, vb))?,
            gain: vb.get_with_hints((), "gain", Init::Const(0.5))?,
            running_sum: vb.get_with_hints(5, "running_sum", Init::Const(0.))?,
        })
    }

    fn loss(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Var::from_tensor(&self.running_sum)?.set(&(self.running_sum.detach() + x.sum(0)?)?)?;
        let y = self.layers.forward(&x.apply(&self.base)?.tanh()?)?;
        (y.broadcast_mul(&self.gain)? - 1.)?.sqr()?.mean_all()
    }
}

impl FullyShard for Toy {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        self.layers.fully_shard(sharder)
    }
}

/// A user's own optimizer, whose rate is a float with no short decimal form.
pub struct Momentum {
    pub lr: f64,
    pub velocities: Vec<(Var, Tensor)>,
}

impl Momentum {
    pub fn new(vars: Vec<Var>) -> Result<Self> {
        let velocities = vars.into_iter().map(|var| Ok((var.clone(), var.zeros_like()?)));
        Ok(Self { lr: 0.1, velocities: velocities.collect::<Result<_>>()? })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        for (var, velocity) in &mut self.velocities {
            *velocity = ((&*velocity * 0.9)? + gradients.get(var).unwrap())?.detach();
            var.set(&(var.detach() - (&*velocity * self.lr)?)?)?;
        }
        self.lr *= 0.9173;
        Ok(())
    }
}

impl State for Momentum {
    fn save(&self, to: &mut Saver) -> candle_fsdp::Result<()> {
        for (var, velocity) in &self.velocities {
            to.shard(var, "velocity", velocity)?;
        }
        to.value("lr", &self.lr)
    }

    fn load(&mut self, from: &mut Loader) -> candle_fsdp::Result<()> {
        for (var, velocity) in &mut self.velocities {
            *velocity = from.shard(var, "velocity")?;
        }
        from.value("lr").map(|lr| self.lr = lr)
    }
}

/// The number of steps taken, which picks the next batch.
pub struct Position(pub u64);

impl State for Position {
    fn save(&self, to: &mut Saver) -> candle_fsdp::Result<()> {
        to.value("steps", &self.0)
    }

    fn load(&mut self, from: &mut Loader) -> candle_fsdp::Result<()> {
        from.value("steps").map(|steps| self.0 = steps)
    }
}

pub struct Run {
    pub model: Sharded<Toy>,
    pub optimizer: Momentum,
    pub position: Position,
}

pub const WEIGHTS: [&str; 7] = [
    "base.bias",
    "base.weight",
    "gain",
    "layers.0.bias",
    "layers.0.weight",
    "layers.1.bias",
    "layers.1.weight",
];

pub fn frozen_base() -> ShardConfig {
    ShardConfig::new().freeze("base.*")
}

impl Run {
    pub fn new(mesh: &Mesh) -> Result<Self> {
        Self::with(mesh, frozen_base())
    }

    pub fn with(mesh: &Mesh, config: ShardConfig) -> Result<Self> {
        Self::of(ShardedVarBuilder::from_seed(7, mesh, config))
    }

    pub fn of(builder: ShardedVarBuilder) -> Result<Self> {
        let model = builder.build(Toy::new)?;
        Ok(Self { optimizer: Momentum::new(model.vars())?, model, position: Position(0) })
    }

    /// The global batch of 12 rows is the same on every mesh.
    pub fn train_to(&mut self, step: u64) -> Result<&mut Self> {
        let all = self.model.mesh().all().clone();
        while self.position.0 < step {
            let rows = 12 / all.size();
            let x =
                all.upload(&noise((12, 5), self.position.0).narrow(0, all.rank() * rows, rows)?)?;
            self.optimizer.step(&self.model.run(|toy| toy.loss(&x))?.backward()?)?;
            self.position.0 += 1;
        }
        Ok(self)
    }

    pub fn states(&mut self) -> [(&str, &mut dyn State); 3] {
        [
            ("model", &mut self.model),
            ("optimizer", &mut self.optimizer),
            ("data", &mut self.position),
        ]
    }

    pub fn save(&mut self, checkpoints: &mut Checkpoints) -> candle_fsdp::Result<()> {
        let step = self.position.0;
        checkpoints.save(step, &self.states().map(|(name, state)| (name, &*state)))
    }

    pub fn resume(&mut self, folder: &Path) -> candle_fsdp::Result<Option<Resumed>> {
        Checkpoints::open(folder, self.model.mesh().all())?.resume(&mut self.states())
    }

    pub fn weights(&self) -> Result<BTreeMap<&'static str, Vec<f64>>> {
        WEIGHTS.iter().map(|name| Ok((*name, values(&self.model.full_tensor(name)?)))).collect()
    }

    /// All that this rank holds, to compare to the last bit.
    pub fn everything(&self) -> Result<Vec<Vec<f64>>> {
        let mut all: Vec<_> = self.weights()?.into_values().collect();
        all.extend(self.optimizer.velocities.iter().map(|(_, velocity)| values(velocity)));
        all.push(values(&self.model.full_tensor("running_sum")?));
        all.push(vec![self.optimizer.lr, self.position.0 as f64]);
        Ok(all)
    }
}

#[track_caller]
pub fn assert_near(got: &BTreeMap<&str, Vec<f64>>, want: &BTreeMap<&str, Vec<f64>>) {
    let tensor = |values: &[f64]| Tensor::new(values, &Device::Cpu).unwrap();
    for (name, want) in want {
        assert_close(&tensor(&got[name]), &tensor(want), 1e-5, name);
    }
}

/// A run on two ranks that has saved these steps.
pub fn saved_run(steps: &[u64]) -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    on_mesh(2, 2, |mesh| {
        let (mut run, mut checkpoints) =
            (Run::new(mesh)?, Checkpoints::create(folder.path(), mesh.all())?);
        steps.iter().try_for_each(|step| Ok(run.train_to(*step)?.save(&mut checkpoints)?))
    })?;
    Ok(folder)
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

pub fn flip_a_bit(path: &Path, at: impl FnOnce(usize) -> usize) {
    let mut bytes = std::fs::read(path).unwrap();
    let at = at(bytes.len());
    bytes[at] ^= 1;
    std::fs::write(path, bytes).unwrap();
}

#[track_caller]
pub fn assert_same_files(got: &Path, want: &Path) {
    assert_eq!(names_in(got), names_in(want));
    for name in names_in(want) {
        let [got, want] = [got, want].map(|folder| std::fs::read(folder.join(&name)).unwrap());
        assert!(got == want, "{name} differs");
    }
}

pub fn llama(
    folder: &Path,
    mesh: &Mesh,
    config: ShardConfig,
) -> Result<(ModelFiles, Sharded<Llama>)> {
    let files = ModelFiles::open(Source::new(folder), mesh.all())?;
    let sizes = files.config()?;
    let model =
        ShardedVarBuilder::from_files(&files, mesh, config).build(|vb| Llama::new(&sizes, vb))?;
    Ok((files, model))
}
