//! Borrowed and owned memory of a GPU.
//!
//! A borrow ends on the host long before the kernel that it was for has run. That is sound because
//! every later use of the memory, and its release, is queued on the same stream.

use std::any::Any;
use std::ops::Range;

use bytemuck::Pod;

use super::{Gpu, Result};
use crate::Float;
use crate::cpu::{Values, ValuesMut};

/// Elements that kernels may read.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(super) gpu: &'a dyn Gpu,
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) float: Float,
}

/// Elements that kernels overwrite or add to.
pub struct SpanMut<'a> {
    pub(super) span: Span<'a>,
    pub(super) add: bool,
}

impl<'a> Span<'a> {
    /// Views host memory as a span, for a `gpu` whose memory is the host's.
    pub(super) fn on_host(gpu: &'a dyn Gpu, values: Values<'a>) -> Self {
        let address = values.bytes().as_ptr().expose_provenance() as u64;
        Self { gpu, address, len: values.len(), float: values.float() }
    }

    pub(crate) fn stream(self) -> &'a dyn Gpu {
        self.gpu
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub(crate) fn count(self) -> usize {
        self.len
    }

    /// How many bytes the elements take up.
    pub fn bytes(self) -> usize {
        self.len * self.float.size()
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self {
            address: self.address + (range.start * self.float.size()) as u64,
            len: range.len(),
            ..self
        }
    }

    /// The same elements, for kernels on another stream of the same GPU.
    ///
    /// # Safety
    /// That stream must wait for what has written them, and they must be left alone, and not be freed,
    /// until it has run those kernels.
    pub unsafe fn on(self, stream: &'a dyn Gpu) -> Self {
        Self { gpu: stream, ..self }
    }
}

impl<'a> SpanMut<'a> {
    /// Views host memory as a span, for a `gpu` whose memory is the host's.
    pub(super) fn on_host(gpu: &'a dyn Gpu, values: ValuesMut<'a>, add: bool) -> Self {
        let (float, bytes) = values.into_bytes();
        let address = bytes.as_mut_ptr().expose_provenance() as u64;
        Self { span: Span { gpu, address, len: bytes.len() / float.size(), float }, add }
    }

    pub(crate) fn stream(&self) -> &'a dyn Gpu {
        self.span.gpu
    }

    pub fn address(&self) -> u64 {
        self.span.address
    }

    pub fn narrow(self, range: Range<usize>) -> Self {
        Self { span: self.span.slice(range), ..self }
    }

    pub fn slice(&mut self, range: Range<usize>) -> SpanMut<'_> {
        SpanMut { span: self.span.slice(range), add: self.add }
    }

    /// # Safety
    /// As for [`Span::on`].
    pub unsafe fn on(self, stream: &'a dyn Gpu) -> Self {
        Self { span: Span { gpu: stream, ..self.span }, ..self }
    }
}

/// Working memory, whose contents start out arbitrary.
pub struct Scratch<'a> {
    span: Span<'a>,
    _owner: Box<dyn Any + Send>,
}

impl<'a> Scratch<'a> {
    pub fn new(gpu: &'a dyn Gpu, float: Float, len: usize) -> Result<Self> {
        let (address, owner) = gpu.allocate(len * float.size())?;
        Ok(Self { span: Span { gpu, address, len, float }, _owner: owner })
    }

    /// Integers of 32 or 64 bits, for a kernel. They are typed as floats only to have a size.
    pub(super) fn of_indices(gpu: &'a dyn Gpu, indices: &[impl Pod]) -> Result<Self> {
        let scratch = Self::new(gpu, Float::F32, size_of_val(indices) / Float::F32.size())?;
        // SAFETY: the memory is new, and as long as the indices.
        unsafe { gpu.upload(bytemuck::cast_slice(indices), scratch.span.address)? };
        Ok(scratch)
    }

    /// Wraps memory that belongs to someone else.
    pub(super) fn borrowed(span: Span<'a>) -> Self {
        Self { span, _owner: Box::new(()) }
    }

    /// `values` as `float`: borrowed if they have that dtype, and otherwise a converted copy.
    pub(super) fn converted(values: Span<'a>, float: Float) -> Result<Self> {
        if values.float == float {
            return Ok(Self::borrowed(values));
        }
        let mut copy = Self::new(values.gpu, float, values.len)?;
        super::pointwise::copy(values, copy.output(false))?;
        Ok(copy)
    }

    pub fn input(&self) -> Span<'_> {
        self.span
    }

    /// The memory as a kernel's output. It must not be borrowed, as the result of `converted` may be.
    pub fn output(&mut self, add: bool) -> SpanMut<'_> {
        SpanMut { span: self.span, add }
    }
}
