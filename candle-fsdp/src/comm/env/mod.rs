//! What a launcher tells a rank through its environment.

mod launchers;
mod rank;
mod settings;
mod slurm;
#[cfg(test)]
mod tests;
mod variables;

pub(crate) use rank::{LauncherKind, RankEnv};
pub(crate) use settings::{
    DEFAULT_PORT, DEFAULT_TIMEOUT, MAX_RANKS, MAX_RESTARTS, RESTARTS, TIMEOUT, TOKEN, check_size,
    check_timeout, max_restarts, restarts, timeout,
};
