//! Matrix products through cuBLAS, and through cuBLASLt where a bias joins them.
//!
//! Both are column-major, so they see each matrix transposed, and compute `cᵀ = bᵀ · aᵀ`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t, cublasSetMathMode,
    cudaDataType,
};
use cudarc::cublas::{CudaBlas, result::gemm_strided_batched_ex};
use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
};
use cudarc::driver::CudaStream;

use crate::Float;
use crate::gpu::{Gemm, Gpu, Operand, Result, fault};

/// The most workspace that cuBLASLt may ask for, which is what NVIDIA advises for Hopper.
const MAX_WORKSPACE: u64 = 32 << 20;
/// cuBLASLt gains nothing from addresses that are aligned to more.
const MAX_ALIGNMENT: u64 = 256;

pub(super) struct Blas {
    stream: Arc<CudaStream>,
    handle: CudaBlas,
}

/// A descriptor of cuBLASLt, with the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> std::result::Result<(), CublasError>);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and cuBLASLt reads it only during a call.
        let _ = unsafe { self.1(self.0) };
    }
}

impl Operand {
    fn operation(self) -> cublasOperation_t {
        match self.transposed {
            true => cublasOperation_t::CUBLAS_OP_T,
            false => cublasOperation_t::CUBLAS_OP_N,
        }
    }

    fn data_type(self) -> cudaDataType {
        match self.float {
            Float::F32 => cudaDataType::CUDA_R_32F,
            Float::Bf16 => cudaDataType::CUDA_R_16BF,
            Float::F16 => cudaDataType::CUDA_R_16F,
        }
    }

    /// The memory of a `rows` by `columns` operand, as a column-major matrix.
    fn layout(
        self,
        [rows, columns]: [usize; 2],
    ) -> std::result::Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>, CublasError> {
        let [lines, len] = if self.transposed { [columns, rows] } else { [rows, columns] };
        let data_type = match self.float {
            Float::F32 => sys::cudaDataType::CUDA_R_32F,
            Float::Bf16 => sys::cudaDataType::CUDA_R_16BF,
            Float::F16 => sys::cudaDataType::CUDA_R_16F,
        };
        let layout = lt::create_matrix_layout(data_type, len as _, lines as _, self.stride as _)?;
        Ok(Owned(layout, lt::destroy_matrix_layout))
    }
}

impl Blas {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let handle =
            CudaBlas::new(stream.clone()).map_err(|cause| fault("starting cuBLAS", cause))?;
        // SAFETY: the handle is live. Without this mode, cuBLAS may add partial sums in the output's type.
        let mode = unsafe {
            cublasSetMathMode(
                *handle.handle(),
                cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
            )
        };
        mode.result().map_err(|cause| fault("setting cuBLAS's precision", cause))?;
        Ok(Self { stream, handle })
    }

    /// # Safety
    /// As for [`Gpu::gemm`].
    pub unsafe fn gemm(&self, gemm: Gemm) -> Result {
        let Gemm { batch, sizes: [m, k, n], alpha, add, operands: [a, b, c] } = gemm;
        let int = |size: usize| {
            c_int::try_from(size)
                .map_err(|_| fault("a matrix product", format!("{size} is too large for cuBLAS")))
        };
        let beta = f32::from(add);
        // SAFETY: the scalars are f32 on the host, as the compute type and pointer mode say. The caller
        // answers for the operands.
        let done = unsafe {
            gemm_strided_batched_ex(
                *self.handle.handle(),
                b.operation(),
                a.operation(),
                int(n)?,
                int(m)?,
                int(k)?,
                (&raw const alpha).cast(),
                b.address as *const c_void,
                b.data_type(),
                int(b.stride)?,
                b.batch_stride as i64,
                a.address as *const c_void,
                a.data_type(),
                int(a.stride)?,
                a.batch_stride as i64,
                (&raw const beta).cast(),
                c.address as *mut c_void,
                c.data_type(),
                int(c.stride)?,
                c.batch_stride as i64,
                int(batch)?,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        done.map_err(|cause| fault(&format!("{gemm:?}"), cause))
    }

    /// The workspace comes from `gpu`, which is this stream.
    ///
    /// # Safety
    /// As for [`Gpu::gemm_with_bias`].
    pub unsafe fn gemm_with_bias(&self, gpu: &dyn Gpu, gemm: Gemm, bias: u64) -> Result<bool> {
        let Gemm { sizes: [m, k, n], alpha, add, operands: [a, b, c], .. } = gemm;
        let failed = |cause| fault(&format!("{gemm:?} with a bias"), cause);
        // NVIDIA documents that a cuBLAS handle holds one of cuBLASLt, and may be cast to it.
        let handle: sys::cublasLtHandle_t = self.handle.handle().cast();
        let product = describe(gemm, bias).map_err(failed)?;
        let preference = prefer([b.address, a.address, c.address, bias]).map_err(failed)?;
        let [of_a, of_b, of_c] = [a.layout([m, k]), b.layout([k, n]), c.layout([m, n])];
        let (of_a, of_b, of_c) =
            (of_a.map_err(failed)?, of_b.map_err(failed)?, of_c.map_err(failed)?);
        // SAFETY: the handle and the descriptors are live. cuBLASLt keeps its own cache of these choices.
        let chosen = unsafe {
            lt::get_matmul_algo_heuristic(
                handle,
                product.0,
                of_b.0,
                of_a.0,
                of_c.0,
                of_c.0,
                preference.0,
            )
        };
        let chosen = match chosen {
            Err(CublasError(sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED)) => return Ok(false),
            chosen => chosen.map_err(failed)?,
        };
        let workspace = (chosen.workspaceSize > 0).then(|| gpu.allocate(chosen.workspaceSize));
        let (workspace, beta) = (workspace.transpose()?, f32::from(add));
        // SAFETY: the scalars are f32 on the host, and the workspace is freed in this stream's order. The
        // caller answers for the operands and the bias.
        let done = unsafe {
            lt::matmul(
                handle,
                product.0,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                b.address as *const c_void,
                of_b.0,
                a.address as *const c_void,
                of_a.0,
                c.address as *const c_void,
                of_c.0,
                c.address as *mut c_void,
                of_c.0,
                &chosen.algo,
                workspace.as_ref().map_or(0, |(address, _)| *address) as *mut c_void,
                chosen.workspaceSize,
                self.stream.cu_stream().cast(),
            )
        };
        done.map(|()| true).map_err(failed)
    }
}

fn describe(
    Gemm { operands: [a, b, _], .. }: Gemm,
    bias: u64,
) -> std::result::Result<Owned<sys::cublasLtMatmulDescOpaque_t>, CublasError> {
    let (sums, scalars) =
        (sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, sys::cudaDataType::CUDA_R_32F);
    let product = Owned(lt::create_matmul_desc(sums, scalars)?, lt::destroy_matmul_desc);
    // SAFETY: the descriptor is live, and cuBLASLt checks each value's size and copies it.
    let set = |attribute, value: &[u8]| unsafe {
        lt::set_matmul_desc_attribute(product.0, attribute, value.as_ptr().cast(), value.len())
    };
    let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
    set(CUBLASLT_MATMUL_DESC_TRANSA, &(b.operation() as i32).to_ne_bytes())?;
    set(CUBLASLT_MATMUL_DESC_TRANSB, &(a.operation() as i32).to_ne_bytes())?;
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, &(epilogue as u32).to_ne_bytes())?;
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias.to_ne_bytes())?;
    Ok(product)
}

/// Limits cuBLASLt to algorithms that suit these addresses, and that add partial sums in f32.
fn prefer(
    [first, second, output, bias]: [u64; 4],
) -> std::result::Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>, CublasError> {
    let preference = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
    // SAFETY: the descriptor is live, and cuBLASLt checks each value's size and copies it.
    let set = |attribute, value: &[u8]| unsafe {
        lt::set_matmul_pref_attribute(preference.0, attribute, value.as_ptr().cast(), value.len())
    };
    let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &MAX_WORKSPACE.to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &(in_f32 as u32).to_ne_bytes())?;
    // The bias has no attribute of its own, and is read with the output's vectors.
    for (attribute, address) in [
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, first),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, second),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, output | bias),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, output | bias),
    ] {
        set(attribute, &(1u32 << (address | MAX_ALIGNMENT).trailing_zeros()).to_ne_bytes())?;
    }
    Ok(preference)
}
