//! The blocks about units and policies.

use candle_core::{Result, Tensor};
use candle_fsdp::{CpuOffload, Fp8, Lora, MixedPrecision, Policy, Reshard, ShardConfig, Sharded};

struct Model;

impl Model {
    fn loss(&self, batch: &Tensor) -> Result<Tensor> {
        batch.mean_all()
    }
}

fn ranks_with_no_data(model: Sharded<Model>, batch: Option<Tensor>) -> Result<()> {
    block!("sharding/ranks-with-no-data");
    Ok(())
}

fn policies() {
    block!("policies/policies");
    block!("policies/cpu-offload");
    block!("lora/options");
    block!("communication/fp8");
}
