//! Users' own fused ops.

use std::any::type_name;

use candle_core::{DType, Device, Result, Shape, Tensor};

use crate::autograd::{InputGrads, Saved, grad_enabled, record};
use crate::error::refuse;
use crate::memory::{Buffer, float_of, read};

/// An op with a backward of its own and any number of inputs, like `torch.autograd.Function`.
///
/// The graph keeps only the tensors that `forward` saves, and frees them as backward passes. The gradient
/// of a sharded weight is added straight into the buffer that is reduced. Both methods may use candle's
/// ops, the layers of [`crate::nn`], or a kernel of yours behind `Tensor::apply_op1_no_bwd`.
///
/// The output, and each input that needs a gradient, is f32, bf16 or f16, on the CPU or on CUDA.
///
/// ```
/// use candle_core::{Device, Result, Tensor, Var};
/// use candle_fsdp::nn::Function;
///
/// /// `a · b²`.
/// struct TimesSquare;
///
/// impl Function for TimesSquare {
///     fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Vec<Tensor>)> {
///         Ok(((&inputs[0] * inputs[1].sqr()?)?, inputs.to_vec()))
///     }
///
///     fn backward(&self, saved: &[Tensor], dy: &Tensor, _: &[bool]) -> Result<Vec<Option<Tensor>>> {
///         let (a, b) = (&saved[0], &saved[1]);
///         Ok(vec![Some((dy * b.sqr()?)?), Some((((dy * a)? * b)? * 2.)?)])
///     }
/// }
///
/// let (a, b) = (Var::new(2f32, &Device::Cpu)?, Var::new(3f32, &Device::Cpu)?);
/// let gradients = TimesSquare.apply(&[&a, &b])?.backward()?;
/// assert_eq!(gradients.get(&b).unwrap().to_scalar::<f32>()?, 12.);
/// # Result::Ok(())
/// ```
pub trait Function: Sized + Send + 'static {
    /// Returns the output, and the tensors to save for [`backward`](Self::backward). The inputs are detached.
    ///
    /// Save a weight as it came, or as a view. It is then freed with its unit's weights and gathered again
    /// for the backward pass, whereas a copy or a cast of it would stay in memory.
    ///
    /// A checkpointed unit runs this twice, and needs the same output both times.
    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Vec<Tensor>)>;

    /// Returns one gradient for each input, with that input's shape and device, in its dtype or in f32.
    /// A gradient may be `None` where `needs_grad` is false, as it is for integers and frozen weights.
    fn backward(
        &self,
        saved: &[Tensor],
        grad_output: &Tensor,
        needs_grad: &[bool],
    ) -> Result<Vec<Option<Tensor>>>;

    /// Runs the op and records it in the graph. Every tensor that needs a gradient must be among `inputs`.
    fn apply(self, inputs: &[&Tensor]) -> Result<Tensor> {
        let name = type_name::<Self>();
        let detached: Vec<Tensor> = inputs.iter().map(|input| input.detach()).collect();
        let (output, saved) = self.forward(&detached)?;
        check_output(name, &output)?;

        // An input that a norm or an activation made is recomputed in backward, not kept.
        let save = |tensor: &Tensor| {
            let input = detached.iter().position(|input| input.id() == tensor.id());
            Saved::of(input.map_or(tensor, |at| inputs[at]))
        };
        let saved: Vec<Saved> = saved.iter().map(save).collect();
        let specs: Vec<InputSpec> = detached.iter().map(InputSpec::of).collect();
        let shape = output.shape().clone();
        // A copy, since the output may share its memory with an input or with a saved tensor.
        let values = Buffer::copy_of(&output)?;
        record(inputs.iter().copied(), values, shape.clone(), move |dy, input_grads| {
            let needs_grad: Vec<bool> = (0..specs.len()).map(|at| input_grads.wants(at)).collect();
            let saved = saved.into_iter().map(Saved::get).collect::<Result<Vec<_>>>()?;
            let gradients = self.backward(&saved, &dy.into_tensor(shape), &needs_grad)?;
            drop(saved);
            add_gradients(name, gradients, &specs, input_grads)
        })
    }
}

/// What an input's gradient is checked against. The input itself may be freed before backward.
struct InputSpec {
    shape: Shape,
    dtype: DType,
    device: Device,
}

impl InputSpec {
    fn of(input: &Tensor) -> Self {
        Self { shape: input.shape().clone(), dtype: input.dtype(), device: input.device().clone() }
    }

    fn accepts(&self, gradient: &Tensor) -> bool {
        *gradient.shape() == self.shape
            && [self.dtype, DType::F32].contains(&gradient.dtype())
            && gradient.device().same_device(&self.device)
    }
}

impl std::fmt::Display for InputSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} on {:?}", self.dtype.as_str(), self.shape, self.device.location())
    }
}

fn check_output(name: &str, output: &Tensor) -> Result<()> {
    if float_of(output.dtype()).is_err() {
        refuse!(
            "the forward of `{name}` must return f32, bf16 or f16, not {}",
            output.dtype().as_str()
        );
    }
    if grad_enabled() && output.track_op() {
        refuse!(
            "the forward of `{name}` used a tensor that needs a gradient but is not among its inputs, \
             so that gradient would be cut; pass the tensor to `apply`, or detach it"
        );
    }
    Ok(())
}

fn add_gradients(
    name: &str,
    gradients: Vec<Option<Tensor>>,
    specs: &[InputSpec],
    input_grads: &InputGrads,
) -> Result<()> {
    if gradients.len() != specs.len() {
        refuse!(
            "the backward of `{name}` returned {} gradient(s) for {} input(s)",
            gradients.len(),
            specs.len()
        );
    }
    for (at, (gradient, spec)) in gradients.into_iter().zip(specs).enumerate() {
        match gradient {
            Some(gradient) if !spec.accepts(&gradient) => refuse!(
                "the backward of `{name}` returned a gradient of {} for input {at}, which is {spec}",
                InputSpec::of(&gradient)
            ),
            Some(gradient) if input_grads.wants(at) => {
                input_grads.add_copy(at, read(&gradient.detach().contiguous()?)?.input())?
            }
            None if input_grads.wants(at) => {
                refuse!(
                    "the backward of `{name}` returned no gradient for input {at}, which needs one"
                )
            }
            _ => {}
        }
    }
    Ok(())
}
