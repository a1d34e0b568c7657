//! Noticing a gradient that is cut behind a fused projection, such as a softmax behind one for q, k and v.
//!
//! The weight still gets a gradient, but some of its rows get none. Rows of zeros alone prove nothing, as
//! a gate that starts at zero gives them too. So the graph must also leave out the same share of a tensor.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{Device, Result, StridedBlocks, Tensor};
use candle_fsdp_kernels::memory::ledger;

use super::engine::Engine;
use super::param::storage_address;

/// A fraction, as its two counts.
#[derive(Clone, Copy)]
pub(super) struct Share {
    part: usize,
    whole: usize,
}

/// For each activation among `nodes` that is used through narrower views, the share that is in none.
pub(super) fn unused_shares(nodes: &[&Tensor]) -> Vec<Share> {
    let mut by_storage: HashMap<usize, Vec<&Tensor>> = HashMap::new();
    for node in nodes.iter().filter(|_| !ledger::is_kept()) {
        by_storage.entry(storage_address(node)).or_default().push(node);
    }
    // A weight is sliced on purpose, as a table of positions is.
    let activations =
        by_storage.values().filter(|views| !views.iter().any(|view| view.is_variable()));
    let unused = |views: &Vec<&Tensor>| {
        let views = || views.iter().filter(|view| !is_broadcast(view));
        let whole = views().map(|view| view.elem_count()).max()?;
        let narrower = views().filter(|view| view.elem_count() < whole);
        let used = covered(narrower.flat_map(|view| runs_of(view)).collect());
        (0 < used && used < whole).then(|| Share { part: whole - used, whole })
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

impl Engine {
    /// Notes the matrices of `unit` whose gradients are zero in one of the `unused` shares of their rows, or
    /// of their columns for one that is used transposed. It waits for a GPU, but only if there is a share.
    pub fn note_rows_left_out(&self, unit: usize, unused: &[Share]) -> Result<()> {
        for &at in self.units[unit].subtree.iter().filter(|_| !unused.is_empty()) {
            let param = &self.params[at];
            let sums =
                param.gradient.as_ref().filter(|_| param.whole.rank() == 2 && !param.is_embedding);
            let Some(sums) = sums else { continue };
            let Some(sum) = sums.whole.take()? else { continue };
            let gradient = sum.into_tensor(param.whole.shape());
            let sizes = gradient.to_device(&Device::Cpu)?.abs()?;
            sums.whole.add(crate::memory::Buffer::take_from(&gradient)?)?;
            for axis in 0..2 {
                let lines = sizes.sum(axis)?.to_vec1::<f32>()?;
                let zeros = lines.iter().filter(|size| **size == 0.).count();
                if unused.iter().any(|share| zeros * share.whole == share.part * lines.len()) {
                    self.usage.lock().note_rows_left_out(at);
                }
            }
        }
        Ok(())
    }
}
