//! Kernels for the CPU. Work is cut into pieces that do not depend on the number of threads, so
//! neither do the results.

pub(crate) mod adamw;
pub(crate) mod attention;
pub(crate) mod codes;
pub(crate) mod conv3d;
pub(crate) mod digest;
pub(crate) mod dropout;
pub(crate) mod fp8;
pub(crate) mod lookup;
pub(crate) mod matmul;
pub(crate) mod norm;
pub(crate) mod pointwise;
pub(crate) mod reduce;
pub(crate) mod rope;
pub(crate) mod softmax;
pub(crate) mod unfold;

#[cfg(target_arch = "x86_64")]
mod bf16;
mod isa;
pub(crate) mod math;
pub(crate) mod parallel;
mod peak;
mod stream;
mod values;

pub use codes::{numbers_of, quantize};
pub use digest::digest_term;
pub use isa::Isa;
pub use peak::multiply_adds;
pub use reduce::sum_in_order;
pub use values::{Target, Values, ValuesMut};

use crate::Rows;
