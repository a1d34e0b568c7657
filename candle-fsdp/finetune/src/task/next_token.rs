//! The task of a Llama or a Qwen3-MoE: predicting each token from those before it.

use std::path::PathBuf;

use candle_core::{Result, Tensor};
use candle_fsdp::{ParallelPlan, Sharded};
use candle_fsdp_models::llama::{Llama, LlamaConfig};
use candle_nn::VarBuilder;

use super::Task;
use crate::data::tokens::{Rows, Tokens};
use crate::data::{Checksum, DataSource};

pub struct NextToken(pub LlamaConfig);

impl Task for NextToken {
    type Model = Llama;
    type Data = Tokens;
    const LEFTOVERS: &[&str] =
        &["*.inv_freq", "*.position_ids", "*.cos_cached", "*.sin_cached", "*._extra_state"];

    fn build(&self, vb: VarBuilder) -> Result<Llama> {
        Llama::new(&self.0, vb)
    }

    fn open_data(&self, source: &DataSource) -> anyhow::Result<Tokens> {
        Tokens::open(source, &self.0)
    }

    fn loss_sum(model: &Sharded<Llama>, rows: Rows) -> Result<Tensor> {
        if rows.is_packed {
            candle_core::bail!("this model cannot take --micro-batch-tokens");
        }
        model.run(|llama| llama.padded_loss_sum(&rows.ids, &rows.labels, &rows.lengths))
    }

    fn parallel_plan(&self) -> Option<ParallelPlan> {
        self.0.parallel_plan()
    }

    fn depends_on_split(&self) -> bool {
        self.0.balances_load()
    }

    fn longest(data: &Tokens) -> Option<usize> {
        Some(data.longest())
    }

    fn data_files(data: &Tokens, _: &DataSource) -> anyhow::Result<Vec<PathBuf>> {
        Ok(data.files.clone())
    }

    fn checksum(data: &Tokens, _: &DataSource) -> anyhow::Result<Checksum> {
        Ok(data.checksum().into())
    }
}
