//! The header of a safetensors file whose tensors are written one at a time.

use std::collections::HashMap;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// The header, with its length before it, of a file whose `tensors` follow in this order.
pub(crate) fn safetensors_header(
    tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>,
    metadata: impl IntoIterator<Item = (String, String)>,
) -> candle_core::Result<Vec<u8>> {
    let mut end = 0;
    let infos = tensors.map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let metadata: HashMap<_, _> =
        [("format".into(), "pt".into())].into_iter().chain(metadata).collect();
    let header = Metadata::new(Some(metadata), infos.collect())?;
    let mut header = serde_json::to_value(header).map_err(candle_core::Error::wrap)?;
    // A hash map's order would give equal exports different bytes.
    header["__metadata__"].sort_all_objects();
    let mut json = header.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
