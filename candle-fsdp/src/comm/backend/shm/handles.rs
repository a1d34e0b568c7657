//! The file descriptors that make a rank part of a job.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::segment::segment_len;
use crate::error::{Error, Result};

pub(crate) struct SegmentHandles {
    pub rank: usize,
    /// The shared memory. It has no name, so only a rank that was given it can map it, it does not count
    /// against `/dev/shm`, and the kernel frees it with the last rank, however that ends.
    pub(super) memory: OwnedFd,
    /// The read end of a pipe for each rank. Nothing is written: a pipe closes when its rank ends.
    pub(super) pipes: Vec<OwnedFd>,
    pub(super) own_pipe: OwnedFd,
}

impl SegmentHandles {
    /// Rank 0's handles, and the write ends of the other ranks' pipes.
    pub(super) fn for_first(size: usize) -> std::io::Result<(Self, Vec<OwnedFd>)> {
        let memory = memfd_create("candle-fsdp", MemfdFlags::CLOEXEC)?;
        ftruncate(&memory, segment_len(size) as u64)?;
        let pipe =
            |_| std::io::pipe().map(|(read, write)| (OwnedFd::from(read), OwnedFd::from(write)));
        let (pipes, mut write_ends): (_, Vec<_>) =
            (0..size).map(pipe).collect::<std::io::Result<_>>()?;
        Ok((Self { rank: 0, memory, pipes, own_pipe: write_ends.remove(0) }, write_ends))
    }

    /// The handles of each of `size` ranks that are threads of this process.
    pub fn for_all(size: usize) -> Result<Vec<Self>> {
        let make = || {
            let (first, write_ends) = Self::for_first(size)?;
            let mut all = vec![first];
            for own_pipe in write_ends {
                let pipes =
                    all[0].pipes.iter().map(OwnedFd::try_clone).collect::<std::io::Result<_>>()?;
                all.push(Self {
                    rank: all.len(),
                    memory: all[0].memory.try_clone()?,
                    pipes,
                    own_pipe,
                });
            }
            Ok(all)
        };
        make().map_err(Error::io("shared memory"))
    }

    pub fn size(&self) -> usize {
        self.pipes.len()
    }
}

/// Whether the rank at the other end has ended.
pub(super) fn is_closed(pipe: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&Timespec::default()))
        .is_ok_and(|ready| ready > 0)
}
