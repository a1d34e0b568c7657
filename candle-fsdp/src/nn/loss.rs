//! Cross-entropy, and the balancing of experts. The losses are f32 scalars.
//!
//! Targets are checked on the host, so they are best left on the CPU even if the rest is on a GPU.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_fsdp_kernels as kernels;

use super::operand::{for_kernel, for_product, full_precision, in_full_precision, integers};
pub use super::routing::load_balancing;
pub use super::widened::{binary_cross_entropy_with_logit, huber, mse, nll};
use crate::autograd::Node;
use crate::error::refuse;
use crate::memory::{Buffer, Float, Place, float_of, read};
use crate::shard::TokenRows;

/// A target that counts for nothing, as in PyTorch.
pub const IGNORED: i64 = -100;

/// How many logits [`linear_cross_entropy_sum`] holds at once, at least and at most. Between those it holds
/// [`ROWS_AT_ONCE`]: each batch reads the whole weight three times, so fewer rows are slower.
const LOGITS_AT_ONCE: [usize; 2] = [16 << 20, 32 << 20];
const ROWS_AT_ONCE: usize = 256;
/// A GPU holds this many rows of logits, if that is more. With fewer, rewriting the weight's gradient for
/// each batch would take longer than the products.
const ROWS_AT_ONCE_ON_A_GPU: usize = 2048;

/// What a model does to its head's outputs to get its logits: a factor, and then `cap · tanh(x / cap)`.
///
/// [`Linear::cross_entropy_sum_with`](super::Linear::cross_entropy_sum_with) fuses it into the loss. As a
/// [`Module`] it gives the logits themselves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogitScale(kernels::LogitScale);

impl LogitScale {
    /// Leaves the outputs as they are.
    pub const NONE: Self = Self(kernels::LogitScale::NONE);

    /// The factor must be finite, and a cap positive and finite.
    pub fn new(factor: f64, cap: Option<f64>) -> Result<Self> {
        let scale = kernels::LogitScale { factor: factor as f32, cap: cap.map(|cap| cap as f32) };
        if !scale.factor.is_finite() || scale.cap.is_some_and(|cap| !cap.is_normal() || cap < 0.) {
            refuse!("logits need a finite factor and a positive cap, not {factor} and {cap:?}");
        }
        Ok(Self(scale))
    }
}

impl Module for LogitScale {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let factor = f64::from(self.0.factor);
        match self.0.cap.map(f64::from) {
            // candle's CUDA kernels fail on an empty tensor.
            Some(cap) if xs.elem_count() > 0 => {
                in_full_precision([xs], |[x]| (x * (factor / cap))?.tanh()? * cap)
            }
            _ => super::ops::scale(xs, factor),
        }
    }
}

/// The mean, over the targets that are not [`IGNORED`], of the loss of logits `[..., classes]`
/// against integer targets `[...]`. The loss is zero if every target is ignored.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    let targets = classes(inp, target, inp.dim(D::Minus1)?)?;
    let mean = 1. / targets.iter().flatten().count().max(1) as f64;
    let Some([logits]) = for_kernel([inp])? else {
        return plain_sum(inp, &targets)? * mean;
    };
    let place = Place::of(logits.device())?;
    let mut gradient = Buffer::filled(&place, Float::F32, logits.elem_count(), |out| {
        kernels::copy(read(&logits)?.input(), out)
    })?;
    let sum = Buffer::filled(&place, Float::F32, 1, |sum| {
        kernels::cross_entropy(&targets, kernels::LogitScale::NONE, gradient.output(false), sum)
    })?;
    record_loss(Node::new([&logits], None)?, sum, vec![Some(gradient)])? * mean
}

/// The summed loss of the logits `hidden · weightᵀ`, which never exist all at once. `hidden` is
/// `[..., width]`, `weight` is `[classes, width]`, and `target` is integers `[...]`.
///
/// It returns a sum, because the mean of a batch that is split over ranks needs the count of every rank's targets.
pub fn linear_cross_entropy_sum(
    hidden: &Tensor,
    weight: &Tensor,
    target: &Tensor,
) -> Result<Tensor> {
    scaled_linear_cross_entropy_sum(hidden, weight, None, target, LogitScale::NONE)
}

/// `trained` has the rows that stand in for some of the weight's.
pub(super) fn scaled_linear_cross_entropy_sum(
    hidden: &Tensor,
    weight: &Tensor,
    trained: Option<&TokenRows>,
    target: &Tensor,
    scale: LogitScale,
) -> Result<Tensor> {
    let (count, width) = weight.dims2()?;
    if hidden.dim(D::Minus1)? != width {
        refuse!("a head of {:?} cannot take {:?}", weight.shape(), hidden.shape());
    }
    let targets = classes(hidden, target, count)?;
    let Some((hidden, matrix)) = for_product(hidden, weight)? else {
        let spliced = trained.map(|own| own.spliced(weight, &own.rows, D::Minus2)).transpose()?;
        let outputs = hidden.apply(&super::Linear::new(spliced.unwrap_or(weight.clone()), None))?;
        return plain_sum(&outputs.apply(&scale)?, &targets);
    };
    let inputs = [&hidden, &matrix.stored].into_iter().chain(trained.map(|own| &own.rows));
    let (node, weight) = (Node::new(inputs, None)?, matrix.values()?);
    let (place, float) = (Place::of(hidden.device())?, float_of(hidden.dtype())?);
    let is_all_bf16 = [hidden.dtype(), weight.dtype()] == [DType::BF16; 2];
    let counted: Vec<usize> = (0..targets.len()).filter(|row| targets[*row].is_some()).collect();
    let [least, most] = LOGITS_AT_ONCE;
    let at_once = match place.gpu() {
        Some(_) => most.max(ROWS_AT_ONCE_ON_A_GPU * count),
        None => (ROWS_AT_ONCE * count).clamp(least, most),
    };
    let batches = (counted.len() * count).div_ceil(at_once).max(1);
    let wanted = |input, len| {
        node.input_grads()
            .wants(input)
            .then(|| Buffer::unfilled(&place, Float::F32, len))
            .transpose()
    };
    let (mut d_hidden, mut d_weight) =
        (wanted(0, hidden.elem_count())?, wanted(1, weight.elem_count())?);
    let mut d_trained = wanted(2, trained.map_or(0, |own| own.rows.elem_count()))?;
    let (hidden, weight, mut sum) = (read(&hidden)?, read(&weight)?, Buffer::zeros(&place, 1)?);
    let (weight, none) = (weight.input(), weight.input().none_like());

    // With nothing counted there is still one batch, which is empty and clears the gradients.
    for batch in 0..batches {
        let rows = &counted[batch * counted.len() / batches..(batch + 1) * counted.len() / batches];
        let x = Buffer::filled(&place, float, rows.len() * width, |x| {
            kernels::take_rows(rows, width, hidden.input(), x)
        })?;
        let mut logits = Buffer::filled(&place, Float::F32, rows.len() * count, |logits| {
            kernels::matmul(matrix.forward(rows.len()), x.input(), weight, none, logits)
        })?;
        trained.map_or(Ok(()), |own| own.write_logits(x.input(), rows.len(), &mut logits))?;
        let classes: Vec<_> = rows.iter().map(|row| targets[*row]).collect();
        kernels::cross_entropy(&classes, scale.0, logits.output(false), sum.output(true))?;
        // A bf16 matrix unit takes only two bf16 operands. PyTorch rounds this gradient too.
        if is_all_bf16 {
            logits = Buffer::filled(&place, float, logits.len(), |out| {
                kernels::copy(logits.input(), out)
            })?;
        }
        let d_own = trained.map(|own| own.take_columns(rows.len(), &mut logits)).transpose()?;
        let trained = trained.zip(d_own.as_ref().map(Buffer::input));
        if let Some(((own, d_own), d_trained)) = trained.zip(d_trained.as_mut()) {
            own.gradient(rows.len(), d_own, x.input(), d_trained.output(batch > 0))?;
        }
        if let Some(d_weight) = &mut d_weight {
            matrix.gradient(rows.len(), logits.input(), x.input(), d_weight.output(batch > 0))?;
        }
        if let Some(d_hidden) = &mut d_hidden {
            let mut dx = Buffer::filled(&place, Float::F32, x.len(), |dx| {
                kernels::matmul(matrix.input_gradient(rows.len()), logits.input(), weight, none, dx)
            })?;
            if let Some((own, d_own)) = trained {
                own.input_gradient(rows.len(), d_own, dx.output(true))?;
            }
            let rows: Vec<_> = rows.iter().copied().map(Some).collect();
            kernels::spread_rows(&rows, width, dx.input(), d_hidden.output(batch > 0))?;
        }
    }
    record_loss(node, sum, vec![d_hidden, d_weight, d_trained])
}

/// Records a loss whose inputs' gradients the forward pass has already computed. Backward only scales
/// them by the gradient of the loss.
fn record_loss(mut node: Node, loss: Buffer, gradients: Vec<Option<Buffer>>) -> Result<Tensor> {
    let loss = node.output(loss, ())?;
    node.on_gradient(move |d_loss, input_grads| {
        for (input, gradient) in gradients.into_iter().enumerate() {
            let Some(mut gradient) = gradient else { continue };
            kernels::scale_in_place(d_loss.input(), gradient.output(false))?;
            input_grads.add(input, gradient)?;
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
