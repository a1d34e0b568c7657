//! Collectives on sharded tensors. Many tensors travel in one call, cast on the way, straight from
//! and into their own memory.

use std::ops::Range;

use candle_fsdp_kernels::cpu::{Target, Values, ValuesMut, sum_in_order};

use super::link::Link;
use crate::comm::backend::{ALIGNMENT, Call, Members, Payload};
use crate::error::Result;
use crate::memory::{Buffer, Float, Place, dtype_of};

/// How `len` elements are cut into equal shards, the last of which are padded with zeros.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sharding {
    pub len: usize,
    pub shard_len: usize,
}

impl Sharding {
    pub fn new(len: usize, shards: usize) -> Self {
        Self { len, shard_len: len.div_ceil(shards) }
    }

    /// Where elements `within` of a shard lie in the unsharded tensor. Padding is left out.
    pub fn place(self, shard: usize, within: Range<usize>) -> Range<usize> {
        let at = |offset: usize| self.len.min(shard * self.shard_len + offset);
        at(within.start)..at(within.end)
    }
}

/// This rank's shard of a tensor of `len` elements, to be gathered as `float`.
pub(crate) struct Piece<'a> {
    pub shard: Values<'a>,
    pub len: usize,
    pub float: Float,
}

/// This rank's term of a sum, and where its shard of the sum goes. A short term ends in zeros.
pub(crate) struct Summand<'a> {
    pub unsharded: Values<'a>,
    pub shard: Target<'a>,
}

/// Where each tensor's shard lies in a stream.
struct Stream {
    parts: Vec<(Range<usize>, Float)>,
}

impl Stream {
    fn new(shards: impl Iterator<Item = (usize, Float)>) -> Self {
        let mut end: usize = 0;
        let place = |(len, float): (usize, Float)| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + len * float.size();
            (start..end, float)
        };
        Self { parts: shards.map(place).collect() }
    }

    fn call<'a>(&self, members: &'a Members, what: String, per_receiver: bool) -> Call<'a> {
        let len = self.parts.last().map_or(0, |(bytes, _)| bytes.end);
        let description = format!("{what} ({len} bytes a rank)");
        Call { per_receiver, ..Call::new(members, description, len) }
    }

    /// For each tensor that has some of `chunk`: its index, which elements of its shard those are,
    /// and where they lie in the chunk.
    fn overlaps(
        &self,
        chunk: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        self.parts.iter().enumerate().filter_map(move |(index, (bytes, float))| {
            let (start, end) = (bytes.start.max(chunk.start), bytes.end.min(chunk.end));
            let element = |byte: usize| (byte - bytes.start) / float.size();
            (start < end).then(|| {
                (index, element(start)..element(end), start - chunk.start..end - chunk.start)
            })
        })
    }
}

impl Link {
    /// All-gathers each piece, and returns the unsharded tensors.
    pub fn gather(
        &mut self,
        members: &Members,
        name: &str,
        pieces: &[Piece],
    ) -> Result<Vec<Buffer>> {
        let stream = Stream::new(pieces.iter().map(|piece| (piece.shard.len(), piece.float)));
        let call = stream.call(members, format!("the all-gather of {name}"), false);
        let tensors =
            pieces.iter().map(|piece| Buffer::unfilled(&Place::Cpu, piece.float, piece.len));
        let mut tensors = tensors.collect::<candle_core::Result<Vec<_>>>()?;
        self.exchange(
            &call,
            &mut Gather { me: members.me, stream, pieces, tensors: targets(&mut tensors)? },
        )?;
        Ok(tensors)
    }

    /// Writes `factor` times the sum over members, taken in f32 and in rank order.
    pub fn reduce_scatter(
        &mut self,
        members: &Members,
        name: &str,
        reduce_dtype: Float,
        factor: f32,
        summands: &mut [Summand],
    ) -> Result<()> {
        let stream =
            Stream::new(summands.iter().map(|summand| (summand.shard.len(), reduce_dtype)));
        let what = format!("the reduce-scatter of {name} in {}", dtype_of(reduce_dtype).as_str());
        let call = stream.call(members, what, true);
        self.exchange(&call, &mut Reduce { me: members.me, stream, reduce_dtype, factor, summands })
    }

    /// The sum of each tensor over members. Each element is summed on one rank, so all agree exactly.
    pub fn all_reduce(
        &mut self,
        members: &Members,
        name: &str,
        reduce_dtype: Float,
        terms: &[Values],
    ) -> Result<Vec<Buffer>> {
        let shard_len = |term: &Values| Sharding::new(term.len(), members.size()).shard_len;
        let mut shards: Vec<Vec<f32>> =
            terms.iter().map(|term| bytemuck::zeroed_vec(shard_len(term))).collect();
        let mut summands: Vec<Summand> = terms
            .iter()
            .zip(&mut shards)
            .map(|(&unsharded, shard)| Summand { unsharded, shard: Target::set(shard) })
            .collect();
        self.reduce_scatter(members, name, reduce_dtype, 1., &mut summands)?;
        let pieces: Vec<Piece> = terms
            .iter()
            .zip(&shards)
            .map(|(term, shard)| Piece {
                shard: Values::F32(shard),
                len: term.len(),
                float: reduce_dtype,
            })
            .collect();
        self.gather(members, name, &pieces)
    }
}

fn targets(buffers: &mut [Buffer]) -> candle_core::Result<Vec<Target<'_>>> {
    buffers.iter_mut().map(|buffer| buffer.output(false).on_cpu()).collect()
}

fn overwriting(float: Float, bytes: &mut [u8]) -> Target<'_> {
    Target::new(ValuesMut::from_bytes(float, bytes), false)
}

struct Gather<'a> {
    me: usize,
    stream: Stream,
    pieces: &'a [Piece<'a>],
    tensors: Vec<Target<'a>>,
}

impl Payload for Gather<'_> {
    fn write(&mut self, _: usize, start: usize, out: &mut [u8]) {
        for (index, elements, bytes) in self.stream.overlaps(start..start + out.len()) {
            let piece = &self.pieces[index];
            overwriting(piece.float, &mut out[bytes]).copy_from(piece.shard.slice(elements));
        }
    }

    fn read(&mut self, range: Range<usize>, streams: &[&[u8]]) {
        for (index, elements, bytes) in self.stream.overlaps(range) {
            let (piece, unsharded) = (&self.pieces[index], &mut self.tensors[index]);
            let sharding = Sharding { len: piece.len, shard_len: piece.shard.len() };
            for (member, stream) in streams.iter().enumerate() {
                let source = match member == self.me {
                    true => piece.shard.slice(elements.clone()),
                    false => Values::from_bytes(piece.float, &stream[bytes.clone()]),
                };
                let place = sharding.place(member, elements.clone());
                unsharded.slice(place.clone()).stream_from(source.slice(0..place.len()));
            }
        }
    }
}

struct Reduce<'a, 'b> {
    me: usize,
    stream: Stream,
    reduce_dtype: Float,
    factor: f32,
    summands: &'a mut [Summand<'b>],
}

impl<'a> Summand<'a> {
    fn term_for(&self, member: usize, elements: Range<usize>) -> Values<'a> {
        let sharding = Sharding { len: self.unsharded.len(), shard_len: self.shard.len() };
        self.unsharded.slice(sharding.place(member, elements))
    }
}

impl Payload for Reduce<'_, '_> {
    fn write(&mut self, to: usize, start: usize, out: &mut [u8]) {
        for (index, elements, bytes) in self.stream.overlaps(start..start + out.len()) {
            let term = self.summands[index].term_for(to, elements);
            let (values, padding) = out[bytes].split_at_mut(term.len() * self.reduce_dtype.size());
            overwriting(self.reduce_dtype, values).copy_from(term);
            padding.fill(0);
        }
    }

    fn read(&mut self, range: Range<usize>, streams: &[&[u8]]) {
        for (index, elements, bytes) in self.stream.overlaps(range) {
            let summand = &mut self.summands[index];
            let own = summand.term_for(self.me, elements.clone());
            let terms: Vec<Values> = (0..streams.len())
                .map(|member| {
                    if member == self.me {
                        own
                    } else {
                        Values::from_bytes(self.reduce_dtype, &streams[member][bytes.clone()])
                    }
                })
                .collect();
            sum_in_order(&terms, self.factor, summand.shard.slice(elements));
        }
    }
}
