//! What a library of GPU collectives, such as NCCL, must provide.

use crate::comm::backend::call::{Call, Members, Route};
use crate::error::Result;
use crate::memory::Float;

/// One collective on a GPU's memory, given by addresses.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) enum Transfer {
    /// Moves `len` bytes from each sender to each receiver of `route`. In an all-gather, `input` may be
    /// this member's part of `output`.
    Move {
        route: Route,
        len: usize,
        input: u64,
        output: u64,
    },
    /// `unsharded` has `len` elements for each member. This member's part becomes the sum of that part.
    ReduceScatter {
        float: Float,
        len: usize,
        unsharded: u64,
    },
    AllReduce {
        float: Float,
        len: usize,
        values: u64,
    },
    /// A send, which needs a `Receive` of as many bytes on member `to`. That may be this member.
    Send {
        to: usize,
        len: usize,
        input: u64,
    },
    Receive {
        from: usize,
        len: usize,
        output: u64,
    },
}

impl Transfer {
    pub fn bytes_sent(&self, members: &Members) -> usize {
        let peers = members.size() - 1;
        match *self {
            Self::Move { len, .. } => peers * len,
            Self::ReduceScatter { float, len, .. } => peers * len * float.size(),
            Self::AllReduce { float, len, .. } => {
                2 * peers * len.div_ceil(members.size()) * float.size()
            }
            Self::Send { to, len, .. } if to != members.me => len,
            Self::Send { .. } | Self::Receive { .. } => 0,
        }
    }
}

/// A GPU rank's two paths to the other ranks: one between their hosts, and one between their side streams.
pub(crate) trait DeviceBackend: Send {
    /// Fails unless every member is at this call, and returns the bytes that each has passed. It does not
    /// touch the GPU. A collective library would hang if they disagreed, or mix up their data.
    fn agree(&mut self, call: &Call, own: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Queues `transfers` as one group. When the abort signal is raised, what is queued must end soon.
    ///
    /// # Safety
    /// The transfers' memory must stay allocated, and otherwise unused, until the side stream has run them.
    unsafe fn queue(&mut self, call: &Call, transfers: Vec<Transfer>) -> Result<()>;
}
