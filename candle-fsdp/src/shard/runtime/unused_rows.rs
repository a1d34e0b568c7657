//! Noticing a gradient that is cut behind a fused projection, such as a softmax behind one for q, k and v.
//!
//! The weight still gets a gradient, but some of its rows get none. Rows of zeros alone prove nothing, as
//! a gate that starts at zero gives them too. So the graph must also leave out the same share of a tensor.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{Device, Result, StridedBlocks, Tensor};
use candle_fsdp_kernels::memory::ledger;

use crate::memory::Buffer;
use crate::shard::param::{Param, storage_address};

/// The fraction of an activation that leads to no output: `part` of its `whole` elements.
#[derive(Clone, Copy)]
pub(crate) struct UnusedShare {
    part: usize,
    whole: usize,
}

/// For each activation among `nodes` that is used through narrower views, the share that is in none.
pub(crate) fn unused_shares(nodes: &[&Tensor]) -> Vec<UnusedShare> {
    let mut by_storage: HashMap<usize, Vec<&Tensor>> = HashMap::new();
    for node in nodes.iter().filter(|_| !ledger::is_kept()) {
        by_storage.entry(storage_address(node)).or_default().push(node);
    }
    // Weights are passed over, since one may be sliced on purpose, as a table of positions is.
    let activations =
        by_storage.values().filter(|views| !views.iter().any(|view| view.is_variable()));
    let unused = |views: &Vec<&Tensor>| {
        let views = || views.iter().filter(|view| !is_broadcast(view));
        let whole = views().map(|view| view.elem_count()).max()?;
        let narrower = views().filter(|view| view.elem_count() < whole);
        let used = covered(narrower.flat_map(|view| runs_of(view)).collect());
        (0 < used && used < whole).then(|| UnusedShare { part: whole - used, whole })
    };
    activations.filter_map(unused).collect()
}

fn is_broadcast(view: &Tensor) -> bool {
    view.dims().iter().zip(view.stride()).any(|(dim, stride)| *dim > 1 && *stride == 0)
}

/// Where a view lies in its storage.
fn runs_of(view: &Tensor) -> Vec<Range<usize>> {
    // In the storage's own order the runs are longest.
    let mut order = Vec::from_iter(0..view.rank());
    order.sort_by_key(|axis| std::cmp::Reverse(view.stride()[*axis]));
    let view = view.detach().permute(order).unwrap_or_else(|_| view.clone());
    match view.strided_blocks() {
        StridedBlocks::SingleBlock { start_offset, len } => {
            std::iter::once(start_offset..start_offset + len).collect()
        }
        StridedBlocks::UniformBlocks { start_offset, block_len, count, src_stride } => {
            let starts = (0..count).map(|at| start_offset + at * src_stride);
            starts.map(|start| start..start + block_len).collect()
        }
        StridedBlocks::MultipleBlocks { block_start_index, block_len } => {
            block_start_index.map(|start| start..start + block_len).collect()
        }
    }
}

/// How many elements are in any of the `runs`.
fn covered(mut runs: Vec<Range<usize>>) -> usize {
    runs.sort_unstable_by_key(|run| run.start);
    let add = |(count, end): (usize, usize), run: Range<usize>| {
        (count + run.end.saturating_sub(run.start.max(end)), end.max(run.end))
    };
    runs.into_iter().fold((0, 0), add).0
}

/// Whether a matrix's gradient is zero in one of the `unused` shares of its rows or, as it may be used
/// transposed, of its columns. This waits for a GPU.
pub(crate) fn has_unused_rows(param: &Param, unused: &[UnusedShare]) -> Result<bool> {
    let is_a_projection = param.unsharded.rank() == 2 && !param.is_embedding;
    let Some(sums) = param.gradient.as_ref().filter(|_| is_a_projection) else { return Ok(false) };
    let Some(sum) = sums.unsharded.take()? else { return Ok(false) };
    let gradient = sum.into_tensor(param.unsharded.shape());
    let sizes = gradient.to_device(&Device::Cpu)?.abs()?;
    sums.unsharded.add(Buffer::take_from(&gradient)?)?;
    for axis in 0..2 {
        let lines = sizes.sum(axis)?.to_vec1::<f32>()?;
        let zeros = lines.iter().filter(|size| **size == 0.).count();
        if unused.iter().any(|share| zeros * share.whole == share.part * lines.len()) {
            return Ok(true);
        }
    }
    Ok(false)
}
