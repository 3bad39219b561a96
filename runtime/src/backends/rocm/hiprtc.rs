//! AMD's compiler for HIP source, as a library.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{fmt, ptr};

use tenweft_abi::plan::Unit;
use tenweft_abi::{Backend, Error, Result, Target, bail};

use super::libraries;
use crate::compile::{c_source, refused};
use crate::os::dynamic::functions;
use crate::os::file_of;

type Program = *mut c_void;
type Texts = *const *const c_char;

functions! {
    Api,
    hiprtcVersion(*mut c_int, *mut c_int) -> c_int;
    hiprtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
    hiprtcCompileProgram(Program, c_int, Texts) -> c_int;
    hiprtcGetProgramLogSize(Program, *mut usize) -> c_int;
    hiprtcGetProgramLog(Program, *mut u8) -> c_int;
    hiprtcGetCodeSize(Program, *mut usize) -> c_int;
    hiprtcGetCode(Program, *mut u8) -> c_int;
    hiprtcDestroyProgram(*mut Program) -> c_int;
}

impl Api {
    fn load() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Api>> = LazyLock::new(|| libraries::load("libhiprtc", Api::find));
        LOADED.as_ref().map_err(Error::clone)
    }
}

/// `HIPRTC_SUCCESS`.
const SUCCESS: c_int = 0;

/// hiprtc, set up for one architecture.
pub struct Hiprtc {
    api: &'static Api,
    file: PathBuf,
    major: c_int,
    minor: c_int,
    /// The flag that names the architecture.
    pub(super) architecture: String,
}

impl Hiprtc {
    /// Loads the library. It needs no GPU.
    pub fn find(target: &Target) -> Result<Self> {
        let Backend::Rocm(digits) = target.backend() else { bail!("hiprtc cannot compile for {target}") };
        let api = Api::load()?;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: the function writes one `int` to each.
        unsafe { (api.hiprtcVersion)(&raw mut major, &raw mut minor) };
        let file = file_of(api.hiprtcVersion as *const c_void).unwrap_or_default();
        Ok(Self { api, file, major, minor, architecture: format!("--offload-arch=gfx{digits:x}") })
    }

    /// The code object of `unit`.
    pub fn compile(&self, unit: &Unit) -> Result<Vec<u8>> {
        let source = c_source(&unit.source)?;
        let flags: Vec<CString> =
            unit.flags.iter().chain([&self.architecture]).map(|flag| c_source(flag)).collect::<Result<_>>()?;
        let pointers: Vec<*const c_char> = flags.iter().map(|flag| flag.as_ptr()).collect();
        let name = c"kernels.hip".as_ptr();
        let api = self.api;
        let mut program = ptr::null_mut();
        // SAFETY: the texts outlive the program, which is used only until it is destroyed.
        let outcome = unsafe {
            if (api.hiprtcCreateProgram)(&raw mut program, source.as_ptr(), name, 0, ptr::null(), ptr::null())
                != SUCCESS
            {
                return Err(refused(&self.to_string(), "it cannot start"));
            }
            let outcome = if (api.hiprtcCompileProgram)(program, pointers.len() as c_int, pointers.as_ptr()) == SUCCESS
            {
                fetch(program, api.hiprtcGetCodeSize, api.hiprtcGetCode).ok_or_else(Vec::new)
            } else {
                Err(fetch(program, api.hiprtcGetProgramLogSize, api.hiprtcGetProgramLog).unwrap_or_default())
            };
            (api.hiprtcDestroyProgram)(&raw mut program);
            outcome
        };
        outcome.map_err(|log| refused(&self.to_string(), String::from_utf8_lossy(&log).trim_end_matches('\0')))
    }
}

/// One of a program's results, by the functions that give that result's size and its bytes.
///
/// # Safety
/// The program must be alive, and both functions must be for the same result.
unsafe fn fetch(
    program: Program,
    measure: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    copy: unsafe extern "C" fn(Program, *mut u8) -> c_int,
) -> Option<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the caller's promise.
    unsafe { measure(program, &raw mut size) };
    // A log's size may leave out its final 0.
    let mut bytes = vec![0; size + 1];
    // SAFETY: there is room for as many bytes as hiprtc said.
    if unsafe { copy(program, bytes.as_mut_ptr()) } != SUCCESS {
        return None;
    }
    bytes.truncate(size);
    Some(bytes)
}

impl fmt::Display for Hiprtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hiprtc {}.{} ({})", self.major, self.minor, self.file.display())
    }
}
