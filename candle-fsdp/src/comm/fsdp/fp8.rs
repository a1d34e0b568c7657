//! Sums of gradients that travel in fp8, on the CPU or on a GPU's side stream.
//!
//! No library adds in fp8, and it would round at every step. So each rank is sent the terms of its own
//! part, and adds them in f32.

use candle_fsdp_kernels::gpu::{Gpu, Scratch};
use candle_fsdp_kernels::{self as kernels, Fp8Run, Input, Output};

use super::options::Fp8;
use super::reduce::Reduction;
use crate::comm::backend::Members;
use crate::comm::collectives::{AllToAllSlices, Link};
use crate::comm::profile::Collective;
use crate::error::Result;
use crate::memory::{Buffer, Float, Place};

/// This rank's term of a sum, of which each member gets `len` elements. A short term ends in zeros.
#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    pub fp8: Fp8,
    pub unsharded: Option<Input<'a>>,
    pub len: usize,
}

impl Term<'_> {
    fn run(&self) -> Fp8Run {
        self.fp8.run_of(self.len)
    }
}

/// Working memory of f32 elements, on the CPU or on the side stream.
pub(super) enum Workspace<'a> {
    Cpu(Buffer),
    Gpu(Scratch<'a>),
}

impl Workspace<'_> {
    pub fn input(&self) -> Input<'_> {
        match self {
            Self::Cpu(buffer) => buffer.input(),
            Self::Gpu(scratch) => Input::Gpu(scratch.input()),
        }
    }

    fn output(&mut self) -> Output<'_> {
        match self {
            Self::Cpu(buffer) => buffer.output(false),
            Self::Gpu(scratch) => Output::Gpu(scratch.output(false)),
        }
    }
}

pub(super) struct Fp8Reducer<'a, 'b> {
    pub link: &'b mut Link,
    /// The side stream, if the terms are in a GPU's memory.
    pub side: Option<&'a dyn Gpu>,
    pub reduction: &'b Reduction,
}

impl<'a> Fp8Reducer<'a, '_> {
    /// This rank's part of each sum over `members` and their replicas, without the reduction's factor.
    pub fn sum(mut self, members: &Members, terms: Vec<Term>) -> Result<Vec<Workspace<'a>>> {
        let replicas = &self.reduction.replicas;
        if terms.is_empty() {
            return Ok(Vec::new());
        }
        if members.size() == 1 {
            return self.all_reduce(replicas, &terms);
        }
        let sums = self.counted(members, Collective::ReduceScatter, |reducer| {
            reducer.scatter(members, &terms)
        })?;
        if replicas.size() == 1 {
            return Ok(sums);
        }
        let partials = terms
            .iter()
            .zip(&sums)
            .map(|(term, sum)| Term { unsharded: Some(sum.input()), ..*term });
        self.all_reduce(replicas, &partials.collect::<Vec<_>>())
    }

    /// Sums each term over `members`. Every member decodes the same bytes, even the one that summed a part,
    /// so all agree exactly.
    fn all_reduce(&mut self, members: &Members, terms: &[Term]) -> Result<Vec<Workspace<'a>>> {
        let parts: Vec<Term> = terms
            .iter()
            .map(|term| Term { len: term.len.div_ceil(members.size()), ..*term })
            .collect();
        self.counted(members, Collective::AllReduce, |reducer| {
            let encoded = parts.iter().zip(reducer.scatter(members, &parts)?).map(|(part, sum)| {
                reducer.filled(part.run().words(), |out| {
                    kernels::fp8_encode(part.run(), None, sum.input(), out)
                })
            });
            let encoded = encoded.collect::<Result<Vec<_>>>()?;
            let gathered = reducer.swap(members, "all-gather", false, &parts, encoded)?;
            let totals = terms.iter().zip(&parts).zip(gathered).map(|((term, part), words)| {
                reducer.filled(term.len, |out| kernels::fp8_decode(part.run(), words.input(), out))
            });
            totals.collect()
        })
    }

    /// Reduce-scatters the terms. A member's term of its own part does not travel, so it is not rounded.
    fn scatter(&mut self, members: &Members, terms: &[Term]) -> Result<Vec<Workspace<'a>>> {
        let (me, nothing) = (members.me, self.filled(0, |_| Ok(()))?);
        let encoded = terms.iter().map(|term| {
            let (run, unsharded) = (term.run(), term.unsharded.unwrap_or(nothing.input()));
            self.filled(members.size() * run.words(), |out| {
                kernels::fp8_encode(run, Some(me), unsharded, out)
            })
        });
        let encoded = encoded.collect::<Result<Vec<_>>>()?;
        let received = self.swap(members, "reduce-scatter", true, terms, encoded)?;
        let sums = terms.iter().zip(received).map(|(term, words)| {
            let unsharded = term.unsharded.unwrap_or(nothing.input());
            let [start, end] = [me, me + 1].map(|member| unsharded.count().min(member * term.len));
            self.filled(term.len, |out| {
                kernels::fp8_sum(term.run(), me, words.input(), unsharded.slice(start..end), out)
            })
        });
        sums.collect()
    }

    /// Returns a run from every member for each term. `outgoing` has a run for each member if
    /// `per_receiver`, or one run for all.
    fn swap(
        &mut self,
        members: &Members,
        what: &str,
        per_receiver: bool,
        terms: &[Term],
        outgoing: Vec<Workspace>,
    ) -> Result<Vec<Workspace<'a>>> {
        let (size, lens) = (members.size(), terms.iter().map(|term| term.run().words()));
        let bytes = lens.clone().sum::<usize>() * size_of::<f32>();
        let (name, format) = (&self.reduction.name, terms[0].run().format);
        let description =
            format!("the {what} of the gradients of {name} in {format:?} ({bytes} bytes a rank)");
        let mut incoming =
            lens.map(|len| self.filled(size * len, |_| Ok(()))).collect::<Result<Vec<_>>>()?;
        let pairs =
            outgoing.iter().map(Workspace::input).zip(incoming.iter_mut().map(Workspace::output));
        if self.side.is_some() {
            self.link.exchange_on_gpu(members, description, per_receiver, pairs)?;
            return Ok(incoming);
        }
        let mut slices = AllToAllSlices::empty(size);
        for (from, to) in pairs {
            let (from, to) = (from.on_cpu()?.bytes(), to.on_cpu()?.into_bytes());
            let len = to.len() / size;
            for (member, (from, to)) in from.chunks(len).cycle().zip(to.chunks_mut(len)).enumerate()
            {
                if !per_receiver || member != members.me {
                    slices.outgoing[member].push(from);
                    slices.incoming[member].push(to);
                }
            }
        }
        self.link.all_to_all_slices(members, description, bytes, slices)?;
        Ok(incoming)
    }

    fn filled(
        &self,
        len: usize,
        write: impl FnOnce(Output) -> candle_core::Result<()>,
    ) -> Result<Workspace<'a>> {
        let mut words = match self.side {
            Some(side) => Workspace::Gpu(Scratch::new(side, Float::F32, len)?),
            None => Workspace::Cpu(Buffer::unfilled(&Place::Cpu, Float::F32, len)?),
        };
        write(words.output())?;
        Ok(words)
    }

    fn counted<T>(
        &mut self,
        members: &Members,
        kind: Collective,
        work: impl FnOnce(&mut Fp8Reducer<'a, '_>) -> Result<T>,
    ) -> Result<T> {
        let (side, reduction) = (self.side, self.reduction);
        self.link.counted(members, kind, |link| work(&mut Fp8Reducer { link, side, reduction }))
    }
}
