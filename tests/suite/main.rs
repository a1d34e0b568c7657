//! The project's tests, as one program so that they link once.

mod adapters;
mod bad_input;
mod branches;
mod check;
mod checkpoints;
mod collectives;
mod data;
mod dropout;
mod examples;
mod expert_parallel;
mod experts;
mod exports;
mod failures;
mod gpu;
mod guards;
mod hub;
mod initial;
mod layers;
mod loading;
mod lora;
#[cfg(feature = "mpi")]
mod mpi;
mod networks;
mod offline;
mod optimizer;
mod parity;
mod policies;
mod porting;
mod processes;
mod random_models;
mod sharding;
mod stock_models;
mod support;
mod toy;
mod trainer;
mod wrapping;
