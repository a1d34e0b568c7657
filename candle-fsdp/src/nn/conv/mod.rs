//! Convolutions and transposed convolutions, with `candle_nn`'s configs and weights.
//!
//! They run on the tuned matrix products, in any of the float types, and keep only their input for backward.

mod op;
mod plain;

use candle_core::{Module, Result, Tensor};
use candle_fsdp_kernels::Windows;
use candle_nn::VarBuilder;
pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

use self::op::Convolution;
use super::BatchNorm;
use super::operand::for_kernel;
use crate::error::refuse;

/// What the four configs say. A config's number holds along each of its `axes`.
#[derive(Clone, Copy, Debug)]
struct Settings {
    axes: usize,
    padding: usize,
    stride: usize,
    dilation: usize,
    groups: usize,
    /// `None` unless the convolution is transposed.
    output_padding: Option<usize>,
}

/// Declares a layer, and its constructors with and without a bias. It wraps candle's layer of the same name.
macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident($config:ident: $type:ty), [$($make:ident),+], $axes:expr, $groups:expr, $output_padding:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(candle_nn::$name);

        impl $name {
            /// The bias has an element for each output channel.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $type) -> Self {
                Self(candle_nn::$name::new(weight, bias, config))
            }

            /// The padding, the stride and the other settings.
            pub fn config(&self) -> &$type {
                self.0.config()
            }

            /// The kernels.
            pub fn weight(&self) -> &Tensor {
                self.0.weight()
            }

            /// What is added to each output channel.
            pub fn bias(&self) -> Option<&Tensor> {
                self.0.bias()
            }
        }

        impl Module for $name {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let $config = *self.config();
                let (padding, stride, dilation) = ($config.padding, $config.stride, $config.dilation);
                let (groups, output_padding) = ($groups, $output_padding);
                let settings = Settings { axes: $axes, padding, stride, dilation, groups, output_padding };
                let (convolution, shape) = settings.plan(x, self.weight(), self.bias())?;
                match for_kernel([x])? {
                    Some([x]) => convolution.apply(&x, self.weight(), self.bias(), shape),
                    None => convolution.plain(x, self.weight(), self.bias(), shape),
                }
            }
        }

        $(
            #[doc = concat!("The layer with the weights that `candle_nn::", stringify!($make), "` would ask for.")]
            pub fn $make(
                in_channels: usize,
                out_channels: usize,
                kernel_size: usize,
                $config: $type,
                vb: VarBuilder,
            ) -> Result<$name> {
                if $groups == 0 {
                    refuse!("a convolution needs at least one group");
                }
                candle_nn::$make(in_channels, out_channels, kernel_size, $config, vb).map($name)
            }
        )+
    };
}

convolution! {
    /// A convolution of `[batch, channels, length]`, with a weight of `[outputs, inputs / groups, size]`.
    Conv1d(config: Conv1dConfig), [conv1d, conv1d_no_bias], 1, config.groups, None
}
convolution! {
    /// A convolution of `[batch, channels, height, width]`, with a weight of
    /// `[outputs, inputs / groups, height, width]`.
    Conv2d(config: Conv2dConfig), [conv2d, conv2d_no_bias], 2, config.groups, None
}
convolution! {
    /// A transposed [`Conv1d`], with a weight of `[inputs, outputs / groups, size]`.
    ConvTranspose1d(config: ConvTranspose1dConfig), [conv_transpose1d, conv_transpose1d_no_bias], 1,
    config.groups, Some(config.output_padding)
}
convolution! {
    /// A transposed [`Conv2d`], with a weight of `[inputs, outputs, height, width]`.
    ConvTranspose2d(config: ConvTranspose2dConfig), [conv_transpose2d, conv_transpose2d_no_bias], 2,
    1, Some(config.output_padding)
}

impl Conv2d {
    /// The convolution that gives what this one and then `norm` do in evaluation. It computes with the weights, so
    /// in a sharded model call it in the forward pass.
    pub fn absorb_bn(&self, norm: &BatchNorm) -> Result<Self> {
        self.0.absorb_bn(&norm.to_stock(self.weight().dtype())?).map(Self)
    }
}

impl Settings {
    /// Checks that the shapes fit together. Returns the convolution, and the shape of its result.
    fn plan(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<(Convolution, Vec<usize>)> {
        match self.fitted(x.dims(), weight.dims()) {
            Some(plan) if bias.is_none_or(|bias| bias.dims() == [plan.1[1]]) => Ok(plan),
            _ => refuse!(
                "a convolution with a weight of {:?}, a bias of {:?} and {self:?} cannot take {:?}",
                weight.shape(),
                bias.map(Tensor::shape),
                x.shape()
            ),
        }
    }

    fn fitted(self, x: &[usize], weight: &[usize]) -> Option<(Convolution, Vec<usize>)> {
        let Self { axes, padding, stride, dilation, groups, output_padding } = self;
        let (&[batch, inputs], sizes) = x.split_first_chunk()?;
        let (&[outputs, per_group], kernel) = weight.split_first_chunk()?;
        let (channels, is_transposed) = (per_group * groups, output_padding.is_some());
        let [wanted, made] = if is_transposed { [outputs, channels] } else { [channels, outputs] };
        let has_zero = [&[stride, dilation, groups], weight, sizes].concat().contains(&0);
        if [sizes.len(), kernel.len()] != [axes; 2]
            || has_zero
            || inputs != wanted
            || outputs % groups != 0
        {
            return None;
        }
        let result = |(size, kernel): (&usize, &usize)| {
            let reach = dilation * (kernel - 1) + 1;
            match output_padding {
                None => Some((size + 2 * padding).checked_sub(reach)? / stride + 1),
                Some(more) => ((size - 1) * stride + reach + more).checked_sub(2 * padding),
            }
        };
        let results = sizes.iter().zip(kernel).map(result).collect::<Option<Vec<_>>>()?;
        // One axis is a width, under a height of one.
        let pair = |of: &[usize], height| if axes == 2 { [of[0], of[1]] } else { [height, of[0]] };
        let [image, positions] =
            if is_transposed { [&results[..], sizes] } else { [sizes, &results] };
        let [image, positions, kernel, stride, dilation] =
            [image, positions, kernel, &[stride; 2], &[dilation; 2]].map(|of| pair(of, 1));
        let padding = pair(&[padding; 2], 0);
        let windows =
            Windows { batch, channels, image, positions, kernel, stride, padding, dilation };
        Some((
            Convolution { windows, outputs, groups, is_transposed },
            [&[batch, made], &results[..]].concat(),
        ))
    }
}
