//! The eight-bit numbers, and how runs of them lie in memory.

/// An eight-bit float.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8Format {
    /// PyTorch's `float8_e4m3fn`: four bits of exponent and three of fraction. It has no infinity.
    #[default]
    E4m3,
    /// PyTorch's `float8_e5m2`: twice the range in bits, and twice the rounding error.
    E5m2,
}

impl Fp8Format {
    pub(crate) fn fraction_bits(self) -> u32 {
        match self {
            Self::E4m3 => 3,
            Self::E5m2 => 2,
        }
    }
}

/// A run of `len` values in fp8, kept in f32 words: the largest finite magnitude of each `block` of
/// values, and then a byte for each value. That magnitude becomes the format's largest number.
#[derive(Clone, Copy, Debug)]
pub struct Fp8Run {
    pub format: Fp8Format,
    /// How many values share a scale: at least one.
    pub block: usize,
    /// How many values the run has: at least one.
    pub len: usize,
}

impl Fp8Run {
    pub(crate) fn blocks(self) -> usize {
        self.len.div_ceil(self.block)
    }

    pub fn words(self) -> usize {
        self.blocks() + self.len.div_ceil(size_of::<f32>())
    }
}

/// How a frozen weight is held in eight bits. It is cut into blocks, each kept in f32 words: its scale, and
/// then a byte for each value. A value is the byte's number times the scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Int8,
    Fp8(Fp8Format),
}

impl Code {
    /// The values in a block. Files of fp8 weights have a scale for this many values, or for a multiple.
    pub const BLOCK: usize = 64;

    /// The words that hold `len` values.
    pub fn words(len: usize) -> usize {
        len.div_ceil(Self::BLOCK) * (1 + Self::BLOCK / size_of::<f32>())
    }
}
