//! The task of a language model: predicting each token from those before it.

use std::path::PathBuf;

use candle_core::{Result, Tensor};
use candle_fsdp::{ParallelPlan, Sharded};
use candle_fsdp_models::decoder::{self, Decoder, DecoderConfig};
use candle_nn::VarBuilder;

use super::Task;
use crate::data::tokens::{Rows, Tokens};
use crate::data::{Checksum, DataSource};

pub struct NextToken(pub DecoderConfig);

impl Task for NextToken {
    type Model = Decoder;
    type Data = Tokens;
    const LEFTOVERS: &[&str] = decoder::LEFTOVERS;

    fn build(&self, vb: VarBuilder) -> Result<Decoder> {
        Decoder::new(&self.0, vb)
    }

    fn open_data(&self, source: &DataSource) -> anyhow::Result<Tokens> {
        Tokens::open(source, &self.0)
    }

    fn loss_sum(model: &Sharded<Decoder>, rows: Rows) -> Result<Tensor> {
        let loss = if rows.is_packed { Decoder::packed_loss_sum } else { Decoder::padded_loss_sum };
        model.run(|decoder| loss(decoder, &rows.ids, &rows.labels, &rows.lengths))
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
