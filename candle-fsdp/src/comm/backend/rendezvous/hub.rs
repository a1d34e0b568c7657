//! Small all-gathers over the connections to rank 0, which pairs up the calls of every group.
//!
//! A rank makes one call at a time, so rank 0 sees at once when two ranks wait for each other in different
//! calls.

use std::collections::HashMap;
use std::sync::Arc;

use crate::comm::backend::call::{Call, Header};

/// The first byte of each kind of message. The abort signal's notes, on the same connections, have others.
pub(super) const CALL: u8 = b'C';
pub(super) const GATHERED: u8 = b'G';
pub(super) const MISMATCH: u8 = b'M';

/// A rank at a call.
pub(super) struct Arrival {
    header: Header,
    ranks: Vec<u32>,
    bytes: Vec<u8>,
}

pub(super) enum Answer {
    /// The bytes of each member.
    Gathered(Vec<Vec<u8>>),
    /// The rank that is at another call, and that call.
    Mismatch(usize, Box<Header>),
}

/// The call that each rank is waiting in.
#[derive(Default)]
pub(super) struct Hub(HashMap<usize, Arrival>);

impl Arrival {
    pub fn encode(call: &Call, bytes: &[u8]) -> Vec<u8> {
        let ranks = Vec::from_iter(call.members.ranks.iter().map(|rank| *rank as u32));
        join(CALL, [&call.header(), bytemuck::cast_slice(&ranks), bytes])
    }

    pub fn decode(message: &[u8]) -> Option<Self> {
        let [header, ranks, bytes] = split(message)?[..] else { return None };
        let ranks = bytemuck::pod_collect_to_vec(ranks);
        Some(Self { header: header.try_into().ok()?, ranks, bytes: bytes.into() })
    }

    /// The signature of the call, which covers its members too.
    fn signature(&self) -> &[u8] {
        &self.header[..size_of::<u64>()]
    }
}

impl Answer {
    pub fn decode(message: &[u8]) -> Option<Self> {
        let parts = split(message)?;
        let (numbers, rest) = parts.split_first()?;
        let numbers: Vec<u32> = bytemuck::pod_collect_to_vec(numbers);
        if message[0] == MISMATCH {
            let header = Box::new((*rest.first()?).try_into().ok()?);
            return Some(Self::Mismatch(*numbers.first()? as usize, header));
        }
        let all = numbers.iter().map(|at| Some(rest.get(*at as usize)?.to_vec()));
        all.collect::<Option<_>>().map(Self::Gathered)
    }
}

impl Hub {
    /// Returns the answers that are now due, each with its rank.
    pub fn arrive(&mut self, rank: usize, arrival: Arrival) -> Vec<(usize, Arc<[u8]>)> {
        let mut present = 1;
        for &peer in &arrival.ranks {
            match self.0.get(&(peer as usize)) {
                Some(other) if other.signature() == arrival.signature() => present += 1,
                Some(other) if other.ranks.contains(&(rank as u32)) => {
                    let tell = |of: u32, header: &Header| {
                        join(MISMATCH, [&of.to_ne_bytes()[..], header]).into()
                    };
                    return vec![
                        (rank, tell(peer, &other.header)),
                        (peer as usize, tell(rank as u32, &arrival.header)),
                    ];
                }
                // That peer may be busy in a group that this rank is not in.
                _ => {}
            }
        }
        let ranks = (present == arrival.ranks.len()).then(|| arrival.ranks.clone());
        self.0.insert(rank, arrival);
        let Some(ranks) = ranks else { return Vec::new() };

        // Members mostly send the same bytes, so each distinct message goes back once, with its number.
        let arrivals =
            Vec::from_iter(ranks.iter().filter_map(|rank| self.0.remove(&(*rank as usize))));
        let (mut numbers, mut distinct, mut seen) = (Vec::new(), Vec::new(), HashMap::new());
        for Arrival { bytes, .. } in &arrivals {
            numbers.push(*seen.entry(bytes).or_insert_with(|| {
                distinct.push(&bytes[..]);
                distinct.len() as u32 - 1
            }));
        }
        let answer: Arc<[u8]> =
            join(GATHERED, [bytemuck::cast_slice(&numbers)].into_iter().chain(distinct)).into();
        ranks.iter().map(|rank| (*rank as usize, answer.clone())).collect()
    }
}

/// A message is its kind, and then each part behind its length.
fn join<'a>(kind: u8, parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut message = vec![kind];
    for part in parts {
        message.extend((part.len() as u32).to_le_bytes());
        message.extend(part);
    }
    message
}

fn split(message: &[u8]) -> Option<Vec<&[u8]>> {
    let (mut rest, mut parts) = (message.get(1..)?, Vec::new());
    while let Some((len, after)) = rest.split_first_chunk() {
        let part;
        (part, rest) = after.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        parts.push(part);
    }
    Some(parts)
}
