//! The checks that other programs share with the tests.

pub mod compare;
pub mod conformance;
pub mod full_disk;
pub mod networks;
pub mod options;
pub mod rebuilding;
pub mod training;

mod noise;

pub use noise::noise;
