//! `cuda.rs` in a build without CUDA, where no stream can exist.

use std::sync::Arc;

use candle_core::{CudaDevice, CudaStorage, Device, Result};
use candle_fsdp_kernels::gpu::{Gpu, Span, SpanMut};

use super::Float;
use crate::error::refuse;

pub(crate) enum Stream {}

impl Stream {
    pub fn of(_: &CudaDevice) -> Result<Arc<Self>> {
        refuse!("candle-fsdp was built without its `cuda` feature")
    }

    pub fn device(&self) -> Device {
        match *self {}
    }

    pub fn gpu(&self) -> &dyn Gpu {
        match *self {}
    }

    pub fn allocate(&self, _: Option<Float>, _: usize) -> Result<CudaStorage> {
        match *self {}
    }

    pub fn span<'a>(&'a self, _: &'a CudaStorage) -> Option<Span<'a>> {
        match *self {}
    }

    pub fn span_mut<'a>(&'a self, _: &'a mut CudaStorage, _: bool) -> Option<SpanMut<'a>> {
        match *self {}
    }
}
