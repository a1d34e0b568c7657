//! The sizes and options that the CPU's and the GPU's kernels share.

/// The types that kernels read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    Bf16,
    F16,
}

impl Float {
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// Rows of `width` elements, in `groups` equal runs that each share one row of parameters.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub count: usize,
    pub width: usize,
    pub groups: usize,
}

impl Rows {
    pub(crate) fn of(len: usize, width: usize) -> Self {
        Self { count: len.checked_div(width).unwrap_or(0), width, groups: 1 }
    }

    pub(crate) fn per_group(self) -> usize {
        self.count / self.groups.max(1)
    }
}

/// `count` runs of `width` elements, which start `strides` apart in the input and in the output.
#[derive(Clone, Copy, Debug)]
pub struct Strided {
    pub count: usize,
    pub width: usize,
    pub strides: [usize; 2],
}

impl Strided {
    /// One run of `len` elements.
    pub fn whole(len: usize) -> Self {
        Self { count: 1, width: len, strides: [len; 2] }
    }
}

/// An `m` by `k` matrix times a `k` by `n` one. Each is row-major, or stored as its transpose.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub sizes: [usize; 3],
    pub transposed: [bool; 2],
}

impl Product {
    /// `y = x · wᵀ`, of a linear layer.
    pub fn forward(rows: usize, inputs: usize, outputs: usize) -> Self {
        Self { sizes: [rows, inputs, outputs], transposed: [false, true] }
    }

    /// `dx = dy · w`.
    pub fn input_gradient(rows: usize, inputs: usize, outputs: usize) -> Self {
        Self { sizes: [rows, outputs, inputs], transposed: [false, false] }
    }

    /// `dw = dyᵀ · x`.
    pub fn weight_gradient(rows: usize, inputs: usize, outputs: usize) -> Self {
        Self { sizes: [outputs, rows, inputs], transposed: [true, false] }
    }
}

/// `y = normalize(x) * (scale_offset + scale) + shift`, where each group of rows has its own row of both.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub rows: Rows,
    pub remove_mean: bool,
    pub eps: f32,
    pub scale_offset: f32,
}

/// What a loss does to each logit first: `cap * tanh(logit * factor / cap)`, or without a cap `logit * factor`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogitScale {
    pub factor: f32,
    pub cap: Option<f32>,
}

impl LogitScale {
    pub const NONE: Self = Self { factor: 1., cap: None };
}

/// Rotates pairs of channels of `[batch, outer heads, tokens, inner heads, head size]`. One of the two
/// counts of heads is 1, which covers both usual layouts. The tables have `pairs` elements for each token.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    pub outer_heads: usize,
    pub tokens: usize,
    pub inner_heads: usize,
    pub head_size: usize,
    /// How many pairs turn. They are the first channels of a head, and the others are copied.
    pub pairs: usize,
    /// Whether a pair's channels are neighbours, not `pairs` apart.
    pub interleaved: bool,
    /// The stride from one sample's angles to the next one's, or zero if all samples share them.
    pub table_stride: usize,
    /// Whether to rotate the other way, which gives the gradient.
    pub backwards: bool,
}

/// A dropout mask. Element `i` is kept if word `i` of the ChaCha8 stream of `key` is at least `threshold`.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub key: [u8; 32],
    pub threshold: u32,
    /// Multiplies the elements that are kept.
    pub factor: f32,
}

/// The settings of one AdamW step.
#[derive(Clone, Copy, Debug)]
pub struct AdamWStep {
    /// The step's number, counted from 1.
    pub number: u64,
    pub lr: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    /// Multiplies the gradient first: clipping without a pass of its own.
    pub gradient_scale: f64,
}

impl AdamWStep {
    /// `[keep, rate, unbias, new1, beta2, new2, eps, scale]` in
    ///
    /// ```text
    /// first += (g * scale - first) * new1
    /// second = second * beta2 + (g * scale)^2 * new2
    /// weight = weight * keep - rate * first / (sqrt(second) * unbias + eps)
    /// ```
    pub fn coefficients(self) -> [f64; 8] {
        let Self { number, lr, beta1, beta2, eps, weight_decay, gradient_scale } = self;
        let rate = lr / (1. - beta1.powf(number as f64));
        let unbias = (1. - beta2.powf(number as f64)).powf(-0.5);
        [1. - lr * weight_decay, rate, unbias, 1. - beta1, beta2, 1. - beta2, eps, gradient_scale]
    }

    /// What is hashed for the rounding of the element at `index`. The next element's is one more.
    pub(crate) fn salt(self, index: u64) -> u32 {
        (self.number as u32).wrapping_mul(0x9e37_79b9).wrapping_add(index as u32)
    }
}

/// AdamW's moments in eight bits each. A block is kept in f32 words: the largest magnitude of its first moments,
/// the largest root of its second moments, a signed byte `a` for each first moment, and a byte `b` for each root.
///
/// A first moment is `a · |a| / 127²` of its largest, and a root is `b² / 255²` of its largest. The squares give
/// small moments finer steps. Bytes are rounded stochastically, since a second moment changes by less than one
/// of those steps in an update, and the nearest byte would never move.
pub struct Moments8;

impl Moments8 {
    pub const BLOCK: usize = 256;
    pub const WORDS: usize = 2 + 2 * Self::BLOCK / size_of::<f32>();
}
