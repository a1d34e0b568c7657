//! Next-token prediction on rows of token ids.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::safetensors::BufferedSafetensors;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::data::{Dataset, Draw};
use candle_fsdp::nn::loss::IGNORED;
use candle_fsdp::{ModelFiles, World};
use candle_fsdp_examples::tokenizer;
use candle_fsdp_models::llama::LlamaConfig;

use crate::args::DataArgs;
use crate::task::Data;
use crate::text::tokenize;

const DEFAULT_SEQ_LEN: usize = 512;

pub struct Tokens {
    rows: Rows,
    counted: Vec<usize>,
}

/// Both `[rows, tokens]`.
pub struct Rows {
    pub ids: Tensor,
    pub labels: Tensor,
}

impl Tokens {
    /// Rank 0 reads the data, and the other ranks get it from there.
    pub fn open(
        args: &DataArgs,
        config: &LlamaConfig,
        files: &ModelFiles,
        world: &World,
    ) -> Result<Self> {
        let path = &args.path;
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let tokenizer_json = match &*extension {
            "txt" | "jsonl" => Some(files.read("tokenizer.json")?),
            "safetensors" if args.seq_len.is_some() => {
                bail!("--seq-len packs text, but {} has its rows already", path.display())
            }
            "safetensors" => None,
            _ => bail!(
                "a language model trains on a .txt, .jsonl or .safetensors file, not on {}",
                path.display()
            ),
        };
        let mut rows = None;
        let counted = world.share(|| {
            let mut read = || {
                let (ids, labels) = match &tokenizer_json {
                    Some(json) => {
                        let tokens = tokenize(
                            path,
                            extension == "jsonl",
                            &tokenizer(json)?,
                            config.eos_token_id(),
                        )?;
                        let default = DEFAULT_SEQ_LEN.min(config.max_position_embeddings()).max(2);
                        pack(&tokens, args.seq_len.map_or(default, |len| len as usize))?
                    }
                    None => read_rows(path)?,
                };
                let counted = count_labels(&ids, &labels, config.vocab_size());
                rows = Some((ids, labels));
                counted
            };
            read().with_context(|| format!("cannot train on {}", path.display()))
        })?;
        let (ids, labels) = rows.unzip();
        let (ids, labels) =
            (world.broadcast(ids.as_ref(), 0)?, world.broadcast(labels.as_ref(), 0)?);
        Ok(Self { rows: Rows { ids, labels }, counted })
    }
}

/// The last row is filled up with tokens that count for nothing.
fn pack(tokens: &[u32], seq_len: usize) -> Result<(Tensor, Tensor)> {
    let rows = |filler: i64| {
        let mut values: Vec<i64> = tokens.iter().map(|token| i64::from(*token)).collect();
        values.resize(tokens.len().next_multiple_of(seq_len), filler);
        Tensor::from_vec(values, (tokens.len().div_ceil(seq_len), seq_len), &Device::Cpu)
    };
    Ok((rows(0)?, rows(IGNORED)?))
}

fn read_rows(path: &Path) -> Result<(Tensor, Tensor)> {
    let tensors = BufferedSafetensors::new(std::fs::read(path)?)
        .context("it is not a whole safetensors file")?;
    let get = |name: &str| {
        tensors.get(name).is_ok().then(|| tensors.load(name, &Device::Cpu)).transpose()
    };
    let ids = get("input_ids")?.context("it has no `input_ids`")?;
    let labels = get("labels")?.unwrap_or(ids.clone());
    let is_usable = |tensor: &Tensor| {
        tensor.dtype().is_int() && tensor.rank() == 2 && tensor.shape() == ids.shape()
    };
    ensure!(
        is_usable(&ids) && is_usable(&labels),
        "`input_ids` and `labels` must both be integers of [rows, tokens], not {ids:?} and {labels:?}"
    );
    for (name, _) in
        tensors.tensors().iter().filter(|(name, _)| name != "input_ids" && name != "labels")
    {
        tracing::warn!("`{name}` in {} is not used", path.display());
    }
    Ok((ids.to_dtype(DType::I64)?, labels.to_dtype(DType::I64)?))
}

/// Checks every id, and returns how many labels of each row count.
fn count_labels(ids: &Tensor, labels: &Tensor, vocabulary: usize) -> Result<Vec<usize>> {
    let is_known = |id: i64| usize::try_from(id).is_ok_and(|id| id < vocabulary);
    // A header can claim any number of empty rows.
    ensure!(ids.elem_count() > 0, "it has no token to predict");
    let mut counted = Vec::new();
    for row in 0..ids.dim(0)? {
        let (ids, labels) = (ids.get(row)?.to_vec1::<i64>()?, labels.get(row)?.to_vec1::<i64>()?);
        if let Some(id) = ids
            .iter()
            .chain(labels.iter().filter(|label| **label != IGNORED))
            .find(|id| !is_known(**id))
        {
            bail!("row {row} has the token id {id}, but the model's vocabulary has {vocabulary}");
        }
        counted.push(labels.iter().skip(1).filter(|label| **label != IGNORED).count());
    }
    ensure!(counted.iter().any(|count| *count > 0), "it has no token to predict");
    Ok(counted)
}

impl Dataset for Tokens {
    type MicroBatch = Rows;

    fn samples(&self) -> usize {
        self.counted.len()
    }

    fn terms(&self, sample: usize) -> usize {
        self.counted[sample]
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Rows> {
        let rows = Tensor::from_iter(draws.iter().map(|draw| draw.sample as i64), &Device::Cpu)?;
        let Rows { ids, labels } = &self.rows;
        Ok(Rows { ids: ids.index_select(&rows, 0)?, labels: labels.index_select(&rows, 0)? })
    }
}

impl Data for Tokens {
    fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for table in [&self.rows.ids, &self.rows.labels] {
            for row in 0..self.samples() {
                let ids = table.get(row).and_then(|row| row.to_vec1::<i64>()).unwrap_or_default();
                hasher.update(&Vec::from_iter(ids.into_iter().flat_map(i64::to_le_bytes)));
            }
        }
        hasher.finalize()
    }
}
