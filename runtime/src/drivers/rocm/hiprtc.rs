//! AMD's compiler for HIP source, as a library.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{fmt, ptr};

use tenweft_abi::plan::Unit;
use tenweft_abi::{Backend, Error, Result, Target, bail};

use crate::cache::Entry;
use crate::drivers::refused;
use crate::dynamic::{self, functions};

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
        static LOADED: LazyLock<Result<Api>> = LazyLock::new(|| super::load("libhiprtc", Api::find));
        LOADED.as_ref().map_err(Error::clone)
    }
}

/// hiprtc, set up for one architecture.
pub struct Hiprtc {
    api: &'static Api,
    file: PathBuf,
    version: (c_int, c_int),
    /// The flag that names the architecture.
    architecture: String,
}

impl Hiprtc {
    /// Loads the library. It needs no GPU.
    pub fn find(target: &Target) -> Result<Self> {
        let Backend::Rocm(digits) = target.backend() else { bail!("hiprtc cannot compile for {target}") };
        let (api, mut major, mut minor) = (Api::load()?, 0, 0);
        // SAFETY: it writes one `int` to each.
        unsafe { (api.hiprtcVersion)(&raw mut major, &raw mut minor) };
        let file = dynamic::file_of(api.hiprtcVersion as *const c_void).unwrap_or_default();
        Ok(Self { api, file, version: (major, minor), architecture: format!("--offload-arch=gfx{digits:x}") })
    }

    /// The code object of `unit`, from the cache if it is there. `runtime` is HIP's version, which says more than hiprtc's.
    pub(super) fn cached(&self, unit: &Unit, runtime: c_int) -> Result<Vec<u8>> {
        let entry = Entry::new(unit, &format!("{self} {runtime} {}", self.architecture), "hsaco");
        entry.read().map_or_else(|| Ok(entry.fill(|| self.compile(unit))?.0), Ok)
    }

    /// The code object of `unit`.
    pub fn compile(&self, unit: &Unit) -> Result<Vec<u8>> {
        let text = |text: &String| CString::new(&**text).map_err(|_| Error::invalid("the source holds a 0 byte"));
        let flags = unit.flags.iter().chain([&self.architecture]).map(text).collect::<Result<Vec<_>>>()?;
        let (api, source, mut program) = (self.api, text(&unit.source)?, ptr::null_mut());
        let flags: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();
        // SAFETY: the texts outlive the program, which is used only until it is destroyed, and each output gets the room that it asks for.
        unsafe {
            let name = c"kernels.hip".as_ptr();
            if (api.hiprtcCreateProgram)(&raw mut program, source.as_ptr(), name, 0, ptr::null(), ptr::null()) != 0 {
                return Err(refused(&self.to_string(), "it cannot start"));
            }
            let is_compiled = (api.hiprtcCompileProgram)(program, flags.len() as c_int, flags.as_ptr()) == 0;
            let (measure, copy) = if is_compiled {
                (api.hiprtcGetCodeSize, api.hiprtcGetCode)
            } else {
                (api.hiprtcGetProgramLogSize, api.hiprtcGetProgramLog)
            };
            let mut size = 0;
            measure(program, &raw mut size);
            // A log's size may leave out its final 0.
            let mut output = vec![0; size + 1];
            let is_copied = copy(program, output.as_mut_ptr()) == 0;
            (api.hiprtcDestroyProgram)(&raw mut program);
            if is_compiled && is_copied {
                output.truncate(size);
                return Ok(output);
            }
            Err(refused(&self.to_string(), String::from_utf8_lossy(&output).trim_end_matches('\0')))
        }
    }
}

impl fmt::Display for Hiprtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hiprtc {}.{} ({})", self.version.0, self.version.1, self.file.display())
    }
}
