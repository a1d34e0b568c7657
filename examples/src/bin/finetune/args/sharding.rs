//! The flags that trade memory, traffic and time.

use candle_core::DType;
use candle_fsdp::{MixedPrecision, ShardConfig};
use candle_fsdp_examples::Precision;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Sharding")]
pub struct ShardingArgs {
    /// The dtype that gradients travel in
    #[arg(long, value_enum, default_value_t)]
    pub reduce_dtype: Precision,
    /// Keep only each block's inputs, and run it again in the backward pass
    #[arg(long)]
    activation_checkpointing: bool,
    /// Gather a unit only when it is needed: less memory, more waiting
    #[arg(long)]
    no_prefetch: bool,
}

impl ShardingArgs {
    pub fn config(&self, compute: DType) -> ShardConfig {
        ShardConfig::new()
            .mixed_precision(MixedPrecision::new(compute).reduce_dtype(self.reduce_dtype.into()))
            .activation_checkpointing(self.activation_checkpointing)
            .prefetch(!self.no_prefetch)
    }
}
