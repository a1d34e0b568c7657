//! Where the elements of a weight live. All arithmetic on shards is here.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use candle_core::{Result, Shape, Tensor, TensorId};
use parking_lot::Mutex;

use super::{FileTensor, Region};
use crate::comm::{TransferOptions, Weight};
use crate::error::refuse;
use crate::memory::{Buffer, Float};
use crate::mesh::Mesh;
use crate::shard::config::Placement;

const MAX_BLOCK: usize = 1 << 20;

/// Which elements of one weight each rank holds.
#[derive(Debug)]
pub(crate) struct Layout {
    pub name: String,
    pub shape: Shape,
    /// The mesh's shard group holds one copy of the weight, and its replicas hold the same shards.
    pub mesh: Mesh,
    pub placement: Placement,
    /// The shape of a shard, which is padded with zeros to be the same on every rank.
    pub shard_shape: Shape,
    /// For experts that are split over ranks: along which dimension, and the layout of this rank's part.
    split: Option<(usize, Box<Layout>)>,
}

/// The layouts of the live shards. Optimizers know a shard only as a variable.
static LAYOUTS: LazyLock<Mutex<HashMap<TensorId, Arc<Layout>>>> = LazyLock::new(Mutex::default);

/// Keeps a shard's layout findable.
pub(crate) struct Listing(TensorId);

impl Drop for Listing {
    fn drop(&mut self) {
        // Dropped after the lock is released, since the last handle to a mesh waits for its queue.
        let layout = LAYOUTS.lock().remove(&self.0);
        drop(layout);
    }
}

impl Layout {
    pub(crate) fn new(
        name: &str,
        shape: &Shape,
        mesh: &Mesh,
        placement: Placement,
    ) -> Result<Self> {
        let (mut dims, shards) = (shape.dims().to_vec(), mesh.shard_group().size());
        match placement {
            Placement::Elements => dims = vec![shape.elem_count().div_ceil(shards)],
            Placement::Blocks(block @ 1..=MAX_BLOCK) => {
                // A lone shard is the weight itself, which has no padding.
                let block = if shards == 1 { 1 } else { block };
                dims = vec![shape.elem_count().div_ceil(shards).next_multiple_of(block)];
            }
            Placement::Blocks(block) => {
                refuse!(
                    "`{name}` cannot be cut into blocks of {block}; they have 1 to {MAX_BLOCK} elements"
                )
            }
            Placement::Dimension(dim) if dim < dims.len() => dims[dim] = dims[dim].div_ceil(shards),
            Placement::Dimension(dim) => {
                refuse!("`{name}` is {shape:?}, so it cannot be cut along dimension {dim}")
            }
            Placement::Replicated => {}
        }
        Ok(Self {
            name: name.into(),
            shape: shape.clone(),
            mesh: if placement == Placement::Replicated { mesh.replicated() } else { mesh.clone() },
            placement,
            shard_shape: dims.into(),
            split: None,
        })
    }

    /// The layout of a weight that is split along `dim` over the expert axis, into parts of shape `part`.
    pub(crate) fn of_experts(
        name: &str,
        part: &Shape,
        dim: usize,
        mesh: &Mesh,
        placement: Placement,
    ) -> Result<Self> {
        if let Placement::Dimension(_) = placement {
            refuse!(
                "`{name}` is split over the expert axis, so it cannot also have a Placement::Dimension"
            );
        }
        let (local, mut dims) =
            (Self::new(name, part, &mesh.of_own_experts(), placement)?, part.dims().to_vec());
        dims[dim] *= mesh.expert_group().size();
        Ok(Self {
            name: name.into(),
            shape: dims.into(),
            mesh: if placement == Placement::Replicated {
                mesh.of_whole_experts()
            } else {
                mesh.clone()
            },
            placement,
            shard_shape: local.shard_shape.clone(),
            split: Some((dim, local.into())),
        })
    }

    /// Whether each rank's shard is one run of the weight that starts at a multiple of `block` elements.
    pub fn has_whole_blocks(&self, block: usize) -> bool {
        let local = self.local();
        let is_cut_between =
            local.mesh.shard_group().size() == 1 || local.shard_len().is_multiple_of(block);
        let parts_fit = |dim| dim == 0 && local.shape.elem_count().is_multiple_of(block);
        is_cut_between
            && self.expert_dim().is_none_or(parts_fit)
            && !matches!(self.placement, Placement::Dimension(_))
    }

    /// The layout of a tensor that has a row of `width` for each `block` of this weight's elements, on the rank
    /// that has those. `None` if the shards cut through blocks.
    pub fn of_blocks(&self, block: usize, width: usize) -> Option<Self> {
        let local = self.split.as_ref().map(|(_, local)| local.of_blocks(block, width));
        self.has_whole_blocks(block).then(|| Self {
            name: self.name.clone(),
            shape: (self.shape.elem_count().div_ceil(block), width).into(),
            mesh: self.mesh.clone(),
            placement: Placement::Blocks(width),
            shard_shape: (self.shard_len().div_ceil(block) * width).into(),
            split: local.flatten().map(|local| (0, local.into())),
        })
    }

    /// The layout of what this rank's model holds: all of the weight, or its own experts.
    pub(crate) fn local(&self) -> &Self {
        self.split.as_ref().map_or(self, |(_, local)| local)
    }

    pub(crate) fn expert_dim(&self) -> Option<usize> {
        self.split.as_ref().map(|(dim, _)| *dim)
    }

    /// The layout of the weight that `shard` belongs to, if it is a live model's.
    pub fn of(shard: &Tensor) -> Option<Arc<Self>> {
        LAYOUTS.lock().get(&shard.id()).cloned()
    }

    pub(crate) fn list(self: &Arc<Self>, shard: &Tensor) -> Listing {
        LAYOUTS.lock().insert(shard.id(), self.clone());
        Listing(shard.id())
    }

    pub fn shard_len(&self) -> usize {
        self.shard_shape.elem_count()
    }

    /// Whether this rank's shard is the copy that counts, where each element must count once.
    pub fn is_first_replica(&self) -> bool {
        self.mesh.replicate_group().rank() == 0
    }

    /// The elements that one member of the shard group holds.
    pub fn region(&self, member: usize) -> Region {
        if let Some((dim, local)) = &self.split {
            let ([rows, size, inner], parts) = (self.around(*dim), self.mesh.expert_group().size());
            let (width, held) = (size / parts * inner, local.region(member / parts).held);
            return Region {
                start: member % parts * width,
                rows,
                width,
                stride: size * inner,
                pitch: width,
                held,
            };
        }
        let Placement::Dimension(dim) = self.placement else {
            let (len, held) = (self.shape.elem_count(), self.shard_len());
            let held = member * held..(member + 1) * held;
            return Region { start: 0, rows: 1, width: len, stride: len, pitch: len, held };
        };
        let ([rows, size, inner], part) = (self.around(dim), self.shard_shape.dims()[dim]);
        let [from, to] = [member, member + 1].map(|member| size.min(member * part) * inner);
        Region {
            start: from,
            rows,
            width: to - from,
            stride: size * inner,
            pitch: part * inner,
            held: 0..self.shard_len(),
        }
    }

    /// Whether every rank holds the same elements under both layouts.
    pub fn is_like(&self, other: &Self) -> bool {
        let ranks = |layout: &Self| {
            (
                layout.expert_dim(),
                [layout, layout.local()]
                    .map(|layout| layout.mesh.shard_group().members().ranks.clone()),
            )
        };
        (self.placement, &self.shard_shape, ranks(self))
            == (other.placement, &other.shard_shape, ranks(other))
    }

    pub fn own_region(&self) -> Region {
        self.region(self.mesh.shard_group().rank())
    }

    /// The tensors that a Hub checkpoint holds this weight as, in order.
    pub fn file_tensors(&self) -> Vec<FileTensor> {
        FileTensor::list(&self.name, &self.shape)
    }

    /// The whole of a weight or of its optimizer state, on the mesh's device, from what each member of
    /// the shard group passes.
    pub fn gather(&self, shard: &Tensor, float: Float) -> crate::error::Result<Tensor> {
        let weight = self.piece(
            shard.to_device(&self.mesh.all().device())?,
            float,
            TransferOptions::default(),
        );
        let joined =
            self.mesh.start_gather(&format!("`{}`", self.name), vec![weight])?.wait()?.pop();
        self.mesh.all().flush()?;
        let joined = joined.ok_or(candle_core::Error::UnwrapNone)?;
        Ok(self.whole_from(joined)?.into_tensor(&self.shape))
    }

    /// This rank's input to an all-gather. [`Self::whole_from`] turns the result into the weight.
    pub(crate) fn piece(
        &self,
        shard: Tensor,
        float: Float,
        transfer_options: TransferOptions,
    ) -> Weight {
        Weight { shard, len: self.joined_len(), float, code: None, transfer_options }
    }

    /// The length of the shards laid end to end, less any padding at the very end.
    pub(crate) fn joined_len(&self) -> usize {
        match self.interleaving().is_some() || self.split.is_some() {
            true => self.mesh.shard_group().size() * self.shard_len(),
            false => self.shape.elem_count(),
        }
    }

    /// Rebuilds the weight from its shards, which `joined` holds end to end.
    pub(crate) fn whole_from(&self, joined: Buffer) -> Result<Buffer> {
        if let Some((dim, local)) = &self.split {
            let ([rows, size, inner], parts) = (self.around(*dim), self.mesh.expert_group().size());
            let shards = self.mesh.shard_group().size() / parts;
            let by_part = joined
                .into_tensor((shards, parts, self.shard_len()))
                .transpose(0, 1)?
                .flatten_from(1)?;
            let unpadded = by_part.narrow(1, 0, local.shape.elem_count())?;
            return Buffer::take_from(
                &unpadded.reshape((parts, rows, size / parts * inner))?.transpose(0, 1)?,
            );
        }
        let Some(([rows, size, inner], part)) = self.interleaving() else { return Ok(joined) };
        let shards = self.mesh.shard_group().size();
        let by_row = joined.into_tensor((shards, rows, part * inner)).transpose(0, 1)?;
        let padded = by_row.reshape((rows, shards * part * inner))?;
        Buffer::take_from(&padded.narrow(1, 0, size * inner)?)
    }

    /// The shards of `whole` laid end to end. Padding at the very end may be left out.
    pub(crate) fn joined_from(&self, whole: Buffer) -> Result<Buffer> {
        let Some(([rows, size, inner], part)) = self.interleaving() else { return Ok(whole) };
        let shards = self.mesh.shard_group().size();
        let padded = whole.into_tensor((rows, size * inner)).pad_with_zeros(
            1,
            0,
            (shards * part - size) * inner,
        )?;
        Buffer::take_from(&padded.reshape((rows, shards, part * inner))?.transpose(0, 1)?)
    }

    /// `None` if shards are contiguous in the weight. Otherwise the sizes before, along and after the
    /// dimension that is cut, and a shard's size along it.
    fn interleaving(&self) -> Option<([usize; 3], usize)> {
        let Placement::Dimension(dim) = self.placement else { return None };
        let around = self.around(dim);
        (around[0] > 1 && self.mesh.shard_group().size() > 1 && self.shard_len() > 0)
            .then(|| (around, self.shard_shape.dims()[dim]))
    }

    /// How many elements lie before, along and after a dimension.
    fn around(&self, dim: usize) -> [usize; 3] {
        let dims = self.shape.dims();
        [dims[..dim].iter().product(), dims[dim], dims[dim + 1..].iter().product()]
    }
}
