//! Compiling the kernels to machine code. It needs NVRTC, but no GPU.
//!
//! Machine code for the card at hand, unlike PTX, needs no second compilation by the driver, and loads on a
//! driver that is older than NVRTC.

use std::ffi::{CStr, CString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::Write;
use std::path::Path;

use cudarc::nvrtc::{result, sys};

use crate::gpu::{Result, SOURCE, fault};

/// The environment variable that names the folder of compiled kernels, in place of `candle-fsdp/kernels` in
/// the user's cache.
const CACHE_VARIABLE: &str = "CANDLE_FSDP_KERNEL_CACHE";

/// What NVRTC made.
pub struct Compiled {
    pub cubin: Vec<u8>,
    /// NVRTC's warnings, and whatever else the options asked it to report.
    pub log: String,
}

/// Compiles the instantiations that `entries` name, for a compute capability such as 90.
pub fn compile(entries: &[String], capability: u32, options: &[&str]) -> Result<Compiled> {
    let what = format!("compiling the kernels for sm_{capability}");
    let mut source = SOURCE.to_owned();
    for entry in entries {
        let mut parts = entry.split("__").skip(1);
        let (kernel, parameters) = (parts.next().unwrap_or_default(), Vec::from_iter(parts));
        source += &format!(
            "extern \"C\" __global__ void {entry}(Arguments all) {{ {kernel}<{}>(all); }}\n",
            parameters.join(", ")
        );
    }
    let source = CString::new(source).map_err(|cause| fault(&what, cause))?;
    let architecture = format!("--gpu-architecture=sm_{capability}");
    let options = [&[&architecture, "--std=c++17"], options].concat();
    let program = result::create_program(&source, None).map_err(|cause| fault(&what, cause))?;
    // SAFETY: the program is live until it is destroyed below, and the cubin gets the size that NVRTC gave.
    let (cubin, log) = unsafe {
        let cubin = result::compile_program(program, &options).and_then(|()| {
            let mut len = 0;
            sys::nvrtcGetCUBINSize(program, &mut len).result()?;
            let mut cubin = vec![0u8; len];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        let _ = result::destroy_program(program);
        (cubin, log)
    };
    let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
    let log = log.to_string_lossy().into_owned();
    match cubin {
        Ok(cubin) => Ok(Compiled { cubin, log }),
        Err(cause) if cause.0 == sys::nvrtcResult::NVRTC_ERROR_INVALID_OPTION => {
            let [major, minor] = version();
            let cure = "build and run with a CUDA toolkit that supports this GPU";
            Err(fault(&what, format!("NVRTC {major}.{minor} refuses it; {cure}. {log}")))
        }
        Err(cause) => Err(fault(&what, format!("{cause}. {log}"))),
    }
}

/// The machine code of one instantiation, from the cache on disk if it is there. A cache that cannot be
/// read or written only costs time.
pub(super) fn cached(entry: &str, capability: u32) -> Result<Vec<u8>> {
    let folder = std::env::var_os(CACHE_VARIABLE)
        .map(Into::into)
        .or_else(|| Some(dirs::cache_dir()?.join("candle-fsdp/kernels")));
    let name = format!("{entry}-sm_{capability}-{:016x}", hash((SOURCE, version())));
    let path = folder.map(|folder| folder.join(name));
    if let Some(cubin) = path.as_deref().and_then(load) {
        return Ok(cubin);
    }
    let cubin = compile(&[entry.into()], capability, &[])?.cubin;
    let _ = path.map(|path| store(&path, &cubin));
    Ok(cubin)
}

/// A file ends in the hash of its cubin, since the driver may crash on a damaged one.
fn load(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (cubin, checksum) = bytes.split_last_chunk()?;
    (hash(cubin) == u64::from_le_bytes(*checksum)).then(|| cubin.to_vec())
}

/// Ranks compile the same kernels at the same time, so a file gets its name only when it is whole.
fn store(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[cubin, &hash(cubin).to_le_bytes()].concat())?;
    file.persist(path)?;
    Ok(())
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn version() -> [i32; 2] {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both are there to be written.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
    [major, minor]
}
