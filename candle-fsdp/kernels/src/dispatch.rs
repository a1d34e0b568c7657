//! The list of kernels. Each runs its CPU or its GPU version, by where its arguments' memory is.

use std::ops::Range;

use crate::cpu::{self, Target, Values};
use crate::gpu::{self, Span, SpanMut, fault};
use crate::{
    AdamWStep, Attention, Code, Conv3d, Dropout, Fp8Run, LogitScale, Mask, Norm, Product, Rope,
    Rows, Strided, Windows,
};

/// What a kernel reads.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    Cpu(Values<'a>),
    Gpu(Span<'a>),
}

/// What a kernel overwrites or adds to.
pub enum Output<'a> {
    Cpu(Target<'a>),
    Gpu(SpanMut<'a>),
}

impl<'a> Input<'a> {
    pub fn on_cpu(self) -> gpu::Result<Values<'a>> {
        match self {
            Self::Cpu(values) => Ok(values),
            Self::Gpu(_) => Err(fault("reading on the CPU", "the memory is a GPU's")),
        }
    }

    pub fn on_gpu(self) -> gpu::Result<Span<'a>> {
        match self {
            Self::Gpu(span) => Ok(span),
            Self::Cpu(_) => Err(fault("reading on a GPU", "the memory is the CPU's")),
        }
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Cpu(values) => Self::Cpu(values.slice(range)),
            Self::Gpu(span) => Self::Gpu(span.slice(range)),
        }
    }

    pub fn count(self) -> usize {
        match self {
            Self::Cpu(values) => values.len(),
            Self::Gpu(span) => span.count(),
        }
    }

    /// Stands for an optional input that is left out.
    pub fn none_like(self) -> Self {
        self.slice(0..0)
    }
}

impl<'a> Output<'a> {
    pub fn on_cpu(self) -> gpu::Result<Target<'a>> {
        match self {
            Self::Cpu(target) => Ok(target),
            Self::Gpu(_) => Err(fault("writing on the CPU", "the memory is a GPU's")),
        }
    }

    pub fn on_gpu(self) -> gpu::Result<SpanMut<'a>> {
        match self {
            Self::Gpu(span) => Ok(span),
            Self::Cpu(_) => Err(fault("writing on a GPU", "the memory is the CPU's")),
        }
    }

    /// [`Self::slice`] that keeps the lifetime.
    pub fn narrow(self, range: Range<usize>) -> Self {
        match self {
            Self::Cpu(mut target) => {
                target.take_front(range.start);
                Self::Cpu(target.take_front(range.len()))
            }
            Self::Gpu(span) => Self::Gpu(span.narrow(range)),
        }
    }

    pub fn slice(&mut self, range: Range<usize>) -> Output<'_> {
        match self {
            Self::Cpu(target) => Output::Cpu(target.slice(range)),
            Self::Gpu(span) => Output::Gpu(span.slice(range)),
        }
    }
}

/// Whether all are the same stream. Two of candle's devices on one GPU are two streams, and nothing orders
/// their work.
fn on_one_stream(streams: &[&dyn gpu::Gpu]) -> bool {
    streams.iter().all(|stream| std::ptr::addr_eq(*stream, streams[0]))
}

/// Declares `name(settings; inputs; outputs)`, which `cpu::module` and `gpu::module` both have.
macro_rules! kernels {
    ($($(#[$doc:meta])* $module:ident::$name:ident($($setting:ident: $type:ty),*; $($input:ident),*; $($output:ident),+);)*) => {$(
        $(#[$doc])*
        #[allow(clippy::too_many_arguments, unreachable_patterns)]
        pub fn $name($($setting: $type,)* $($input: Input,)* $($output: Output),+) -> gpu::Result {
            match ($($input,)* $($output,)+) {
                ($(Input::Cpu($input),)* $(Output::Cpu($output),)+) => {
                    if !crate::memory::ledger::is_kept() {
                        cpu::$module::$name($($setting,)* $($input,)* $($output),+);
                    }
                    Ok(())
                }
                ($(Input::Gpu($input),)* $(Output::Gpu($output),)+) if on_one_stream(&[$($input.stream(),)* $($output.stream()),+]) => gpu::$module::$name($($setting,)* $($input,)* $($output),+),
                _ => Err(fault(stringify!($name), "its tensors are not all on one device")),
            }
        }
    )*};
}

kernels! {
    /// Copies `x`, converting it to the dtype of `out`.
    pointwise::copy(; x; out);
    /// `x * factor`, converted to the dtype of `out`.
    pointwise::scale(factor: f32; x; out);
    /// Writes zeros, or adds them.
    pointwise::clear(;; out);
    /// Multiplies f32 `values`, in place, by the one element of `factor`.
    pointwise::scale_in_place(; factor; values);
    pointwise::add(; a, b; out);
    /// GELU, in its tanh form.
    pointwise::gelu(; x; y);
    /// Turns the gradient of `y` into that of `x`, in place.
    pointwise::gelu_backward(; x; gradient);
    /// GELU, in its exact form.
    pointwise::gelu_erf(; x; y);
    pointwise::gelu_erf_backward(; x; gradient);
    /// `gelu(gate) * up`, in the tanh form.
    pointwise::gelu_mul(; gate, up; y);
    /// Turns the gradient of `y` into that of `gate`, in place, and writes that of `up`.
    pointwise::gelu_mul_backward(; gate, up; gradient, d_up);
    /// `silu(gate) * up`.
    pointwise::silu_mul(; gate, up; y);
    pointwise::silu_mul_backward(; gate, up; gradient, d_up);
    /// `y = residual + x * gate`, where each group of rows has its own row of `gate`.
    pointwise::gated_add(rows: Rows; residual, x, gate; y);
    pointwise::gated_add_backward(rows: Rows; x, gate, dy; dx, d_gate);

    dropout::dropout(mask: Dropout; x; y);

    /// `a · b + bias`. The bias must be empty if the output is added to.
    matmul::matmul(product: Product; a, b, bias; out);
    /// `count` products, whose operands and results lie one after another. The results are f32.
    matmul::matmuls(product: Product, count: usize; a, b; out);
    /// The columns of the images, with zeros for padding.
    unfold::unfold(windows: Windows; images; columns);
    /// The transpose of [`unfold`]: each pixel gets the sum of its places in the columns, plus its channel's bias.
    /// The bias may be empty.
    unfold::fold(windows: Windows; columns, bias; images);
    /// The convolution at the newest frame, plus the bias and the residual, as f32. The residual may be empty, and
    /// so may the oldest frames, which then count as zeros.
    conv3d::conv3d(conv: Conv3d; oldest, older, newest, filters, bias, residual; out);
    /// `silu(x / max(‖x‖, 1e-12) · √width · scale)`, of rows that are as long as `scale`.
    conv3d::norm_silu(; x, scale; y);
    /// The sum of the rows of `x`, which are as long as `out`.
    reduce::sum_rows(; x; out);
    /// Writes the sum of the squares of `x` into one element.
    reduce::sum_of_squares(; x; out);

    /// Adds [`cpu::digest_term`] of each element, as an f32 at its index from `first_index` on, to the
    /// wrapping `u64` that the two f32 elements of `sum` hold.
    digest::digest(first_index: u64; x; sum);

    /// RMS norm or layer norm. `shift` may be empty.
    norm::norm(settings: Norm; x, scale, shift; y);
    /// The gradients of the scale and of the shift may be empty, if they are not wanted.
    norm::norm_backward(settings: Norm; x, scale, dy; dx, d_scale, d_shift);
    rope::rope(settings: Rope; x, cos, sin; y);
    softmax::softmax(width: usize; x; y);
    softmax::softmax_backward(width: usize; y, dy; dx);
    /// The summed loss of f32 `logits`, which have a row for each target. The gradient replaces the logits.
    /// A row with no target counts for nothing.
    softmax::cross_entropy(targets: &[Option<usize>], scale: LogitScale;; logits, loss);

    /// Row `i` of `out` is row `rows[i]` of `table`.
    lookup::take_rows(rows: &[usize], width: usize; table; out);
    /// Row `i` of `source` is added to row `rows[i]` of the table, if it has one. The rest is zeros.
    lookup::spread_rows(rows: &[Option<usize>], width: usize; source; table);
    /// Copies runs from the start of `x` to the start of `out`, and leaves the rest of `out` alone. From f32
    /// to f32 it keeps every bit, which `copy` does not promise of a NaN.
    lookup::copy_strided(runs: Strided; x; out);

    /// `log_sums` gets the log of each softmax's denominator, as f32, at [`crate::Segment::row_of`]. That
    /// is all that the backward pass keeps of the scores. `bias` is empty unless `sizes` has its strides.
    attention::attention(sizes: &Attention, mask: &Mask; q, k, v, bias; y, log_sums);
    /// `d_bias` is empty if it is not wanted.
    attention::attention_backward(sizes: &Attention, mask: &Mask; q, k, v, bias, y, log_sums, dy; dq, dk, dv, d_bias);

    /// Encodes `x`, padded with zeros, as many runs as `words` has room for. Run number `unread` may be
    /// left unwritten.
    fp8::fp8_encode(run: Fp8Run, unread: Option<usize>; x; words);
    /// Decodes the runs in `words`, one after another, until `out` is full.
    fp8::fp8_decode(run: Fp8Run; words; out);
    /// The sum of the runs in `words`, in order. `exact`, padded with zeros, is added in place of run
    /// number `own`.
    fp8::fp8_sum(run: Fp8Run, own: usize; words, exact; out);

    /// Widens the blocks in `words`, one after another, until `out` is full.
    codes::dequantize(code: Code; words; out);

    /// One AdamW step, which updates the three f32 outputs in place.
    adamw::adamw(step: AdamWStep; gradient; weights, first, second);
    /// The same with [`crate::Moments8`]. `first_index` is the place of the first element in its weight.
    adamw::adamw_8bit(step: AdamWStep, first_index: u64; gradient; weights, moments);
}
