//! A gradient that is summed in place.

use candle_core::Result;
use candle_fsdp_kernels::{self as kernels, Input, Output};
use parking_lot::Mutex;

use super::{Buffer, Float, Place};

/// A sum of gradients. It holds no memory until the first term arrives, and never adds that term to zeros.
pub(crate) struct Accumulator {
    place: Place,
    float: Float,
    len: usize,
    /// The partial sums. There is more than one only after a kernel has had several terms at once.
    parts: Mutex<Vec<Buffer>>,
}

/// The sum so far, or fresh memory, on loan to a kernel. Dropping it gives it back.
pub(crate) struct Term<'a> {
    home: Option<&'a Accumulator>,
    /// `None` only while the term is being dropped.
    buffer: Option<Buffer>,
    add: bool,
}

impl Accumulator {
    pub fn new(place: &Place, float: Float, len: usize) -> Self {
        Self { place: place.clone(), float, len, parts: Mutex::default() }
    }

    pub fn empty_like(&self) -> Self {
        Self::new(&self.place, self.float, self.len)
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The memory that the sum holds.
    pub fn bytes(&self) -> usize {
        self.parts.lock().len() * self.len * self.float.size()
    }

    pub fn take(&self) -> Result<Option<Buffer>> {
        let mut parts = std::mem::take(&mut *self.parts.lock()).into_iter();
        let Some(mut sum) = parts.next() else { return Ok(None) };
        parts.try_for_each(|part| kernels::copy(part.input(), sum.output(true)))?;
        Ok(Some(sum))
    }

    /// The caller must write the whole of [`Term::output`].
    pub fn term(&self) -> Result<Term<'_>> {
        let sum = self.take()?;
        let add = sum.is_some();
        let buffer = sum.map_or_else(|| Buffer::unfilled(&self.place, self.float, self.len), Ok)?;
        Ok(Term { home: Some(self), buffer: Some(buffer), add })
    }

    pub fn add_copy(&self, values: Input) -> Result<()> {
        kernels::copy(values, self.term()?.output())
    }

    pub fn add(&self, term: Buffer) -> Result<()> {
        let mut parts = self.parts.lock();
        if parts.is_empty() && term.float() == self.float {
            parts.push(term);
            return Ok(());
        }
        drop(parts);
        self.add_copy(term.input())
    }

    /// Lets `work` add to the sum, which starts as zeros and stays where other threads find it.
    pub fn add_in_place(&self, work: impl FnOnce(Output) -> Result<()>) -> Result<()> {
        let mut parts = self.parts.lock();
        if parts.is_empty() {
            parts.push(Buffer::filled(&self.place, self.float, self.len, kernels::clear)?);
        }
        work(parts[0].output(true))
    }
}

impl Term<'_> {
    /// Somewhere for a kernel to write a gradient that nobody wants.
    pub fn discarded(place: &Place, len: usize) -> Result<Self> {
        Ok(Self { home: None, buffer: Some(Buffer::unfilled(place, Float::F32, len)?), add: false })
    }

    pub fn output(&mut self) -> Output<'_> {
        self.buffer.as_mut().expect("the term is not being dropped").output(self.add)
    }
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        if let Some(home) = self.home {
            home.parts.lock().extend(self.buffer.take());
        }
    }
}
