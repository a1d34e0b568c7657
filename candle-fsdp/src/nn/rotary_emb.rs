//! Rotary position embeddings.
//!
//! `cos` and `sin` are `[positions, head size / 2]`, or `[batch, positions, head size / 2]`, with at
//! least as many positions as there are tokens. They may be f32 whatever the input is. In `rope` and
//! `rope_thd` a pair is two channels half a head apart; in the `_i` ones it is two neighbours.

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output, Rope};

use super::operand::{
    check_same_shape, for_kernel, in_full_precision, output_like, with_recompute_fn,
};
use crate::autograd::{Edge, record};
use crate::error::refuse;
use crate::memory::read;
pub use candle_nn::rotary_emb::{rope_i_slow, rope_slow};

/// Rotates `[batch, heads, tokens, head size]`.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (batch, heads, tokens, size) = xs.dims4()?;
    rotate(xs, cos, sin, [batch, heads, tokens, 1, size], Pairs::Halves)
}

/// [`rope`] with interleaved pairs.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (batch, heads, tokens, size) = xs.dims4()?;
    rotate(xs, cos, sin, [batch, heads, tokens, 1, size], Pairs::Interleaved)
}

/// Rotates `[batch, tokens, heads, head size]` or `[batch, tokens, heads · head size]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, cos, sin, tokens_first(xs, 2 * cos.dim(D::Minus1)?)?, Pairs::Halves)
}

/// [`rope_thd`] with interleaved pairs.
pub fn rope_i_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, cos, sin, tokens_first(xs, 2 * cos.dim(D::Minus1)?)?, Pairs::Interleaved)
}

/// [`rope_thd`] on the first channels of each head: twice as many as the tables are wide. The others are copied.
pub fn partial_rope_thd(
    xs: &Tensor,
    cos: &Tensor,
    sin: &Tensor,
    head_size: usize,
) -> Result<Tensor> {
    rotate(xs, cos, sin, tokens_first(xs, head_size)?, Pairs::LeadingHalves)
}

/// Which channels of a head turn together.
#[derive(Clone, Copy, PartialEq)]
enum Pairs {
    Halves,
    /// The halves of as many channels as the tables cover.
    LeadingHalves,
    Interleaved,
}

fn tokens_first(x: &Tensor, size: usize) -> Result<[usize; 5]> {
    match *x.dims() {
        [batch, tokens, heads, size] => Ok([batch, 1, tokens, heads, size]),
        [batch, tokens, width] if size > 0 && width.is_multiple_of(size) => {
            Ok([batch, 1, tokens, width / size, size])
        }
        _ => refuse!("rope cannot split {:?} into heads of {size}", x.shape()),
    }
}

fn rotate(
    x: &Tensor,
    cos: &Tensor,
    sin: &Tensor,
    dims: [usize; 5],
    layout: Pairs,
) -> Result<Tensor> {
    check_same_shape("rope's cos and sin", cos, sin)?;
    let [batch, outer_heads, tokens, inner_heads, head_size] = dims;
    let (pairs, interleaved) = (cos.dim(D::Minus1)?, layout == Pairs::Interleaved);
    let fits = match layout {
        Pairs::LeadingHalves => head_size.is_multiple_of(2) && (1..=head_size / 2).contains(&pairs),
        _ => 2 * pairs == head_size,
    };
    let table_stride = match *cos.dims() {
        [positions, _] if positions >= tokens && fits => 0,
        [samples, positions, _] if samples == batch && positions >= tokens && fits => {
            positions * pairs
        }
        _ => refuse!("rope of {:?} cannot use tables of {:?}", x.shape(), cos.shape()),
    };
    // The kernel gives the tables no gradient.
    let fixed_tables = !cos.track_op() && !sin.track_op();
    let Some([x, cos, sin]) = for_kernel([x, cos, sin])?.filter(|_| fixed_tables) else {
        return in_full_precision([x, cos, sin], |[x, cos, sin]| {
            plain(&x, &cos, &sin, dims, interleaved)
        });
    };
    let rope = Rope {
        outer_heads,
        tokens,
        inner_heads,
        head_size,
        pairs,
        interleaved,
        table_stride,
        backwards: false,
    };
    let rotate = move |rope, x: Input, y: Output| {
        kernels::rope(rope, x, read(&cos)?.input(), read(&sin)?.input(), y)
    };
    let (y, rotate_back) =
        (output_like(&x, |y| rotate(rope, read(&x)?.input(), y))?, rotate.clone());
    let y = record([&x], y, x.shape(), move |dy, input_grads| {
        rotate_back(Rope { backwards: true, ..rope }, dy.input(), input_grads.term(0)?.output())
    })?;
    // Rope's backward keeps no input, so recomputing its output saves memory only if the input can be
    // recomputed too.
    match Edge::recompute_fn_of(&x) {
        Some(recompute) => {
            with_recompute_fn(y, move |y| rotate(rope, read(&recompute()?)?.input(), y))
        }
        None => Ok(y),
    }
}

fn plain(
    x: &Tensor,
    cos: &Tensor,
    sin: &Tensor,
    dims: [usize; 5],
    interleaved: bool,
) -> Result<Tensor> {
    let [batch, outer_heads, tokens, inner_heads, head_size] = dims;
    let (half, pair_dim) = (cos.dim(D::Minus1)?, if interleaved { 5 } else { 4 });
    let split = if interleaved { [half, 2] } else { [2, half] };
    let heads = x.reshape((batch * outer_heads * tokens * inner_heads, head_size))?;
    let pairs = heads
        .narrow(1, 0, 2 * half)?
        .reshape([&[batch, outer_heads, tokens, inner_heads][..], &split].concat())?;
    let member = |at| pairs.narrow(pair_dim, at, 1)?.squeeze(pair_dim);
    let table =
        |table: &Tensor| table.narrow(D::Minus2, 0, tokens)?.reshape(((), 1, tokens, 1, half));
    let (a, b, cos, sin) = (member(0)?, member(1)?, table(cos)?, table(sin)?);
    let turned = [
        (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?,
        (a.broadcast_mul(&sin)? + b.broadcast_mul(&cos)?)?,
    ];
    let mut y = Tensor::stack(&turned, pair_dim)?.reshape((heads.dim(0)?, 2 * half))?;
    if 2 * half < head_size {
        y = Tensor::cat(&[y, heads.narrow(1, 2 * half, head_size - 2 * half)?], 1)?;
    }
    y.reshape(x.shape())
}
