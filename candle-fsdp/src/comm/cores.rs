//! How many threads a rank computes on.

use candle_core::{Device, Tensor};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::collectives::Group;
use super::env::{LauncherKind, RankEnv};
use crate::error::Result;
use crate::hash::stable_hash;

/// A rank's share of the cores that it may run on, if `ranks` ranks share them.
pub(crate) fn threads_per_rank(ranks: usize) -> usize {
    (std::thread::available_parallelism().map_or(1, usize::from) / ranks).max(1)
}

/// Sizes the thread pool, unless `RAYON_NUM_THREADS` does. Every rank must call it.
pub(super) fn take_share(world: &Group, rank_env: &RankEnv) -> Result<()> {
    let sharers = match rank_env.launcher {
        LauncherKind::Torchrun | LauncherKind::Kubeflow { .. } => rank_env.local_size,
        LauncherKind::Mpirun | LauncherKind::Srun => ranks_bound_alike(world)?,
    };
    if std::env::var_os("RAYON_NUM_THREADS").is_none() {
        // This fails only if the program has set the pool up already, and then its choice stands.
        let _ =
            rayon::ThreadPoolBuilder::new().num_threads(threads_per_rank(sharers)).build_global();
    }
    Ok(())
}

/// How many ranks share this rank's cores. mpirun and srun may bind a rank to cores of its own, to a
/// socket, or not at all.
fn ranks_bound_alike(world: &Group) -> Result<usize> {
    let host = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let cores = (0..CpuSet::MAX_CPU).map(|core| u8::from(allowed.is_set(core)));
    let own = stable_hash(host.into_iter().chain(cores)) as i64;
    let all = world.all_gather(&Tensor::new(own, &Device::Cpu)?)?.to_vec1::<i64>()?;
    Ok(all.into_iter().filter(|other| *other == own).count())
}
