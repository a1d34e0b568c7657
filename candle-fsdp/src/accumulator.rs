//! A gradient that is summed in place.

use candle_fsdp_kernels::{Target, Values, pointwise};
use parking_lot::Mutex;

use crate::host::{Buffer, Float};

/// Holds no memory until the first term arrives, and never adds that term to zeros.
#[derive(Debug)]
pub(crate) struct Accumulator {
    float: Float,
    len: usize,
    sum: Mutex<Option<Buffer>>,
}

/// The sum so far, or fresh memory, on loan to a kernel. Dropping it gives it back.
pub(crate) struct Term<'a> {
    home: Option<&'a Accumulator>,
    buffer: Buffer,
    add: bool,
}

impl Accumulator {
    pub fn new(float: Float, len: usize) -> Self {
        Self { float, len, sum: Mutex::new(None) }
    }

    pub fn empty_like(&self) -> Self {
        Self::new(self.float, self.len)
    }

    pub fn take(&self) -> Option<Buffer> {
        self.sum.lock().take()
    }

    /// The caller must write the whole of [`Term::target`].
    pub fn term(&self) -> Term<'_> {
        let sum = self.take();
        let add = sum.is_some();
        Term {
            home: Some(self),
            buffer: sum.unwrap_or_else(|| Buffer::unfilled(self.float, self.len)),
            add,
        }
    }

    pub fn add_values(&self, values: Values) {
        pointwise::copy(values, self.term().target());
    }

    pub fn add(&self, term: Buffer) {
        let mut sum = self.sum.lock();
        match &mut *sum {
            Some(sum) => pointwise::copy(term.values(), sum.target(true)),
            None if term.float() == self.float => *sum = Some(term),
            None => {
                *sum = Some(Buffer::filled(self.float, self.len, |out| {
                    pointwise::copy(term.values(), out)
                }))
            }
        }
    }
}

impl Term<'_> {
    /// Somewhere for a kernel to write a gradient that nobody wants.
    pub fn discarded(len: usize) -> Self {
        Self { home: None, buffer: Buffer::unfilled(Float::F32, len), add: false }
    }

    pub fn target(&mut self) -> Target<'_> {
        self.buffer.target(self.add)
    }
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        if let Some(home) = self.home {
            home.add(std::mem::replace(&mut self.buffer, Buffer::F32(Vec::new())));
        }
    }
}
