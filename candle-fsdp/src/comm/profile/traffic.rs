//! Counts of what a rank has sent.

use std::ops::{Add, Sub};

/// A kind of collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Of weights, or of a tensor.
    AllGather,
    /// Of gradients within a shard group, or of a tensor.
    ReduceScatter,
    /// Of gradients between replicas, or of a tensor.
    AllReduce,
    /// Of rows, such as tokens on their way to experts.
    AllToAll,
    /// From one rank, as in loading. A scatter is one too.
    Broadcast,
    /// Barriers, and the small messages that keep ranks in step.
    Control,
}

const KINDS: usize = Collective::Control as usize + 1;

/// How much of some traffic there was.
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
    /// In collectives of one kind.
    pub fn of(&self, kind: Collective) -> Sent {
        self.0[kind as usize]
    }

    /// In collectives of every kind.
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
