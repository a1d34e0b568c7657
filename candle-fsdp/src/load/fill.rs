//! Filling shards from a stored tensor, a few megabytes at a time.

use std::ops::Range;

use candle_core::{Device, Tensor};
use candle_fsdp_kernels::Code;

use super::stored::StoredTensor;
use crate::error::Result;
use crate::shard::Layout;

/// Elements that rank 0 reads at a time, for all ranks together.
const CHUNK: usize = 1 << 20;

impl StoredTensor<'_> {
    /// Gives `write` this rank's shard, padding included, as flat CPU tensors of the stored dtype, each
    /// with its offset. Every rank of the layout's mesh must call it. An error ends the job.
    ///
    /// With a `shared_disk`, every rank can open the files that rank 0 found, and reads for itself.
    pub fn fill(
        self,
        layout: &Layout,
        shared_disk: bool,
        mut write: impl FnMut(usize, &Tensor) -> candle_core::Result<()>,
    ) -> Result<()> {
        let (shards, all) = (layout.mesh.shard_group(), layout.mesh.all());
        let members = match (shared_disk, all.rank()) {
            (true, _) => shards.rank()..shards.rank() + 1,
            (false, 0) => 0..shards.size(),
            (false, _) => 0..0,
        };
        // A weight that is held as codes is rounded a block at a time.
        let step = CHUNK.div_ceil(shards.size()).next_multiple_of(Code::BLOCK);
        let fill_from = |start: usize| {
            let within = start..layout.shard_len().min(start + step);
            let mut bytes = self.read_shards(layout, members.clone(), within.clone())?;
            if !shared_disk {
                bytes =
                    self.distribute(layout, within.len() * self.dtype.size_in_bytes(), bytes)?;
            }
            Ok(write(
                start,
                &Tensor::from_raw_buffer(&bytes, self.dtype, &[within.len()], &Device::Cpu)?,
            )?)
        };
        (0..layout.shard_len())
            .step_by(step)
            .try_for_each(fill_from)
            .inspect_err(|error| all.abort(error))
    }

    /// Reads the elements `within` of each member's shard, one member after the other.
    fn read_shards(
        &self,
        layout: &Layout,
        members: Range<usize>,
        within: Range<usize>,
    ) -> Result<Vec<u8>> {
        let mut bytes = vec![0; members.len() * within.len() * self.dtype.size_in_bytes()];
        let runs = members.enumerate().flat_map(|(nth, member)| {
            let start = nth * within.len();
            layout
                .region(member)
                .part(within.clone())
                .runs()
                .map(move |(at, run)| (start + at, run))
        });
        self.read_runs(runs.collect(), &mut bytes).map(|()| bytes)
    }

    /// Rank 0 scatters `bytes` over the first replica's ranks, and each of those passes its part on
    /// to the other replicas.
    fn distribute(&self, layout: &Layout, len: usize, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let (name, shards, replicas) =
            (&self.name, layout.mesh.shard_group(), layout.mesh.replicate_group());
        if replicas.rank() == 0 && shards.size() > 1 {
            bytes =
                shards.receive_from_first(format!("the loading of `{name}`"), true, len, bytes)?;
        }
        if replicas.size() > 1 {
            let what = format!("the copying of `{name}` to replicas");
            bytes = replicas.receive_from_first(what, false, len, bytes)?;
        }
        Ok(bytes)
    }
}
