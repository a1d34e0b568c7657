//! Format 1, as docs/checkpoint-format.md describes it. What is written here must stay readable.

mod bytes;
pub(super) mod digest;
mod exact;
mod header;
mod read;
mod runs;
mod seal;
mod write;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Not;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) use bytes::with_bytes;
pub(super) use exact::{from_exact, to_exact};
pub(super) use header::safetensors_header;
pub(super) use read::{Reader, Unreadable};
pub(super) use runs::Runs;
pub(super) use write::{OutgoingTensor, TensorData, claim, write_part};

use self::digest::Digest;
use crate::load::Naming;
use crate::shard::TOKEN_ROWS;

pub(super) const FORMAT: u32 = 1;
pub(super) const MANIFEST: &str = "manifest.json";

/// What a checkpoint holds. The manifest is written last, once every rank's part is complete.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub step: u64,
    pub ranks: usize,
    /// The run's settings, as `to_exact` encodes them.
    pub settings: Value,
    /// How many checkpoints its run keeps, unless that is all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<NonZeroUsize>,
    /// The checkpoint with the lowest loss up to this one, if its run keeps that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
    /// The checksum of each rank's index.
    pub parts: Vec<u32>,
    pub networks: BTreeMap<String, NetworkInfo>,
    pub tensors: BTreeMap<String, TensorInfo>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    pub loss: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TensorInfo {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// For a tensor that each rank had whole: the part that holds each rank's copy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub part_of_rank: Vec<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NetworkInfo {
    pub weights: BTreeMap<String, WeightInfo>,
    pub buffers: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora_alpha: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora_dropout: Option<f32>,
    /// For each weight that a config ties, its name and its other name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ties: Vec<[String; 2]>,
    /// The `buffers` that are ignored weights, and train.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trained_buffers: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// Whether the network's first weights came from no file, so that its origin gave only the config.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub drawn: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WeightInfo {
    pub shape: Vec<usize>,
    /// The weight's dtype in the file that it first came from.
    pub dtype: Dtype,
    /// Whether the weight's values can differ from that file's.
    pub changed: bool,
    /// Whether the weight's first values came from no file, though others of its network did. Adapters are not marked.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub drawn: bool,
    /// If the weight is the trained rows of a table: the row of the table that each replaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tokens: Vec<usize>,
    /// Whether the weight started at random within the rounding of its stored value.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub dithered: bool,
    /// Whether the weight is `[inputs, outputs]`, and so takes the transpose of its adapter's update.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub transposed: bool,
    /// A weight that has not changed is not stored, and has this digest instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    /// The tensors that a Hub model holds the weight as. The list is empty if that is one tensor,
    /// under the weight's own name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub file_tensors: Vec<FileTensor>,
}

/// A tensor of a Hub model, which is the elements of a flattened weight from `start` on.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub start: usize,
}

/// The model that a network's run started from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    /// The model's Hub id or path, as it was typed.
    pub name: String,
    /// The canonical path of the model's folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// The text of the model's `config.json`.
    pub config: Option<String>,
    /// The names of the tokenizer's files, which are stored as tensors of bytes.
    pub files: Vec<String>,
    /// The names of the `files` that the run put in the place of the model's own, and `config.json`
    /// if it edited that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<String>,
    #[serde(default, skip_serializing_if = "Naming::is_usual")]
    pub(crate) naming: Naming,
    /// The digest of the model's weights before dithering. In a checkpoint that does not mark its
    /// dithered weights, it is the digest after dithering.
    pub digest: Digest,
}

/// What one rank wrote.
#[derive(Serialize, Deserialize)]
pub struct Index {
    /// The size of the rank's safetensors file.
    pub bytes: u64,
    pub header_crc32: u32,
    pub block_bytes: usize,
    /// The rank's small values, as `to_exact` encodes them.
    pub values: BTreeMap<String, Value>,
    pub pieces: BTreeMap<String, Piece>,
}

/// The elements of one tensor that one rank wrote.
#[derive(Serialize, Deserialize)]
pub struct Piece {
    /// Where the piece starts in the rank's safetensors file.
    pub offset: u64,
    pub runs: Vec<Runs>,
    /// The checksum of each block of `block_bytes`.
    pub crc32: Vec<u32>,
}

impl From<crate::shard::FileTensor> for FileTensor {
    fn from(tensor: crate::shard::FileTensor) -> Self {
        Self { name: tensor.name, shape: tensor.shape, start: tensor.elements.start }
    }
}

impl FileTensor {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

impl WeightInfo {
    /// The tensors that a Hub model holds the weight `name` as.
    pub fn in_files(&self, name: &str) -> Vec<FileTensor> {
        match self.file_tensors.is_empty() {
            true => vec![FileTensor { name: name.into(), shape: self.shape.clone(), start: 0 }],
            false => self.file_tensors.clone(),
        }
    }
}

/// The module that a LoRA matrix of this name belongs to, or whose trained rows have this name.
pub(super) fn adapted_module(weight: &str) -> Option<&str> {
    [".lora_A.weight", ".lora_B.weight", TOKEN_ROWS]
        .iter()
        .find_map(|suffix| weight.strip_suffix(suffix))
}

/// The name within its network of one of [`Origin::files`].
pub(super) fn file_key(name: &str) -> String {
    format!("files/{name}")
}

pub(super) fn data_name(rank: usize) -> String {
    format!("part-{rank:05}.safetensors")
}

pub(super) fn index_name(rank: usize) -> String {
    format!("part-{rank:05}.json")
}

/// Whether a checkpoint can have a file of this name.
pub(super) fn is_own_file(name: &str) -> bool {
    let rank = name.strip_prefix("part-").and_then(|rest| rest.split('.').next()?.parse().ok());
    name == MANIFEST || rank.is_some_and(|rank| name == data_name(rank) || name == index_name(rank))
}
