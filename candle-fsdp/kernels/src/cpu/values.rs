//! Slices of any float type, read and written as f32.

use std::borrow::Cow;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::Float;
use crate::cpu::isa::{prefetch, vectorized};

/// How many elements are converted at a time: few enough to stay in the first-level cache.
pub(crate) const STRIP: usize = 1024;

/// A kernel's input.
#[derive(Clone, Copy, Debug)]
pub enum Values<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

/// The memory behind a [`Target`].
#[derive(Debug)]
pub enum ValuesMut<'a> {
    F32(&'a mut [f32]),
    Bf16(&'a mut [bf16]),
    F16(&'a mut [f16]),
}

/// A kernel's output, which it either overwrites or adds to.
#[derive(Debug)]
pub struct Target<'a> {
    pub(crate) values: ValuesMut<'a>,
    pub(crate) add: bool,
}

macro_rules! for_each_type {
    ($kind:ident, $value:expr, $slice:ident => same $body:expr) => {
        match $value {
            $kind::F32($slice) => $kind::F32($body),
            $kind::Bf16($slice) => $kind::Bf16($body),
            $kind::F16($slice) => $kind::F16($body),
        }
    };
    ($kind:ident, $value:expr, $slice:ident => $body:expr) => {
        match $value {
            $kind::F32($slice) => $body,
            $kind::Bf16($slice) => $body,
            $kind::F16($slice) => $body,
        }
    };
}

impl<'a> Values<'a> {
    /// `bytes` must be aligned for the type.
    pub fn from_bytes(float: Float, bytes: &'a [u8]) -> Self {
        match float {
            Float::F32 => Self::F32(bytemuck::cast_slice(bytes)),
            Float::Bf16 => Self::Bf16(bytemuck::cast_slice(bytes)),
            Float::F16 => Self::F16(bytemuck::cast_slice(bytes)),
        }
    }

    pub fn float(self) -> Float {
        match self {
            Self::F32(_) => Float::F32,
            Self::Bf16(_) => Float::Bf16,
            Self::F16(_) => Float::F16,
        }
    }

    /// The values as f32, borrowed if they are f32 already.
    pub(crate) fn floats(self) -> Cow<'a, [f32]> {
        if let Self::F32(values) = self {
            return Cow::Borrowed(values);
        }
        let mut wide = bytemuck::zeroed_vec(self.len());
        Target::set(&mut wide).copy_from(self);
        Cow::Owned(wide)
    }

    pub fn len(self) -> usize {
        for_each_type!(Values, self, slice => slice.len())
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Self {
        for_each_type!(Values, self, slice => same &slice[range])
    }

    pub fn bytes(self) -> &'a [u8] {
        for_each_type!(Values, self, slice => bytemuck::cast_slice(slice))
    }

    /// `scratch.len()` elements from `start`: borrowed if they are f32, widened into `scratch` if not.
    #[inline(always)]
    pub(crate) fn load<'s>(self, start: usize, scratch: &'s mut [f32]) -> &'s [f32]
    where
        'a: 's,
    {
        if let Self::F32(slice) = self {
            return &slice[start..start + scratch.len()];
        }
        self.widen(start, scratch);
        scratch
    }

    /// Fills `out` with the elements from `start`.
    #[inline(always)]
    pub(crate) fn widen(self, start: usize, out: &mut [f32]) {
        match self.slice(start..start + out.len()) {
            Self::F32(slice) => out.copy_from_slice(slice),
            Self::Bf16(slice) => {
                for (out, value) in out.iter_mut().zip(slice) {
                    *out = widen_bf16(*value);
                }
            }
            Self::F16(slice) => slice.convert_to_f32_slice(out),
        }
    }

    /// Prefetches `len` elements from `start`, which may lie past the end.
    #[inline(always)]
    pub(crate) fn prefetch(self, start: usize, len: usize) {
        for_each_type!(Values, self, slice => prefetch_lines(slice, start, len))
    }
}

impl<'a> ValuesMut<'a> {
    /// `bytes` must be aligned for the type.
    pub fn from_bytes(float: Float, bytes: &'a mut [u8]) -> Self {
        match float {
            Float::F32 => Self::F32(bytemuck::cast_slice_mut(bytes)),
            Float::Bf16 => Self::Bf16(bytemuck::cast_slice_mut(bytes)),
            Float::F16 => Self::F16(bytemuck::cast_slice_mut(bytes)),
        }
    }

    pub fn into_bytes(self) -> (Float, &'a mut [u8]) {
        match self {
            Self::F32(values) => (Float::F32, bytemuck::cast_slice_mut(values)),
            Self::Bf16(values) => (Float::Bf16, bytemuck::cast_slice_mut(values)),
            Self::F16(values) => (Float::F16, bytemuck::cast_slice_mut(values)),
        }
    }

    #[inline(always)]
    pub fn slice(&mut self, range: Range<usize>) -> ValuesMut<'_> {
        for_each_type!(ValuesMut, self, slice => same &mut slice[range])
    }
}

impl<'a> Target<'a> {
    pub fn new(values: ValuesMut<'a>, add: bool) -> Self {
        Self { values, add }
    }

    pub fn set(values: &'a mut [f32]) -> Self {
        Self::new(ValuesMut::F32(values), false)
    }

    pub fn len(&self) -> usize {
        for_each_type!(ValuesMut, &self.values, slice => slice.len())
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn slice(&mut self, range: Range<usize>) -> Target<'_> {
        Target::new(self.values.slice(range), self.add)
    }

    pub(crate) fn float(&self) -> Float {
        match self.values {
            ValuesMut::F32(_) => Float::F32,
            ValuesMut::Bf16(_) => Float::Bf16,
            ValuesMut::F16(_) => Float::F16,
        }
    }

    /// Lets `fill` write `scratch.len()` elements from `start`. It writes in place if the target overwrites
    /// f32, and through `scratch` if not.
    #[inline(always)]
    pub(crate) fn write_with(
        &mut self,
        start: usize,
        scratch: &mut [f32],
        fill: impl FnOnce(&mut [f32]),
    ) {
        let (values, is_direct) = match &mut self.values {
            ValuesMut::F32(values) if !self.add => {
                (&mut values[start..start + scratch.len()], true)
            }
            _ => (&mut *scratch, false),
        };
        fill(values);
        if !is_direct {
            self.write(start, scratch);
        }
    }

    /// Lets `change` rewrite `scratch.len()` elements from `start`: in place if they are f32, and through
    /// `scratch` if not. The target must be one that is overwritten.
    #[inline(always)]
    pub(crate) fn update_with(
        &mut self,
        start: usize,
        scratch: &mut [f32],
        change: impl FnOnce(&mut [f32]),
    ) {
        assert!(!self.add);
        match &self.values {
            ValuesMut::F32(_) => {}
            ValuesMut::Bf16(values) => Values::Bf16(values).widen(start, scratch),
            ValuesMut::F16(values) => Values::F16(values).widen(start, scratch),
        }
        self.write_with(start, scratch, change);
    }

    /// As [`Values::prefetch`].
    #[inline(always)]
    pub(crate) fn prefetch(&self, start: usize, len: usize) {
        for_each_type!(ValuesMut, &self.values, slice => prefetch_lines(slice, start, len))
    }

    /// The target's memory, for a caller that overwrites it with bytes.
    pub fn into_bytes(self) -> &'a mut [u8] {
        self.values.into_bytes().1
    }

    /// Turns a target that is to be overwritten into zeros that are to be added to.
    pub(crate) fn start_adding(&mut self) {
        if !self.add {
            for_each_type!(ValuesMut, &mut self.values, slice => bytemuck::fill_zeroes(slice));
            self.add = true;
        }
    }

    /// Sets or adds `source`, converting it, on the calling thread.
    pub fn copy_from(&mut self, source: Values) {
        assert_eq!(self.len(), source.len());
        vectorized(
            #[inline(always)]
            || match (&mut self.values, source, self.add) {
                (_, Values::F32(source), _) => self.write(0, source),
                (ValuesMut::F32(out), _, false) => source.widen(0, out),
                (ValuesMut::Bf16(out), Values::Bf16(source), false) => out.copy_from_slice(source),
                _ => {
                    let mut strip = [0.; STRIP];
                    for at in (0..source.len()).step_by(STRIP) {
                        let len = STRIP.min(source.len() - at);
                        self.write(at, source.load(at, &mut strip[..len]));
                    }
                }
            },
        )
    }

    /// The target's memory, for a kernel that works in place. The target must be f32.
    pub(crate) fn into_floats(self) -> &'a mut [f32] {
        let ValuesMut::F32(values) = self.values else { panic!("this kernel updates only f32") };
        values
    }

    /// Splits off the first `len` elements.
    pub(crate) fn take_front(&mut self, len: usize) -> Target<'a> {
        fn front<'a, T>(slice: &mut &'a mut [T], len: usize) -> &'a mut [T] {
            let (front, rest) = std::mem::take(slice).split_at_mut(len);
            *slice = rest;
            front
        }
        let values = for_each_type!(ValuesMut, &mut self.values, slice => same front(slice, len));
        Target::new(values, self.add)
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, start: usize, source: &[f32]) {
        match (self.values.slice(start..start + source.len()), self.add) {
            (ValuesMut::F32(out), false) => out.copy_from_slice(source),
            (ValuesMut::F32(out), true) => crate::cpu::math::add_to(out, source),
            (ValuesMut::Bf16(out), false) => {
                for (out, value) in out.iter_mut().zip(source) {
                    *out = round_to_bf16(*value);
                }
            }
            (ValuesMut::Bf16(out), true) => {
                for (out, value) in out.iter_mut().zip(source) {
                    *out = round_to_bf16(widen_bf16(*out) + value);
                }
            }
            (ValuesMut::F16(out), false) => out.convert_from_f32_slice(source),
            (ValuesMut::F16(out), true) => {
                for (out, value) in out.iter_mut().zip(source) {
                    *out = f16::from_f32(out.to_f32() + value);
                }
            }
        }
    }
}

#[inline(always)]
fn prefetch_lines<T>(slice: &[T], start: usize, len: usize) {
    for at in (start..start + len).step_by(64 / size_of::<T>()) {
        prefetch(slice.as_ptr().wrapping_add(at));
    }
}

// `half`'s own bf16 conversions branch, which keeps loops over them from being vectorised.

#[inline(always)]
fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn round_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let to_nearest_even = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
    let quiet_nan = bits | 0x0040_0000;
    bf16::from_bits(((if value.is_nan() { quiet_nan } else { to_nearest_even }) >> 16) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounding_is_that_of_the_half_crate() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(high << 16 | low);
                let (got, want) = (round_to_bf16(value), bf16::from_f32(value));
                assert_eq!(got.to_bits(), want.to_bits(), "{value:e}");
            }
        }
    }
}
