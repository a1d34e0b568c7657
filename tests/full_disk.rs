//! A job whose rank 1 runs out of room in the middle of a save, through a limit on the size of files.
//!
//! The write fails if SIGXFSZ is ignored. If it is not, the rank dies there.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp::World;
use candle_fsdp::checkpoint::{Checkpoints, Loader, Saver, State};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A tensor that differs by rank and by step.
pub struct Filler(pub Tensor);

impl Filler {
    pub fn of(step: u64, world: &World) -> Result<Self> {
        Ok(Self(Tensor::full(10. * step as f32 + world.rank() as f32, 1 << 18, &Device::Cpu)?))
    }
}

impl State for Filler {
    fn save(&self, to: &mut Saver) -> candle_fsdp::Result<()> {
        to.tensor("values", &self.0)
    }

    fn load(&mut self, from: &mut Loader) -> candle_fsdp::Result<()> {
        from.tensor("values").map(|values| self.0 = values)
    }
}

/// Saves step 1 in `$CHECKPOINTS`, meets the full disk at step 2, and has room again for step 3.
pub fn play(world: &World) -> Result<()> {
    let folder = std::env::var("CHECKPOINTS")?;
    let mut checkpoints = Checkpoints::create(&folder, world)?.keep(1)?.asynchronous(true);
    let mut save = |step| {
        checkpoints.save(step, &[("filler", &Filler::of(step, world)?)])?;
        anyhow::Ok(checkpoints.wait()?)
    };
    save(1)?;
    let before = getrlimit(Resource::Fsize);
    if world.rank() == 1 {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        setrlimit(Resource::Fsize, Rlimit { current: Some(1 << 19), ..before })?;
    }
    let error = save(2).err().context("the save did not fail")?;
    println!("rank {} is told: {error}", world.rank());
    let mut names: Vec<_> =
        std::fs::read_dir(&folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    names.retain(|name| name != ".candle-fsdp-lock");
    ensure!(names == ["step-00000001"], "the folder has {names:?}");
    setrlimit(Resource::Fsize, before)?;
    save(3)
}
