//! cuDNN's backend API. The library is loaded at run time, so that a program starts without it.
//!
//! The numbers are those of `cudnn_graph.h`, and the names are its own without their prefixes.

use std::ffi::{CStr, OsString, c_char, c_int};
use std::marker::PhantomData;
use std::sync::LazyLock;

use bytemuck::Pod;

/// The environment variable that names the library's file, in place of `libcudnn.so.9`, or is `off`.
const VARIABLE: &str = "CANDLE_FSDP_CUDNN";
/// Before 9.15.1 the backward pass is wrong for some numbers of keys, unless it has a padding mask.
const LEAST_VERSION: usize = 91_501;

/// The error is a reason to tell the user.
pub(super) type Result<T = ()> = std::result::Result<T, String>;
/// A pointer, to a descriptor or a handle, that only cuDNN follows.
pub(super) type Raw = usize;

struct Library {
    create: unsafe extern "C" fn(*mut Raw) -> c_int,
    destroy: unsafe extern "C" fn(Raw) -> c_int,
    set_stream: unsafe extern "C" fn(Raw, Raw) -> c_int,
    last_error: unsafe extern "C" fn(*mut c_char, usize),
    create_descriptor: unsafe extern "C" fn(c_int, *mut Raw) -> c_int,
    destroy_descriptor: unsafe extern "C" fn(Raw) -> c_int,
    set: unsafe extern "C" fn(Raw, c_int, c_int, i64, *const u8) -> c_int,
    get: unsafe extern "C" fn(Raw, c_int, c_int, i64, *mut i64, *mut u8) -> c_int,
    finalize: unsafe extern "C" fn(Raw) -> c_int,
    execute: unsafe extern "C" fn(Raw, Raw, Raw) -> c_int,
    _loaded: libloading::Library,
}

fn library() -> Result<&'static Library> {
    static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| {
        let file = std::env::var_os(VARIABLE).filter(|file| !file.is_empty());
        if file.as_ref().is_some_and(|file| file == "off") {
            return Err(format!("{VARIABLE} is off"));
        }
        let file = file.unwrap_or("libcudnn.so.9".into());
        let cure = format!("put cuDNN 9.16 or later on LD_LIBRARY_PATH, or name it in {VARIABLE}");
        match load(&file) {
            Ok((library, LEAST_VERSION..)) => Ok(library),
            Ok((_, version)) => Err(format!("cuDNN's version, {version}, is too old; {cure}")),
            Err(cause) => {
                let cause = std::error::Error::source(&cause).unwrap_or(&cause);
                Err(format!("cuDNN cannot be loaded ({cause}); {cure}"))
            }
        }
    });
    LIBRARY.as_ref().map_err(Clone::clone)
}

/// Loads the library, and returns it with its version.
fn load(file: &OsString) -> std::result::Result<(Library, usize), libloading::Error> {
    // SAFETY: loading cuDNN runs nothing that affects us, these are the signatures in its headers, and the
    // pointers are kept together with the library.
    unsafe {
        let loaded = libloading::Library::new(file)?;
        let version = loaded.get::<unsafe extern "C" fn() -> usize>("cudnnGetVersion")?();
        let library = Library {
            create: *loaded.get("cudnnCreate")?,
            destroy: *loaded.get("cudnnDestroy")?,
            set_stream: *loaded.get("cudnnSetStream")?,
            last_error: *loaded.get("cudnnGetLastErrorString")?,
            create_descriptor: *loaded.get("cudnnBackendCreateDescriptor")?,
            destroy_descriptor: *loaded.get("cudnnBackendDestroyDescriptor")?,
            set: *loaded.get("cudnnBackendSetAttribute")?,
            get: *loaded.get("cudnnBackendGetAttribute")?,
            finalize: *loaded.get("cudnnBackendFinalize")?,
            execute: *loaded.get("cudnnBackendExecute")?,
            _loaded: loaded,
        };
        Ok((library, version))
    }
}

impl Library {
    fn check(&self, status: c_int) -> Result {
        if status == 0 {
            return Ok(());
        }
        let mut text = [0u8; 512];
        // SAFETY: it writes at most that many bytes.
        unsafe { (self.last_error)(text.as_mut_ptr().cast(), text.len()) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        Err(format!("cuDNN returned status {status}: {}", text.trim()))
    }
}

pub(super) struct Handle(pub Raw, &'static Library);

impl Handle {
    /// # Safety
    /// The stream must outlive the handle, and belong to this thread's context.
    pub unsafe fn on(stream: Raw) -> Result<Self> {
        let (library, mut raw) = (library()?, 0);
        // SAFETY: `raw` is there to be written, and the caller answers for the stream.
        unsafe {
            library.check((library.create)(&mut raw))?;
            let handle = Self(raw, library);
            library.check((library.set_stream)(raw, stream)).map(|()| handle)
        }
    }

    /// # Safety
    /// The variant pack must name memory that suits the plan, as for `Gpu::launch`.
    pub unsafe fn execute(&self, plan: &Descriptor, variant_pack: &Descriptor) -> Result {
        // SAFETY: the caller's promise.
        self.1.check(unsafe { (self.1.execute)(self.0, plan.0, variant_pack.0) })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and this is its last use.
        unsafe { (self.1.destroy)(self.0) };
    }
}

/// An attribute's name, and cuDNN's name for `T`.
#[derive(Clone, Copy)]
pub(super) struct Attribute<T>(c_int, c_int, PhantomData<T>);

/// One of cuDNN's descriptors. A descriptor that is set as an attribute of another must outlive that one.
pub(super) struct Descriptor(pub Raw, &'static Library);

impl Descriptor {
    pub fn new(kind: c_int) -> Result<Self> {
        let (library, mut raw) = (library()?, 0);
        // SAFETY: `raw` is there to be written.
        library.check(unsafe { (library.create_descriptor)(kind, &mut raw) })?;
        Ok(Self(raw, library))
    }

    pub fn set<T: Pod>(self, Attribute(name, kind, _): Attribute<T>, values: &[T]) -> Result<Self> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: the attribute says that its values are `T`, and cuDNN copies them.
        self.1.check(unsafe { (self.1.set)(self.0, name, kind, count, values) }).map(|()| self)
    }

    pub fn finalize(self) -> Result<Self> {
        // SAFETY: the descriptor is live, and so are those that it refers to.
        self.1.check(unsafe { (self.1.finalize)(self.0) }).map(|()| self)
    }

    /// Returns how many of `values` it has filled.
    pub fn get<T: Pod>(
        &self,
        Attribute(name, kind, _): Attribute<T>,
        values: &mut [T],
    ) -> Result<usize> {
        let (room, mut count) = (values.len() as i64, 0);
        // SAFETY: the attribute says that its values are `T`, and cuDNN writes at most `room` of them.
        let status = unsafe {
            (self.1.get)(self.0, name, kind, room, &mut count, values.as_mut_ptr().cast())
        };
        self.1.check(status).map(|()| count.min(room) as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and this is its last use.
        unsafe { (self.1.destroy_descriptor)(self.0) };
    }
}

/// The kinds of descriptor.
pub(super) mod kind {
    pub const POINTWISE: i32 = 0;
    pub const ENGINECFG: i32 = 3;
    pub const ENGINEHEUR: i32 = 4;
    pub const EXECUTION_PLAN: i32 = 5;
    pub const OPERATION_POINTWISE: i32 = 13;
    pub const OPERATIONGRAPH: i32 = 15;
    pub const VARIANT_PACK: i32 = 16;
    pub const TENSOR: i32 = 17;
    pub const MATMUL: i32 = 18;
    pub const OPERATION_MATMUL: i32 = 19;
    pub const REDUCTION: i32 = 21;
    pub const OPERATION_REDUCTION: i32 = 22;
    pub const OPERATION_RESHAPE: i32 = 31;
    pub const RNG: i32 = 32;
    pub const OPERATION_RNG: i32 = 33;
    pub const DEVICEPROP: i32 = 38;
}

pub(super) mod attribute {
    use super::{Attribute, PhantomData, Raw};

    /// Each group is a Rust type, cuDNN's name for it, and the attributes that have it.
    macro_rules! attributes {
        ($($type:ty as $code:literal { $($name:ident = $number:literal),* })*) => {$($(
            pub const $name: Attribute<$type> = Attribute($number, $code, PhantomData);
        )*)*};
    }

    attributes! {
        Raw as 0 { EXECUTION_PLAN_HANDLE = 400, OPERATIONGRAPH_HANDLE = 800 }
        i32 as 1 {
            POINTWISE_MATH_PREC = 1, TENSOR_DATA_TYPE = 901, MATMUL_COMP_TYPE = 1500,
            REDUCTION_COMP_TYPE = 1601
        }
        u8 as 2 { TENSOR_IS_VIRTUAL = 907, TENSOR_IS_BY_VALUE = 908 }
        i64 as 3 {
            POINTWISE_AXIS = 9, EXECUTION_PLAN_WORKSPACE_SIZE = 402, TENSOR_BYTE_ALIGNMENT = 900,
            TENSOR_DIMENSIONS = 902, TENSOR_STRIDES = 903, TENSOR_UNIQUE_ID = 906,
            VARIANT_PACK_UNIQUE_IDS = 1000
        }
        f64 as 5 { RNG_BERNOULLI_DIST_PROBABILITY = 2305 }
        u64 as 6 { VARIANT_PACK_DATA_POINTERS = 1001, VARIANT_PACK_WORKSPACE = 1003 }
        i32 as 8 { ENGINEHEUR_MODE = 200 }
        i32 as 14 { POINTWISE_MODE = 0 }
        Raw as 15 {
            ENGINEHEUR_OPERATION_GRAPH = 201, ENGINEHEUR_RESULTS = 202, ENGINEHEUR_DEVICEPROP = 204,
            EXECUTION_PLAN_ENGINE_CONFIG = 401, EXECUTION_PLAN_DEVICEPROP = 407,
            POINTWISE_PW_DESCRIPTOR = 750, POINTWISE_XDESC = 751, POINTWISE_BDESC = 752,
            POINTWISE_YDESC = 753, POINTWISE_TDESC = 758, OPERATIONGRAPH_OPS = 801,
            MATMUL_ADESC = 1520, MATMUL_BDESC = 1521, MATMUL_CDESC = 1522, MATMUL_DESC = 1523,
            MATMUL_GEMM_M_OVERRIDE_DESC = 1525, MATMUL_GEMM_N_OVERRIDE_DESC = 1526,
            MATMUL_GEMM_K_OVERRIDE_DESC = 1527,
            REDUCTION_XDESC = 1610, REDUCTION_YDESC = 1611, REDUCTION_DESC = 1612,
            RESHAPE_XDESC = 2200, RESHAPE_YDESC = 2201,
            RNG_YDESC = 2310, RNG_SEED = 2311, RNG_DESC = 2312, RNG_OFFSET_DESC = 2313
        }
        i32 as 18 { REDUCTION_OPERATOR = 1600 }
        u8 as 24 { DEVICEPROP_JSON_REPRESENTATION = 2702 }
        i32 as 29 { RNG_DISTRIBUTION = 2300 }
    }
}
