//! The checks that other programs share with the tests.

pub mod conformance;
pub mod full_disk;
pub mod rebuilding;

mod noise;

pub use noise::noise;
