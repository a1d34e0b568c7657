//! Cross-entropy. The losses are f32 scalars.

use candle_core::{D, DType, Result, Tensor};
use candle_fsdp_kernels::matmul::{Matrix, matmul};
use candle_fsdp_kernels::memory::unfilled;
use candle_fsdp_kernels::{Target, Values, ValuesMut, pointwise, softmax};

use super::operand::{for_kernel, full_precision, integers};
use crate::autograd::Node;
use crate::error::refuse;
use crate::host::{self, Buffer};

/// A target that counts for nothing, as in PyTorch.
pub const IGNORED: i64 = -100;

/// The most logits that [`linear_cross_entropy_sum`] holds at once. Each batch of them reads the whole
/// weight three times, so much smaller ones are slower.
const LOGITS_AT_ONCE: usize = 32 << 20;

/// The mean, over the targets that are not [`IGNORED`], of the loss of logits `[..., classes]`
/// against integer targets `[...]`. It is zero if there are none.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    let targets = classes(inp, target, inp.dim(D::Minus1)?)?;
    let mean = 1. / targets.iter().flatten().count().max(1) as f64;
    let Some([logits]) = for_kernel([inp])? else {
        return plain_sum(inp, &targets)? * mean;
    };
    let mut gradient = host::read(&logits)?.floats().into_owned();
    let sum = softmax::cross_entropy(&mut gradient, &targets);
    finish(Node::new([&logits], None)?, sum, vec![gradient])? * mean
}

/// The summed loss of the logits `hidden · weightᵀ`, which never exist all at once. `hidden` is
/// `[..., width]`, `weight` is `[classes, width]`, and `target` is integers `[...]`.
///
/// A sum, because the mean of a batch that is split over ranks needs the count of all of them.
pub fn linear_cross_entropy_sum(
    hidden: &Tensor,
    weight: &Tensor,
    target: &Tensor,
) -> Result<Tensor> {
    let (count, width) = weight.dims2()?;
    if hidden.dim(D::Minus1)? != width {
        refuse!("a head of {:?} cannot take {:?}", weight.shape(), hidden.shape());
    }
    let targets = classes(hidden, target, count)?;
    let Some([hidden, weight]) = for_kernel([hidden, weight])? else {
        return plain_sum(&hidden.apply(&super::Linear::new(weight.clone(), None))?, &targets);
    };
    let node = Node::new([&hidden, &weight], None)?;
    let wanted =
        |input, tensor: &Tensor| if node.sinks().wants(input) { tensor.elem_count() } else { 0 };
    let (mut d_hidden, mut d_weight) = (vec![0.; wanted(0, &hidden)], unfilled(wanted(1, &weight)));

    let (hidden, weight) = (host::read(&hidden)?, host::read(&weight)?);
    let weight = Matrix::new(weight.values(), count, width);
    let counted: Vec<usize> = (0..targets.len()).filter(|row| targets[*row].is_some()).collect();
    let batches = (counted.len() * count).div_ceil(LOGITS_AT_ONCE).max(1);
    let (span, mut sum) = (|row: usize| row * width..(row + 1) * width, 0.);
    if counted.is_empty() {
        d_weight.fill(0.);
    }
    for (batch, rows) in counted.chunks(counted.len().div_ceil(batches).max(1)).enumerate() {
        let (mut x, mut logits) = (unfilled(rows.len() * width), unfilled(rows.len() * count));
        for (at, row) in rows.iter().enumerate() {
            Target::set(&mut x[span(at)]).copy_from(hidden.values().slice(span(*row)));
        }
        let x_matrix = Matrix::new(Values::F32(&x), rows.len(), width);
        matmul(x_matrix, weight.t(), None, Target::set(&mut logits));
        sum += softmax::cross_entropy(
            &mut logits,
            &rows.iter().map(|row| targets[*row]).collect::<Vec<_>>(),
        );

        let d_logits = Matrix::new(Values::F32(&logits), rows.len(), count);
        if !d_weight.is_empty() {
            matmul(
                d_logits.t(),
                x_matrix,
                None,
                Target::new(ValuesMut::F32(&mut d_weight), batch > 0),
            );
        }
        if !d_hidden.is_empty() {
            matmul(d_logits, weight, None, Target::set(&mut x));
            rows.iter()
                .enumerate()
                .for_each(|(at, row)| d_hidden[span(*row)].copy_from_slice(&x[span(at)]));
        }
    }
    finish(node, sum, vec![d_hidden, d_weight])
}

/// A loss whose inputs' gradients are known already, up to the loss's own.
fn finish(mut node: Node, loss: f64, gradients: Vec<Vec<f32>>) -> Result<Tensor> {
    let loss = node.output(Buffer::F32(vec![loss as f32]), ())?;
    node.on_gradient(move |d_loss, sinks| {
        let factor = d_loss.into_tensor(()).to_scalar()?;
        for (input, mut gradient) in gradients.into_iter().enumerate() {
            pointwise::scale_in_place(&mut gradient, factor);
            sinks.add(input, Buffer::F32(gradient));
        }
        Ok(())
    });
    Ok(loss)
}

/// The class of each row of `rows`, or `None` where it is ignored.
fn classes(rows: &Tensor, target: &Tensor, count: usize) -> Result<Vec<Option<usize>>> {
    if rows.dims().split_last().map(|(_, outer)| outer) != Some(target.dims()) {
        refuse!("cross-entropy of {:?} cannot take targets of {:?}", rows.shape(), target.shape());
    }
    let class = |id: i64| match usize::try_from(id) {
        Ok(class) if class < count => Ok(Some(class)),
        _ if id == IGNORED => Ok(None),
        _ => refuse!("target {id} is neither one of {count} classes nor {IGNORED}"),
    };
    integers("the targets of a cross-entropy", target)?.into_iter().map(class).collect()
}

fn plain_sum(logits: &Tensor, targets: &[Option<usize>]) -> Result<Tensor> {
    let logits = logits
        .to_dtype(full_precision(logits.dtype()))?
        .reshape((targets.len(), logits.dim(D::Minus1)?))?;
    let column = |value: fn(&Option<usize>) -> u32| {
        Tensor::from_iter(targets.iter().map(value), logits.device())?.unsqueeze(1)
    };
    let (class, counts) =
        (column(|class| class.unwrap_or(0) as u32)?, column(|class| class.is_some().into())?);
    let picked = candle_nn::ops::log_softmax(&logits, 1)?.gather(&class, 1)?;
    (picked * counts.to_dtype(logits.dtype())?)?.sum_all()?.neg()?.to_dtype(DType::F32)
}
