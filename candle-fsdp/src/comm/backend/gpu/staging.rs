//! The host memory that offloaded shards and their gradients pass through.

use std::cmp::Reverse;

use candle_fsdp_kernels::gpu::HostMemory;

#[derive(Default)]
pub(crate) struct Staging(Vec<HostMemory>);

impl Staging {
    /// Lends a block to each of `users`, in descending order of `size`. So the memory grows only to about
    /// the size of the largest unit, and the same users get the same blocks again.
    pub fn lend<T>(
        &mut self,
        mut users: Vec<T>,
        size: impl Fn(&T) -> usize,
    ) -> Vec<(T, &mut HostMemory)> {
        users.sort_by_key(|user| Reverse(size(user)));
        self.0.resize_with(self.0.len().max(users.len()), HostMemory::default);
        users.into_iter().zip(&mut self.0).collect()
    }
}
