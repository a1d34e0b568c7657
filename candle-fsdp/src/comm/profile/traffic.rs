//! Counts of what a rank has sent.

use std::ops::{Add, Sub};

/// A kind of collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// An all-gather of weights, or of a tensor.
    AllGather,
    /// A reduce-scatter of gradients within a shard group, or of a tensor.
    ReduceScatter,
    /// An all-reduce of gradients between replicas, or of a tensor.
    AllReduce,
    /// An all-to-all of rows, such as tokens on their way to experts.
    AllToAll,
    /// A broadcast or a scatter from one rank, as in loading.
    Broadcast,
    /// Barriers, and the small messages that keep ranks in step.
    Control,
}

const KINDS: usize = Collective::Control as usize + 1;

/// An amount of traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sent {
    /// Collectives that this rank took part in.
    pub calls: u64,
    /// Bytes of data for other ranks, counted once for each that gets them.
    pub bytes: u64,
}

/// What a rank has sent, from [`Group::traffic`](crate::Group::traffic). Subtract an earlier one for
/// what was sent in between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic([Sent; KINDS]);

impl Traffic {
    /// What was sent in collectives of one kind.
    pub fn of(&self, kind: Collective) -> Sent {
        self.0[kind as usize]
    }

    /// What was sent in collectives of every kind.
    pub fn total(&self) -> Sent {
        self.0.into_iter().fold(Sent::default(), |sum, sent| sum.zip(sent, u64::add))
    }

    pub(crate) fn count(&mut self, kind: Collective, bytes: usize) {
        self.0[kind as usize] = self.of(kind).zip(Sent { calls: 1, bytes: bytes as u64 }, u64::add);
    }
}

impl Sent {
    fn zip(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self { calls: join(self.calls, other.calls), bytes: join(self.bytes, other.bytes) }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind].zip(other.0[kind], u64::add)))
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind].zip(earlier.0[kind], u64::saturating_sub)))
    }
}
