//! The project's tests, as one program so that they link once.

mod bad_input;
mod branches;
mod check;
mod checkpoints;
mod collectives;
mod data;
mod dropout;
mod examples;
mod experts;
mod gpu;
mod guards;
mod hub;
mod initial;
mod layers;
mod loading;
#[cfg(feature = "mpi")]
mod mpi;
mod optimizer;
mod parity;
mod porting;
mod processes;
mod random_models;
mod sharding;
mod support;
mod toy;
mod trainer;
