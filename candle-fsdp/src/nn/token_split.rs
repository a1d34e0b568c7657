//! Sharing the tokens of a sample among ranks.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::memory::ledger;
use candle_fsdp_kernels::{self as kernels, Strided};

use crate::autograd::record;
use crate::error::refuse;
use crate::memory::{Buffer, finish_digests, float_of, read, start_digest};
use crate::shard::sequence::{Regroup, Tokens, key_heads_for, share_of};
use crate::shard::{Engine, Split, Towards};

/// Which of a sample's tokens this rank computes on, under [sequence parallelism](crate::Mesh::with_sequence).
///
/// A model makes one as its call begins, takes its [`own`](Self::own) part of whatever has a row for each
/// token, and ends with [`gather`](Self::gather) or [`sum`](Self::sum). Until the call ends, each
/// [`super::Attention`] that is not [`cross`](super::Attention::cross) attends to the tokens of all the ranks. So every rank of the
/// group ends with the whole result, and takes the whole loss.
///
/// Without a sequence axis, or outside a sharded model, a rank's own tokens are all of them and nothing is copied.
pub struct TokenSplit {
    tokens: Tokens,
    /// The running model's engine, if its ranks share samples.
    engine: Option<Arc<Engine>>,
    /// Whether the ranks compare their data. That makes the host wait for a GPU, so only a model's first split does.
    is_checked: bool,
}

impl TokenSplit {
    /// Gives each rank a range of a sample's `tokens`. The ranges differ by at most one token, and may be empty.
    pub fn new(tokens: usize) -> Result<Self> {
        Self::of_runs(1, tokens)
    }

    /// Gives each rank the same range of each of `runs` runs of `len` tokens, such as the frames of a clip.
    /// Attention then sees the tokens in another order, so it must not be causal.
    pub fn of_runs(runs: usize, len: usize) -> Result<Self> {
        Self::check_is_own_network()?;
        let (tokens, mut is_checked) = (Tokens { runs, len }, false);
        let engine =
            Engine::running().filter(|engine| engine.plan.mesh.sequence_group().size() > 1);
        if let Some(engine) = &engine {
            let calls = &mut engine.state().calls;
            if calls.split.is_some_and(|earlier| !earlier.is_joined) {
                refuse!("the tokens are split again before the first split was gathered or summed");
            }
            calls.split = Some(Split { tokens, has_attended: false, is_joined: false });
            is_checked = !std::mem::replace(&mut calls.has_split, true);
        }
        Ok(Self { tokens, engine, is_checked })
    }

    /// How many ranks share the samples of the running call.
    pub fn ranks() -> usize {
        Engine::running().map_or(1, |engine| engine.plan.mesh.sequence_group().size())
    }

    /// The split that the running call has made, if its ranks share samples.
    pub(super) fn current() -> Option<Self> {
        let engine = Engine::running()?;
        let split = engine.state().calls.split?;
        Some(Self { tokens: split.tokens, engine: Some(engine), is_checked: false })
    }

    /// A network that another calls cannot tell whether its inputs are that one's own tokens, or whole samples.
    pub(super) fn check_is_own_network() -> Result<()> {
        match Engine::running() {
            Some(inner) if inner.state().calls.is_in_anothers_split => refuse!(
                "`{}` mixes tokens, but was called while another network's were split; call it before that \
                 TokenSplit is made, or after it is gathered",
                inner.plan.name
            ),
            _ => Ok(()),
        }
    }

    /// Refuses data that differ between the ranks, as noise does that each has drawn for itself.
    fn check_is_shared(&self, engine: &Engine, x: &Tensor) -> Result<()> {
        if self.is_checked && !x.track_op() && x.elem_count() > 0 && !ledger::is_kept() {
            let (group, own) =
                (engine.plan.mesh.sequence_group(), finish_digests(&[start_digest(x)?])?);
            if group
                .all_gather_integers("the digest of a shared sample".into(), &own)?
                .iter()
                .any(|theirs| *theirs != own)
            {
                refuse!(
                    "the ranks that share a sample have different values in a tensor of {:?}; they need the same \
                     data and the same noise, so deal batches to the mesh's data_group and seed noise by the Draw",
                    x.shape()
                );
            }
        }
        Ok(())
    }

    /// This rank's tokens, within each run.
    pub fn range(&self) -> Range<usize> {
        let group = self.engine.as_ref().map(|engine| engine.plan.mesh.sequence_group());
        group.map_or(0..self.tokens.len, |group| {
            share_of(self.tokens.len, group.rank(), group.size())
        })
    }

    /// This rank's part of `x`, whose dimension `dim` has all of a sample's tokens.
    pub fn own(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        let (Tokens { runs, len }, own) = (self.tokens, self.range());
        let ([outer, inner], shape) = around(x, dim, runs * len, runs * own.len())?;
        let Some(engine) = &self.engine else { return Ok(x.clone()) };
        self.check_is_shared(engine, x)?;
        if float_of(x.dtype()).is_err() {
            let by_run = x.reshape((outer * runs, len, inner))?;
            return by_run.narrow(1, own.start, own.len())?.contiguous()?.reshape(shape);
        }
        let (x, width) = (x.contiguous()?, own.len() * inner);
        let runs = Strided { count: outer * runs, width, strides: [len * inner, width] };
        let from = (own.start * inner).min(x.elem_count())..x.elem_count();
        let part = Buffer::like(&x, runs.count * width, |out| {
            kernels::copy_strided(runs, read(&x)?.input().slice(from.clone()), out)
        })?;
        record([&x], part, shape, move |dy, input_grads| {
            let mut dx = Buffer::filled(dy.place(), dy.float(), from.end, kernels::clear)?;
            let back = Strided { strides: [width, len * inner], ..runs };
            kernels::copy_strided(back, dy.input(), dx.output(false).narrow(from))?;
            input_grads.add(0, dx)
        })
    }

    /// The inverse of [`own`](Self::own), for floats: every rank gets all the tokens.
    pub fn gather(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        let Tokens { runs, len } = self.tokens;
        let ([outer, inner], shape) = around(x, dim, runs * self.range().len(), runs * len)?;
        let Some(engine) = &self.engine else { return Ok(x.clone()) };
        let shares = self.tokens.shares(engine.plan.mesh.sequence_group().size());
        join(engine, x, outer * runs, shares.collect(), inner)?.reshape(shape)
    }

    /// The sum of `x` over the ranks, on every one: for a loss that each took on its own tokens.
    pub fn sum(&self, x: &Tensor) -> Result<Tensor> {
        let Some(engine) = &self.engine else { return Ok(x.clone()) };
        let members = engine.plan.mesh.sequence_group().size();
        join(engine, x, 1, vec![1; members], x.elem_count())?.sum(1)?.reshape(x.shape())
    }

    /// The sum of `counts` over the ranks, on the host.
    pub(super) fn total(&self, counts: Vec<usize>) -> Result<Vec<usize>> {
        let Some(engine) = &self.engine else { return Ok(counts) };
        if engine.state().calls.split.is_some_and(|split| split.is_joined) {
            refuse!("the load of experts must be taken before the tokens are gathered or summed");
        }
        let group = engine.plan.mesh.sequence_group();
        let all = group.all_gather_integers("the loads of the experts".into(), &counts)?;
        Ok((0..counts.len()).map(|at| all.iter().map(|counts| counts[at]).sum()).collect())
    }

    /// This rank's share of `heads` query heads, between the exchanges of [`Self::across_heads`].
    pub(super) fn own_heads(&self, heads: usize) -> Range<usize> {
        let group = self.engine.as_ref().map(|engine| engine.plan.mesh.sequence_group());
        group.map_or(0..heads, |group| share_of(heads, group.rank(), group.size()))
    }

    /// Trades the tokens of q, k and v for heads, lets `attend` work on those, and trades its result back.
    /// `heads` are those of the queries and of the keys.
    pub(super) fn across_heads(
        &self,
        operands: [&Tensor; 3],
        ([heads, key_heads], head_size): ([usize; 2], usize),
        needs_order: bool,
        attend: impl FnOnce([&Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Some(engine) = &self.engine else { return attend(operands) };
        let (group, Tokens { runs, .. }) = (engine.plan.mesh.sequence_group(), self.tokens);
        let (members, [q, k, v]) = (group.size(), operands);
        let tokens = Vec::from_iter(self.tokens.shares(members).map(|share| runs * share));
        if [q.dim(1)?, k.dim(1)?] != [tokens[group.rank()]; 2] {
            refuse!(
                "this rank has {} of the sample's tokens, but attention got queries of {:?} and keys of {:?}; \
                 take each with TokenSplit::own, or say Attention::cross if every rank has all the keys",
                tokens[group.rank()],
                q.shape(),
                k.shape()
            );
        }
        if needs_order && runs > 1 {
            refuse!(
                "attention that is causal, or has a mask, a window or a bias, needs a TokenSplit of one run"
            );
        }
        let shares = || (0..members).map(|member| share_of(heads, member, members));
        let taken = shares().map(|own| vec![own]).collect();
        let (name, batch) = ("the heads of attention", q.dim(0)?);
        let of_queries = Regroup { group, name, batch, tokens, heads, head_size, taken };
        let taken = shares().map(|own| key_heads_for(own, heads / key_heads)).collect();
        let of_keys = Regroup { heads: key_heads, taken, ..of_queries.clone() };

        let q = engine.regroup(of_queries.clone(), Towards::Heads, q)?;
        let k = engine.regroup(of_keys.clone(), Towards::Heads, k)?;
        let v = engine.regroup(of_keys, Towards::Heads, v)?;
        // A rank with no head has nothing to compute, but the others wait for it in the exchange.
        let y = if q.elem_count() == 0 { q.clone() } else { attend([&q, &k, &v])? };
        drop((q, k, v));
        engine.state().calls.split.iter_mut().for_each(|split| split.has_attended = true);
        engine.regroup(of_queries, Towards::Tokens, &y)
    }
}

/// All-gathers `x`, in which each member has its count of `tokens` in each of `batch` rows. That is an exchange
/// in which every member takes the one head that there is, and its backward sums the members' gradients.
fn join(
    engine: &Engine,
    x: &Tensor,
    batch: usize,
    tokens: Vec<usize>,
    head_size: usize,
) -> Result<Tensor> {
    let (group, name) = (engine.plan.mesh.sequence_group(), "the result of a split sample");
    let taken = (0..group.size()).map(|_| Vec::from_iter(std::iter::once(0..1))).collect();
    engine.state().calls.split.iter_mut().for_each(|split| split.is_joined = true);
    let regroup = Regroup { group, name, batch, tokens, heads: 1, head_size, taken };
    engine.regroup(regroup, Towards::Heads, x)
}

/// Checks that `dim` of `x` has `tokens`. Returns the elements before and after it, and the shape with `instead`.
fn around(
    x: &Tensor,
    dim: usize,
    tokens: usize,
    instead: usize,
) -> Result<([usize; 2], Vec<usize>)> {
    let mut dims = x.dims().to_vec();
    if dims.get(dim) != Some(&tokens) {
        refuse!("expected {tokens} tokens along dimension {dim} of {:?}", x.shape());
    }
    dims[dim] = instead;
    Ok(([&dims[..dim], &dims[dim + 1..]].map(|dims| dims.iter().product()), dims))
}

impl std::fmt::Debug for TokenSplit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "tokens {:?} of {:?}", self.range(), self.tokens)
    }
}
