//! The checks that other programs share with the tests.

pub mod conformance;
pub mod full_disk;

mod noise;

pub use noise::noise;
