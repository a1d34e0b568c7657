//! The shared memory itself, and the rule that says who may touch a slot.
//!
//! A slot belongs to its rank until that rank marks it unread for some readers. From then on it is
//! only read, and by those, until the last of them clears its mark.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use rustix::thread::futex;

use crate::comm::backend::abort::AbortSignal;
use crate::comm::env::MAX_RANKS;

const SLOTS: usize = 8;
/// A chunk this small is still in a cache when it is read.
pub(super) const SLOT_LEN: usize = 256 << 10;

/// The start of the segment. Every field is an atomic for which zero is the right initial value.
#[repr(C, align(4096))]
struct Header {
    /// One more than the first rank to fail; `failure_ready` is set once its `cause` is written.
    failed: AtomicU32,
    failure_ready: AtomicU32,
    reported: AtomicU32,
    cause: Text<8000>,
    ranks: [Mailbox; MAX_RANKS],
}

#[repr(C, align(64))]
struct Mailbox {
    /// A futex that counts the events that this mailbox's rank may be waiting for.
    doorbell: AtomicU32,
    sleeping: AtomicU32,
    slots: [Envelope; SLOTS],
}

#[repr(C, align(64))]
struct Envelope {
    signature: AtomicU64,
    /// For each reader, the number of this message among the sender's messages to it, from 1. It is 0 if
    /// the reader has no claim on the slot.
    unread: [AtomicU64; MAX_RANKS],
    description: Text<240>,
}

#[repr(C)]
struct Text<const N: usize> {
    len: AtomicU32,
    bytes: [AtomicU8; N],
}

impl<const N: usize> Text<N> {
    fn set(&self, text: &str) {
        self.bytes.iter().zip(text.bytes()).for_each(|(place, byte)| place.store(byte, Relaxed));
        self.len.store(text.len().min(N) as u32, Relaxed);
    }

    fn get(&self) -> String {
        let bytes = self.bytes.iter().take(self.len.load(Relaxed) as usize);
        String::from_utf8_lossy(&bytes.map(|byte| byte.load(Relaxed)).collect::<Vec<_>>()).into()
    }
}

pub(super) fn segment_len(ranks: usize) -> usize {
    size_of::<Header>() + ranks * SLOTS * SLOT_LEN
}

struct Segment {
    map: MmapRaw,
    rank: usize,
    size: usize,
}

impl Segment {
    fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned and longer than a header, which holds only atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    fn slot(&self, rank: usize, slot: usize) -> *mut [u8] {
        assert!(rank < self.size && slot < SLOTS);
        let start = self
            .map
            .as_mut_ptr()
            .wrapping_add(size_of::<Header>() + (rank * SLOTS + slot) * SLOT_LEN);
        std::ptr::slice_from_raw_parts_mut(start, SLOT_LEN)
    }

    fn ring(&self, rank: usize) {
        let mailbox = &self.header().ranks[rank];
        mailbox.doorbell.fetch_add(1, SeqCst);
        if mailbox.sleeping.load(SeqCst) != 0 {
            let _ = futex::wake(&mailbox.doorbell, futex::Flags::empty(), 1);
        }
    }
}

impl AbortSignal for Segment {
    fn raise(&self, cause: &str) {
        let header = self.header();
        if header.failed.compare_exchange(0, self.rank as u32 + 1, SeqCst, SeqCst).is_ok() {
            header.cause.set(cause);
            header.failure_ready.store(1, Release);
            (0..self.size).for_each(|rank| self.ring(rank));
        }
    }

    fn raised(&self) -> Option<(usize, String)> {
        let header = self.header();
        let rank = header.failed.load(SeqCst).checked_sub(1)?;
        // The wait is bounded, because that rank may be killed while it writes the cause.
        for _ in (0..1000).take_while(|_| header.failure_ready.load(Acquire) == 0) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Some((rank as usize, header.cause.get()))
    }

    fn claim_report(&self) -> bool {
        self.header().reported.swap(1, SeqCst) == 0
    }
}

/// One rank's access to the slots. Each rank has exactly one port.
pub(super) struct Port {
    segment: Arc<Segment>,
    next_slot: usize,
    sent: Vec<u64>,
    received: Vec<Cell<u64>>,
}

/// A slot that this rank has a claim on.
pub(super) struct Message<'a> {
    port: &'a Port,
    sender: usize,
    slot: usize,
}

impl Port {
    pub fn map(memory: &OwnedFd, rank: usize, size: usize) -> std::io::Result<Self> {
        let map = MmapOptions::new().map_raw(memory)?;
        if map.len() != segment_len(size) {
            return Err(std::io::Error::other("rank 0 runs another version of candle-fsdp"));
        }
        let segment = Arc::new(Segment { map, rank, size });
        Ok(Self { segment, next_slot: 0, sent: vec![0; size], received: vec![Cell::new(0); size] })
    }

    pub fn abort_signal(&self) -> Arc<dyn AbortSignal> {
        self.segment.clone()
    }

    fn mailbox(&self) -> &Mailbox {
        &self.segment.header().ranks[self.segment.rank]
    }

    /// Read this before looking for work, and pass it to `sleep`: no event between the two is lost.
    pub fn doorbell(&self) -> u32 {
        self.mailbox().doorbell.load(SeqCst)
    }

    /// Sleeps until the doorbell rings or `at_most` passes. Returns whether it has rung since it read
    /// `rung`.
    pub fn sleep(&self, rung: u32, at_most: Duration) -> bool {
        let mailbox = self.mailbox();
        mailbox.sleeping.store(1, SeqCst);
        let _ = futex::wait(
            &mailbox.doorbell,
            futex::Flags::empty(),
            rung,
            at_most.try_into().ok().as_ref(),
        );
        mailbox.sleeping.store(0, SeqCst);
        self.doorbell() != rung
    }

    /// Fills the next slot and hands it to `readers`; or returns the ranks that still hold it.
    pub fn post(
        &mut self,
        readers: impl Iterator<Item = usize>,
        signature: u64,
        description: &str,
        fill: impl FnOnce(&mut [u8]),
    ) -> Vec<usize> {
        let segment = &*self.segment;
        let envelope = &segment.header().ranks[segment.rank].slots[self.next_slot];
        let holders: Vec<usize> =
            (0..segment.size).filter(|rank| envelope.unread[*rank].load(Acquire) != 0).collect();
        if holders.is_empty() {
            // SAFETY: the slot is this rank's and no reader has a claim on it.
            fill(unsafe { &mut *segment.slot(segment.rank, self.next_slot) });
            envelope.signature.store(signature, Relaxed);
            envelope.description.set(description);
            for reader in readers {
                self.sent[reader] += 1;
                envelope.unread[reader].store(self.sent[reader], Release);
                segment.ring(reader);
            }
            self.next_slot = (self.next_slot + 1) % SLOTS;
        }
        holders
    }

    /// The next message from `sender`, if it has come. Callers hold at most one from each sender.
    pub fn peek(&self, sender: usize) -> Option<Message<'_>> {
        let number = self.received[sender].get() + 1;
        let is_next =
            |envelope: &Envelope| envelope.unread[self.segment.rank].load(Acquire) == number;
        let slot = self.segment.header().ranks[sender].slots.iter().position(is_next)?;
        Some(Message { port: self, sender, slot })
    }
}

impl Message<'_> {
    fn envelope(&self) -> &Envelope {
        &self.port.segment.header().ranks[self.sender].slots[self.slot]
    }

    pub fn signature(&self) -> u64 {
        self.envelope().signature.load(Relaxed)
    }

    pub fn description(&self) -> String {
        self.envelope().description.get()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the sender does not write the slot until `release`, which ends this borrow.
        unsafe { &*self.port.segment.slot(self.sender, self.slot) }
    }

    pub fn release(self) {
        self.port.received[self.sender].update(|count| count + 1);
        self.envelope().unread[self.port.segment.rank].store(0, Release);
        self.port.segment.ring(self.sender);
    }
}
