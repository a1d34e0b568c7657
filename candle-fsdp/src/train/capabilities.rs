//! What this build of the library can do.

use candle_core::DType;

use crate::comm::Hardware;

/// How ranks talk to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// CPU ranks on one host.
    SharedMemory,
    /// GPU ranks on any number of hosts.
    Nccl,
    /// CPU ranks on several hosts.
    Mpi,
}

/// What was compiled in. It says nothing of whether this machine has a GPU or an MPI.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The dtypes that weights can be computed in and that gradients can travel in.
    pub precisions: Vec<DType>,
    /// What ranks can compute on.
    pub hardware: Vec<Hardware>,
    /// The back ends over which ranks can communicate.
    pub backends: Vec<Backend>,
}

impl Capabilities {
    /// The capabilities that this build's features give.
    pub fn of_this_build() -> Self {
        let (mut hardware, mut backends) = (vec![Hardware::Cpu], vec![Backend::SharedMemory]);
        if cfg!(feature = "cuda") {
            hardware.push(Hardware::Cuda);
            backends.push(Backend::Nccl);
        }
        if cfg!(feature = "mpi") {
            backends.push(Backend::Mpi);
        }
        Self { precisions: vec![DType::F32, DType::BF16, DType::F16], hardware, backends }
    }
}

impl std::fmt::Display for Capabilities {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { precisions, hardware, backends } = self;
        write!(f, "precisions: {precisions:?}\nhardware: {hardware:?}\nback ends: {backends:?}")
    }
}
