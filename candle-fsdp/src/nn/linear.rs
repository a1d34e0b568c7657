use candle_core::{Module, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Product};
use candle_nn::VarBuilder;

use super::operand::for_kernel;
use crate::autograd::record;
use crate::error::refuse;
use crate::memory::{Buffer, Reading, read};

/// `y = x · weightᵀ + bias`, from `[..., inputs]` to `[..., outputs]`.
///
/// Backward computes only the gradients that are wanted, so none for a frozen weight, and writes that
/// of a sharded weight straight into the buffer that is reduced.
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
}

impl Linear {
    /// `weight` is `[outputs, inputs]` and `bias` is `[outputs]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias }
    }

    /// The weight, `[outputs, inputs]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (outputs, inputs) = self.weight.dims2()?;
        let Some((_, outer)) = x.dims().split_last().filter(|(width, _)| **width == inputs) else {
            refuse!("a linear layer of {inputs} inputs cannot take {:?}", x.shape());
        };
        if let Some(bias) = self.bias.as_ref().filter(|bias| bias.dims() != [outputs]) {
            refuse!("a linear layer of {outputs} outputs cannot have a bias of {:?}", bias.shape());
        }
        let (rows, shape) = (outer.iter().product(), [outer, &[outputs]].concat());
        let Some([x, weight]) = for_kernel([x, &self.weight])? else {
            let y = x
                .reshape((rows, inputs))?
                .matmul(&self.weight.to_dtype(x.dtype())?.t()?)?
                .reshape(shape)?;
            return self
                .bias
                .iter()
                .try_fold(y, |y, bias| y.broadcast_add(&bias.to_dtype(x.dtype())?));
        };
        let bias = self.bias.as_ref().map(Tensor::contiguous).transpose()?;
        let y = Buffer::like(&x, rows * outputs, |y| {
            let (x, weight, bias) =
                (read(&x)?, read(&weight)?, bias.as_ref().map(read).transpose()?);
            let bias = bias.as_ref().map_or(x.input().none_like(), Reading::input);
            kernels::matmul(
                Product::forward(rows, inputs, outputs),
                x.input(),
                weight.input(),
                bias,
                y,
            )
        })?;
        // The input is needed only for the weight's gradient.
        let (saved_x, saved_weight) = (weight.track_op().then(|| x.detach()), weight.detach());
        record([&x, &weight].into_iter().chain(&bias), y, shape, move |dy, sinks| {
            let (dy, no_bias) = (dy.input(), dy.input().none_like());
            if sinks.wants(0) {
                let product = Product::input_gradient(rows, inputs, outputs);
                kernels::matmul(
                    product,
                    dy,
                    read(&saved_weight)?.input(),
                    no_bias,
                    sinks.term(0)?.output(),
                )?;
            }
            if let Some(x) = saved_x.filter(|_| sinks.wants(1)) {
                let product = Product::weight_gradient(rows, inputs, outputs);
                kernels::matmul(product, dy, read(&x)?.input(), no_bias, sinks.term(1)?.output())?;
            }
            if sinks.wants(2) {
                kernels::sum_rows(dy, sinks.term(2)?.output())?;
            }
            Ok(())
        })
    }
}

/// A linear layer with the weights `weight` and `bias`, which start as `candle_nn`'s do.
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
