//! A CUDA stream as a [`Gpu`].

mod blas;
pub mod cudnn;
pub mod nvrtc;
mod profile;
mod uploads;

use std::any::Any;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use cudarc::driver::sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
use cudarc::driver::{
    CudaEvent, CudaFunction, CudaSlice, CudaStream, DevicePtr, DeviceRepr, DriverError,
    result as driver, sys,
};
use cudarc::nvrtc::Ptx;

use self::blas::Blas;
use self::cudnn::Cudnn;
pub use self::profile::{Rate, Work, profile};
use self::uploads::Uploads;
use super::{
    AttentionGraph, Direction, Event, Gemm, Gpu, Launch, Result, Role, Span, SpanMut, fault,
};
use crate::Float;

fn during(what: &str) -> impl FnOnce(DriverError) -> candle_core::Error {
    move |cause| fault(what, cause)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Cuda {
    stream: Arc<CudaStream>,
    blas: Blas,
    cudnn: Mutex<Cudnn>,
    uploads: Mutex<Uploads>,
    /// The card's compute capability, such as 90.
    capability: u32,
    /// The instantiations that have run, by their entry's name. Each is compiled when it is first needed.
    functions: Mutex<HashMap<String, CudaFunction>>,
}

impl Cuda {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let (major, minor) =
            stream.context().compute_capability().map_err(during("asking for the GPU's kind"))?;
        let (blas, capability) = (Blas::new(stream.clone())?, (10 * major + minor) as u32);
        let cudnn = Mutex::new(Cudnn::new(stream.clone()));
        Ok(Self {
            stream,
            blas,
            cudnn,
            uploads: Mutex::default(),
            capability,
            functions: Mutex::default(),
        })
    }

    /// Keeps freed memory in the pool. By default the driver gives it back to the system whenever the host
    /// waits for it.
    pub fn keep_memory_pool_warm(&self) -> Result {
        let mut everything = u64::MAX;
        // SAFETY: the device is live, and this attribute is a 64-bit count of bytes.
        let set = unsafe {
            driver::device::get_default_mem_pool(self.stream.context().cu_device()).and_then(
                |pool| {
                    driver::mem_pool::set_attribute(
                        pool,
                        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                        (&raw mut everything).cast(),
                    )
                },
            )
        };
        set.map_err(during("setting up the memory pool"))
    }

    /// Allocates memory without initialising it.
    pub fn unfilled<T: DeviceRepr + Pod>(&self, len: usize) -> Result<CudaSlice<T>> {
        // SAFETY: every bit pattern is a valid `T`.
        let memory = unsafe { self.stream.alloc(len) };
        let bytes = len * size_of::<T>();
        memory.map_err(|cause| fault(&format!("allocating {bytes} bytes on the GPU"), cause))
    }

    /// Loads the instantiation that `entry` names. It stays loaded for as long as this stream lives.
    fn function(&self, entry: &str) -> Result<sys::CUfunction> {
        let mut functions = lock(&self.functions);
        if !functions.contains_key(entry) {
            let cubin = Ptx::from_binary(nvrtc::cached(entry, self.capability)?);
            let module = self.stream.context().load_module(cubin).map_err(during(entry))?;
            functions.insert(entry.into(), module.load_function(entry).map_err(during(entry))?);
        }
        Ok(functions[entry].cu_function())
    }

    /// Memory that was allocated on this stream, whose elements are `float`.
    pub fn span<'a, T>(&'a self, slice: &'a CudaSlice<T>, float: Float) -> Span<'a> {
        assert_eq!(size_of::<T>(), float.size());
        Span { gpu: self, address: slice.device_ptr(&self.stream).0, len: slice.len(), float }
    }

    /// [`Self::span`], to be written.
    pub fn span_mut<'a, T>(
        &'a self,
        slice: &'a mut CudaSlice<T>,
        float: Float,
        add: bool,
    ) -> SpanMut<'a> {
        SpanMut { span: self.span(slice, float), add }
    }

    /// Makes this stream's context the thread's current one, since the driver acts on the calling thread's
    /// context.
    fn bind(&self) -> Result {
        self.stream.context().bind_to_thread().map_err(during("an earlier call to the GPU"))
    }
}

impl Event for CudaEvent {
    fn is_done(&self) -> Result<bool> {
        self.try_is_complete().map_err(during("work on the GPU"))
    }

    fn wait(&self) -> Result {
        self.synchronize().map_err(during("work on the GPU"))
    }
}

// SAFETY: each block is the driver's, and its owner frees it.
unsafe impl Gpu for Cuda {
    fn allocate(&self, bytes: usize) -> Result<(u64, Box<dyn Any + Send>)> {
        let memory = self.unfilled::<u8>(bytes)?;
        let address = memory.device_ptr(&self.stream).0;
        Ok((address, Box::new(memory)))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<(u64, Box<dyn Any + Send>)> {
        let failed = |cause| fault(&format!("pinning {bytes} bytes of host memory"), cause);
        // With no flags. cudarc's default is write-combined memory, which the host reads very slowly.
        // SAFETY: every bit pattern is a valid byte.
        let memory =
            unsafe { self.stream.context().alloc_pinned_with_flags::<u8>(bytes.max(1), 0) };
        let mut memory = memory.map_err(failed)?;
        Ok((memory.as_mut_ptr().map_err(failed)?.expose_provenance() as u64, Box::new(memory)))
    }

    unsafe fn launch(&self, launch: Launch) -> Result {
        let Launch { entry, blocks, threads, mut arguments, bytes } = launch;
        self.bind()?;
        let (function, mut parameters) =
            (self.function(&entry)?, [(&raw mut arguments).cast::<c_void>()]);
        let (grid, block, stream) = ((blocks, 1, 1), (threads, 1, 1), self.stream.cu_stream());
        // SAFETY: every kernel takes one `Arguments` by value, which the driver copies at once. The
        // caller answers for the memory that they name.
        let mut queue =
            || unsafe { driver::launch_kernel(function, grid, block, 0, stream, &mut parameters) };
        self.timed(
            || (entry.clone(), Work::Bytes(bytes as f64)),
            || queue().map_err(during(&entry)),
        )
    }

    unsafe fn gemm(&self, gemm: Gemm) -> Result {
        self.bind()?;
        // SAFETY: the caller's promise.
        self.timed(|| profile::of_product(&gemm), || unsafe { self.blas.gemm(gemm) })
    }

    unsafe fn gemm_with_bias(&self, gemm: Gemm, bias: u64) -> Result<bool> {
        self.bind()?;
        // SAFETY: the caller's promise.
        self.timed(
            || profile::of_product(&gemm),
            || unsafe { self.blas.gemm_with_bias(self, gemm, bias) },
        )
    }

    unsafe fn upload(&self, bytes: &[u8], to: u64) -> Result {
        self.bind()?;
        if bytes.is_empty() {
            return Ok(());
        }
        if bytes.len() > uploads::MAX_PAGEABLE {
            // SAFETY: the caller answers for `to`.
            return unsafe { lock(&self.uploads).start(self, bytes, to) };
        }
        // SAFETY: the driver has copied pageable memory by the time it returns. The caller answers for `to`.
        unsafe { driver::memcpy_htod_async(to, bytes, self.stream.cu_stream()) }
            .map_err(during("a copy to the GPU"))
    }

    unsafe fn download(&self, from: u64, bytes: &mut [u8]) -> Result {
        self.bind()?;
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: `bytes` stays borrowed until the stream has run dry. The caller answers for `from`.
        let queued = unsafe { driver::memcpy_dtoh_async(bytes, from, self.stream.cu_stream()) };
        queued.and_then(|()| self.stream.synchronize()).map_err(during("a copy from the GPU"))
    }

    unsafe fn start_copy(
        &self,
        direction: Direction,
        host: u64,
        device: u64,
        len: usize,
    ) -> Result {
        self.bind()?;
        let (host, stream) = (
            std::ptr::with_exposed_provenance_mut::<c_void>(host as usize),
            self.stream.cu_stream(),
        );
        // SAFETY: the caller answers for both ends.
        let queued = unsafe {
            match direction {
                Direction::ToGpu => sys::cuMemcpyHtoDAsync_v2(device, host, len, stream),
                Direction::ToHost => sys::cuMemcpyDtoHAsync_v2(host, device, len, stream),
            }
        };
        queued.result().map_err(during("a copy between the host and the GPU"))
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(self.stream.record_event(None).map_err(during("recording an event"))?))
    }

    fn wait(&self, event: &Arc<dyn Event>) -> Result {
        let event = (&**event as &dyn Any)
            .downcast_ref::<CudaEvent>()
            .ok_or(fault("waiting for an event", "it is not CUDA's"))?;
        self.stream.wait(event).map_err(during("waiting for an event"))
    }

    fn plan_attention(&self, graph: &AttentionGraph) -> std::result::Result<usize, String> {
        graph.admit(self.capability)?;
        self.bind().map_err(|error| error.to_string())?;
        lock(&self.cudnn).plan(graph)
    }

    unsafe fn run_attention(
        &self,
        graph: &AttentionGraph,
        scale: f32,
        tensors: &[(Role, u64)],
        workspace: u64,
    ) -> Result {
        self.bind()?;
        // SAFETY: the caller's promise.
        let queue = || unsafe { lock(&self.cudnn).run(graph, scale, tensors, workspace) };
        let failed = |cause| fault(&format!("{graph:?}"), cause);
        self.timed(|| profile::of_attention(graph), || queue().map_err(failed))
    }
}
