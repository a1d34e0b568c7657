//! Linear layers.

use candle_core::{D, Module, Result, Tensor};
use candle_fsdp_kernels as kernels;
use candle_nn::VarBuilder;

use super::loss::{IGNORED, LogitScale, cross_entropy, scaled_linear_cross_entropy_sum};
use super::operand::{for_product, integers};
use crate::autograd::{Saved, record};
use crate::error::refuse;
use crate::memory::{Buffer, Reading, read};
use crate::shard::Layer;

/// `y = x · weightᵀ + bias`, from `[..., inputs]` to `[..., outputs]`.
///
/// Backward computes only the gradients that are wanted, so none for a frozen weight, and writes a
/// sharded weight's gradient straight into the buffer that is reduced.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// let weight = Tensor::new(&[[1f32, 2.], [3., 4.], [5., 6.]], &Device::Cpu)?;
/// let x = Tensor::new(&[[10f32, 100.]], &Device::Cpu)?;
/// let y = candle_fsdp::nn::Linear::new(weight, None).forward(&x)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[210., 430., 650.]]);
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    layer: Layer,
}

impl Linear {
    /// `weight` is `[outputs, inputs]` and `bias` is `[outputs]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { layer: Layer::linear(&weight, bias.as_ref()), weight, bias }
    }

    /// The weight, `[outputs, inputs]`, without the update of any adapter.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The summed loss of this layer's outputs as logits, against integer targets. Without a bias or an
    /// adapter this is [`super::loss::linear_cross_entropy_sum`], and the logits never exist all at once.
    pub fn cross_entropy_sum(&self, x: &Tensor, target: &Tensor) -> Result<Tensor> {
        self.cross_entropy_sum_with(x, target, LogitScale::NONE)
    }

    /// [`cross_entropy_sum`](Self::cross_entropy_sum) for a model that scales or caps its logits.
    pub fn cross_entropy_sum_with(
        &self,
        x: &Tensor,
        target: &Tensor,
        scale: LogitScale,
    ) -> Result<Tensor> {
        self.layer.call(x, |x| match (&self.bias, self.layer.adapter()) {
            (None, None) => scaled_linear_cross_entropy_sum(
                x,
                &self.weight,
                self.layer.token_rows(),
                target,
                scale,
            ),
            _ => {
                let counted = integers("the targets of a cross-entropy", target)?
                    .into_iter()
                    .filter(|id| *id != IGNORED);
                cross_entropy(&self.compute(x)?.apply(&scale)?, target)? * counted.count() as f64
            }
        })
    }

    fn compute(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.product(x)?;
        let Some(own) = self.layer.token_rows() else { return Ok(y) };
        let pick = |bias: &Tensor| {
            let ids = Tensor::from_iter(own.ids.iter().map(|id| *id as u32), bias.device())?;
            bias.contiguous()?.index_select(&ids, 0)
        };
        let bias = self.bias.as_ref().map(pick).transpose()?;
        let rows = Self { weight: own.rows.clone(), bias, layer: Layer::default() };
        own.spliced(&y, &rows.product(x)?, D::Minus1)
    }

    fn product(&self, x: &Tensor) -> Result<Tensor> {
        let (outputs, inputs) = self.weight.dims2()?;
        let Some((_, outer)) = x.dims().split_last().filter(|(width, _)| **width == inputs) else {
            refuse!("a linear layer of {inputs} inputs cannot take {:?}", x.shape());
        };
        if let Some(bias) = self.bias.as_ref().filter(|bias| bias.dims() != [outputs]) {
            refuse!("a linear layer of {outputs} outputs cannot have a bias of {:?}", bias.shape());
        }
        let (rows, shape) = (outer.iter().product(), [outer, &[outputs]].concat());
        let adapter = self.layer.adapter();
        let Some((x, weight)) = for_product(x, &self.weight)? else {
            let x = x.reshape((rows, inputs))?;
            let y = x.matmul(&self.weight.to_dtype(x.dtype())?.t()?)?;
            let y =
                adapter.iter().try_fold(y, |y, adapter| y + adapter.plain(&x)?)?.reshape(shape)?;
            return self
                .bias
                .iter()
                .try_fold(y, |y, bias| y.broadcast_add(&bias.to_dtype(x.dtype())?));
        };
        let bias = self.bias.as_ref().map(Tensor::contiguous).transpose()?;
        let mut y = Buffer::like(&x, rows * outputs, |y| {
            let values = weight.values()?;
            let (x, values, bias) =
                (read(&x)?, read(&values)?, bias.as_ref().map(read).transpose()?);
            let bias = bias.as_ref().map_or(x.input().none_like(), Reading::input);
            kernels::matmul(weight.forward(rows), x.input(), values.input(), bias, y)
        })?;
        let update = adapter.map(|adapter| adapter.add_to(&x, rows, y.output(true))).transpose()?;
        let (update, update_inputs) = update.unzip();
        let (has_bias, first_of_update) = (bias.is_some(), 2 + usize::from(bias.is_some()));
        // The input is needed only for the weight's gradient.
        let (saved_x, saved_weight) =
            (weight.stored.track_op().then(|| Saved::of(&x)), weight.detach());
        record(
            [&x, &weight.stored].into_iter().chain(&bias).chain(update_inputs.iter().flatten()),
            y,
            shape,
            move |dy, input_grads| {
                let (dy, no_bias) = (dy.input(), dy.input().none_like());
                // The weight's gradient comes first, so that a recomputed input is freed before the input's
                // gradient takes as much memory.
                if let Some(x) = saved_x.filter(|_| input_grads.wants(1)) {
                    let x = x.get()?;
                    saved_weight.gradient(
                        rows,
                        dy,
                        read(&x)?.input(),
                        input_grads.term(1)?.output(),
                    )?;
                }
                if input_grads.wants(0) {
                    let (product, values) =
                        (saved_weight.input_gradient(rows), saved_weight.values()?);
                    kernels::matmul(
                        product,
                        dy,
                        read(&values)?.input(),
                        no_bias,
                        input_grads.term(0)?.output(),
                    )?;
                }
                if has_bias && input_grads.wants(2) {
                    kernels::sum_rows(dy, input_grads.term(2)?.output())?;
                }
                update.map_or(Ok(()), |update| update.backward(dy, input_grads, first_of_update))
            },
        )
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.layer.call(x, |x| self.compute(x))
    }
}

/// A linear layer with the weights `weight` and `bias`, which are initialised as in `candle_nn`.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// [`linear`] without the bias.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// [`linear`] with or without the bias.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let stock = candle_nn::linear_b(in_dim, out_dim, bias, vb)?;
    Ok(Linear::new(stock.weight().clone(), stock.bias().cloned()))
}
