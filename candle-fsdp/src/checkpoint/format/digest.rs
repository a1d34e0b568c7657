//! Telling whether tensors are equal without having them side by side.
//!
//! A digest is a sum over elements, so each rank adds up its own and every mesh gets the same.

use std::sync::atomic::Ordering;

use candle_core::{DType, Tensor};
use candle_fsdp_kernels::cpu::digest_term;
use serde::{Deserialize, Serialize};

use super::bytes::with_bytes;
use crate::comm::Group;
use crate::error::Result;
use crate::memory::{finish_digests, start_digest, start_digest_of_runs};
use crate::shard::Param;

/// A hash of a weight's values. In files it is hexadecimal, since many readers of JSON round a
/// number of 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub u64);

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        format!("{:016x}", digest.0)
    }
}

impl TryFrom<String> for Digest {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

/// The digest of an unsharded weight.
pub(crate) fn of_weight(weight: &Tensor) -> Result<Digest> {
    Ok(Digest(finish_digests(&[start_digest(weight)?])?[0]))
}

/// The digests of sharded weights, on every rank. With `undither`, a dithered weight counts as it
/// was stored.
pub(crate) fn of_weights(group: &Group, params: &[&Param], undither: bool) -> Result<Vec<Digest>> {
    if params.is_empty() {
        return Ok(Vec::new());
    }
    // A weight that is held rounded counts as its file has it, so the base dtype makes no other model.
    let of_file = |param: &Param| {
        let term = param.digest_of_file.as_ref().filter(|_| !param.is_state());
        term.map(
            |term| if param.layout.is_first_replica() { term.load(Ordering::Relaxed) } else { 0 },
        )
    };
    let started = params.iter().filter(|param| of_file(param).is_none()).map(|param| {
        let (region, values) = (param.layout.own_region(), param.values()?);
        let is_rounded = undither && param.is_dithered() && values.elem_count() > 0;
        start_digest_of_runs(
            &values.to_dtype(if is_rounded { DType::BF16 } else { values.dtype() })?,
            region.runs().filter(|_| param.layout.is_first_replica()),
        )
    });
    let mut held = finish_digests(&started.collect::<candle_core::Result<Vec<_>>>()?)?.into_iter();
    let own =
        Vec::from_iter(params.iter().filter_map(|param| of_file(param).or_else(|| held.next())));
    let all = group.all_gather_integers(format!("the digests of {} weights", own.len()), &own)?;
    let sum = |at: usize| all.iter().fold(0u64, |sum, words| sum.wrapping_add(words[at]));
    Ok((0..own.len()).map(sum).map(Digest).collect())
}

/// A hash of the bytes of a tensor of any dtype, for comparing the ranks' copies. It is never stored.
pub(crate) fn of_bytes(tensor: &Tensor) -> Result<u64> {
    with_bytes(tensor, |bytes| {
        let (words, rest) = bytes.as_chunks();
        let words = words.iter().map(|word| u64::from_le_bytes(*word));
        let words = words.chain(rest.iter().map(|byte| u64::from(*byte)));
        (0..).zip(words).fold(0u64, |sum, (index, bits)| sum.wrapping_add(digest_term(index, bits)))
    })
}
