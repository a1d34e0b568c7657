//! Where a run's data comes from, and the data sets of the built-in models.

pub mod clips;
pub mod text;
pub mod tokens;

mod cache;
mod checksum;
mod files;
mod source;

pub use self::checksum::Checksum;
pub use self::source::{DataSource, Splits, cannot_train_on};
