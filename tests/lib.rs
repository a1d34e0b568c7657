//! The checks that other programs share with the tests.

pub mod conformance;

mod noise;

pub use noise::noise;
