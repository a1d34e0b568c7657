//! The linear layers of many experts, as one op.

use std::ops::Range;

use candle_core::{Module, Result, Tensor};
use candle_fsdp_kernels as kernels;

use super::Linear;
use super::operand::for_product;
use crate::autograd::{Saved, record};
use crate::error::refuse;
use crate::memory::{Buffer, read};

/// A linear layer for each expert: the first `counts[0]` rows of `xs` go through `weight[0]`, the next
/// `counts[1]` through `weight[1]`, and so on. `xs` is `[rows, inputs]`, `weight` is
/// `[experts, outputs, inputs]`, and the result is `[rows, outputs]`.
///
/// An expert with no rows gets a gradient of zeros. As in [`Linear`], a sharded weight's gradient is written
/// straight into the buffer that is reduced.
pub fn grouped_linear(xs: &Tensor, weight: &Tensor, counts: &[usize]) -> Result<Tensor> {
    let ((rows, width), (experts, outputs, inputs)) = (xs.dims2()?, weight.dims3()?);
    let total = counts.iter().try_fold(0usize, |sum, count| sum.checked_add(*count));
    if width != inputs || counts.len() != experts || experts == 0 || total != Some(rows) {
        refuse!(
            "experts of {:?} cannot take {:?} in groups of {counts:?}",
            weight.shape(),
            xs.shape()
        );
    }
    let groups = ExpertRows::all(counts, inputs, outputs);
    let Some((x, weight)) = for_product(xs, weight)? else { return plain(xs, weight, &groups) };
    let y = Buffer::like(&x, rows * outputs, |mut y| {
        let values = weight.values()?;
        let (x, values) = (read(&x)?, read(&values)?);
        let (x, values) = (x.input(), values.input());
        groups.iter().try_for_each(|group| {
            let product = weight.forward(group.rows.len());
            kernels::matmul(
                product,
                x.slice(group.x()),
                values.slice(group.weight()),
                x.none_like(),
                y.slice(group.y()),
            )
        })
    })?;
    let (saved_x, saved_weight) =
        (weight.stored.track_op().then(|| Saved::of(&x)), weight.detach());
    record([&x, &weight.stored], y, (rows, outputs), move |dy, input_grads| {
        let (dy, no_bias) = (dy.input(), dy.input().none_like());
        if let Some(x) = saved_x.filter(|_| input_grads.wants(1)) {
            let x = x.get()?;
            let (x, mut term) = (read(&x)?, input_grads.term(1)?);
            for group in &groups {
                let (x, d_weight) =
                    (x.input().slice(group.x()), term.output().narrow(group.weight()));
                saved_weight.gradient(group.rows.len(), dy.slice(group.y()), x, d_weight)?;
            }
        }
        if input_grads.wants(0) {
            let values = saved_weight.values()?;
            let (weight, mut term) = (read(&values)?, input_grads.term(0)?);
            for group in &groups {
                let product = saved_weight.input_gradient(group.rows.len());
                let (weight, dx) =
                    (weight.input().slice(group.weight()), term.output().narrow(group.x()));
                kernels::matmul(product, dy.slice(group.y()), weight, no_bias, dx)?;
            }
        }
        Ok(())
    })
}

/// One expert's rows, and where they and its weight lie in the flat operands.
struct ExpertRows {
    expert: usize,
    rows: Range<usize>,
    inputs: usize,
    outputs: usize,
}

impl ExpertRows {
    fn all(counts: &[usize], inputs: usize, outputs: usize) -> Vec<Self> {
        let mut end = 0;
        let group = |(expert, count): (usize, &usize)| {
            end += count;
            Self { expert, rows: end - count..end, inputs, outputs }
        };
        counts.iter().enumerate().map(group).collect()
    }

    fn x(&self) -> Range<usize> {
        self.rows.start * self.inputs..self.rows.end * self.inputs
    }

    fn y(&self) -> Range<usize> {
        self.rows.start * self.outputs..self.rows.end * self.outputs
    }

    fn weight(&self) -> Range<usize> {
        let len = self.outputs * self.inputs;
        self.expert * len..(self.expert + 1) * len
    }
}

/// The reference form. Each group has a row of zeros added and taken off again, since candle gives no
/// gradient through an empty tensor.
fn plain(xs: &Tensor, weight: &Tensor, groups: &[ExpertRows]) -> Result<Tensor> {
    let through = |group: &ExpertRows| {
        let rows = xs.narrow(0, group.rows.start, group.rows.len())?.pad_with_zeros(0, 0, 1)?;
        Linear::new(weight.get(group.expert)?, None).forward(&rows)?.narrow(0, 0, group.rows.len())
    };
    Tensor::cat(&groups.iter().map(through).collect::<Result<Vec<_>>>()?, 0)
}
