//! The all-to-all between a rank's own tokens of all heads, and all tokens of its own heads.

use std::ops::Range;

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Strided};

use crate::comm::{Group, Routes};
use crate::memory::{Buffer, Float, read};

/// How one tensor of `[batch, tokens, heads, head size]` moves. Each direction is the other's backward.
#[derive(Clone)]
pub(crate) struct Regroup {
    pub group: Group,
    pub name: &'static str,
    pub batch: usize,
    /// How many tokens of a sample each member has.
    pub tokens: Vec<usize>,
    pub heads: usize,
    pub head_size: usize,
    /// For each member, the runs of heads that it takes. A head may be taken more than once.
    pub taken: Vec<Vec<Range<usize>>>,
}

/// One strided copy between a tensor and the bytes that travel.
struct Piece {
    runs: Strided,
    /// Where the runs start in the tensor, and in what travels.
    starts: [usize; 2],
}

impl Regroup {
    pub fn heads_of(&self, member: usize) -> usize {
        self.taken[member].iter().map(Range::len).sum()
    }

    /// The shape of this rank's own tokens of all heads.
    pub fn by_token(&self) -> [usize; 4] {
        [self.batch, self.tokens[self.group.rank()], self.heads, self.head_size]
    }

    /// The shape of all tokens of this rank's own heads.
    pub fn by_head(&self) -> [usize; 4] {
        [self.batch, self.tokens.iter().sum(), self.heads_of(self.group.rank()), self.head_size]
    }

    /// From [`Self::by_token`] to [`Self::by_head`].
    pub fn to_heads(&self, x: Tensor) -> Result<Buffer> {
        let routes = self.routes();
        let len = routes.sent().iter().sum::<usize>() * self.head_size;
        let sent = pack(&x, self.pieces_by_token(), len)?;
        drop(x);
        let arrived = self.send(&routes, sent)?;
        // The members' tokens of a single sample arrive in their order.
        if self.batch == 1 {
            return Ok(arrived);
        }
        let mut out = Buffer::unfilled(arrived.place(), arrived.float(), arrived.len())?;
        unpack(arrived.input(), self.pieces_by_head(), &mut out, false).map(|()| out)
    }

    /// From [`Self::by_head`] to [`Self::by_token`]. The copies of a head are summed, in f32.
    pub fn to_tokens(&self, x: Tensor) -> Result<Buffer> {
        let sent = match self.batch {
            1 => x,
            _ => pack(&x, self.pieces_by_head(), x.elem_count())?,
        };
        let arrived = self.send(&self.routes().reversed(), sent)?;
        let (place, len) = (arrived.place(), self.by_token().iter().product());
        let has_copies = arrived.len() > len;
        let mut out = match has_copies {
            true => Buffer::filled(place, Float::F32, len, kernels::clear)?,
            false => Buffer::unfilled(place, arrived.float(), len)?,
        };
        unpack(arrived.input(), self.pieces_by_token(), &mut out, has_copies).map(|()| out)
    }

    /// The routes of [`Self::to_heads`], in rows of one head.
    fn routes(&self) -> Routes {
        let from = |tokens: &usize| {
            (0..self.group.size()).map(|to| self.batch * tokens * self.heads_of(to)).collect()
        };
        Routes::new(self.group.rank(), self.tokens.iter().map(from).collect())
    }

    fn send(&self, routes: &Routes, flat: Tensor) -> Result<Buffer> {
        let rows = flat.reshape((routes.sent().iter().sum::<usize>(), self.head_size))?;
        Ok(self.group.send_rows(self.name, routes, &rows)?)
    }

    /// Where each member's heads lie in [`Self::by_token`].
    fn pieces_by_token(&self) -> Vec<Piece> {
        let ([batch, tokens, heads, size], mut pieces) = (self.by_token(), Vec::new());
        let (count, mut member_start) = (batch * tokens, 0);
        for (member, taken) in self.taken.iter().enumerate() {
            let (strides, mut start) =
                ([heads, self.heads_of(member)].map(|n| n * size), member_start);
            for run in taken {
                let runs = Strided { count, width: run.len() * size, strides };
                pieces.push(Piece { runs, starts: [run.start * size, start] });
                start += runs.width;
            }
            member_start += count * strides[1];
        }
        pieces
    }

    /// Where each member's tokens lie in [`Self::by_head`].
    fn pieces_by_head(&self) -> Vec<Piece> {
        let ([batch, tokens, heads, size], mut start) = (self.by_head(), 0);
        let piece = |own: &usize| {
            let width = own * heads * size;
            let runs = Strided { count: batch, width, strides: [tokens * heads * size, width] };
            start += width;
            Piece { runs, starts: [start - width, batch * (start - width)] }
        };
        self.tokens.iter().map(piece).collect()
    }
}

fn filled(pieces: Vec<Piece>) -> impl Iterator<Item = Piece> {
    pieces.into_iter().filter(|piece| piece.runs.count * piece.runs.width > 0)
}

fn pack(x: &Tensor, pieces: Vec<Piece>, len: usize) -> Result<Tensor> {
    let packed = Buffer::like(x, len, |mut out| {
        let x = read(x)?;
        filled(pieces).try_for_each(|Piece { runs, starts: [from, to] }| {
            kernels::copy_strided(
                runs,
                x.input().slice(from..x.input().count()),
                out.slice(to..len),
            )
        })
    });
    Ok(packed?.into_tensor(len))
}

fn unpack(packed: Input, pieces: Vec<Piece>, out: &mut Buffer, add: bool) -> Result<()> {
    let len = out.len();
    filled(pieces).try_for_each(|Piece { mut runs, starts: [to, from] }| {
        runs.strides.reverse();
        let (from, to) = (packed.slice(from..packed.count()), out.output(add).narrow(to..len));
        kernels::copy_strided(runs, from, to)
    })
}
