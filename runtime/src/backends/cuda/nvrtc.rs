//! NVIDIA's compiler for CUDA source, as a library.
//!
//! It is loaded here and not by `cudarc`, which keeps the first copy that it finds, whatever its version.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{fmt, ptr};

use libloading::Library;
use tenweft_abi::plan::Unit;
use tenweft_abi::{Backend, Error, Result, Target};

use super::nvrtc_files;
use super::version::{CudaVersion, Image};
use crate::compile::{Compiler, c_source, refused, stamp};
use crate::os::dynamic::{self, functions};
use crate::os::file_of;

type Handle = *mut c_void;
type Texts = *const *const c_char;
type Measure = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Handle, *mut u8) -> c_int;

/// `NVRTC_ERROR_BUILTIN_OPERATION_FAILURE`, which NVRTC gives if it cannot load its library of builtins.
const NO_BUILTINS: c_int = 7;

functions! {
    VersionApi,
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
}

functions! {
    Api,
    nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
    nvrtcGetSupportedArchs(*mut c_int) -> c_int;
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
    nvrtcCompileProgram(Handle, c_int, Texts) -> c_int;
    nvrtcGetProgramLogSize(Handle, *mut usize) -> c_int;
    nvrtcGetProgramLog(Handle, *mut u8) -> c_int;
    nvrtcGetCUBINSize(Handle, *mut usize) -> c_int;
    nvrtcGetCUBIN(Handle, *mut u8) -> c_int;
    nvrtcGetPTXSize(Handle, *mut usize) -> c_int;
    nvrtcGetPTX(Handle, *mut u8) -> c_int;
    nvrtcDestroyProgram(*mut Handle) -> c_int;
}

/// One copy of NVRTC, set up for one architecture.
#[derive(Clone)]
pub struct Nvrtc {
    api: Api,
    file: PathBuf,
    version: CudaVersion,
    image: Image,
    /// The flag that names the architecture.
    architecture: String,
}

/// What a copy of NVRTC must be able to do.
#[derive(Clone, Copy)]
struct Needs<'a> {
    target: &'a Target,
    /// The target's number: 90 for `sm_90`.
    architecture: u32,
    image: Image,
    /// What the driver that is to load the image supports, if that is known.
    driver: Option<CudaVersion>,
}

impl Nvrtc {
    /// Loads the first copy that can compile for `target`. It needs no GPU.
    pub fn find(target: &Target, image: Image) -> Result<Self> {
        Self::search(target, image, None)
    }

    /// [`Self::find`], for output that a driver which supports this version can load.
    pub(super) fn for_driver(target: &Target, image: Image, driver: CudaVersion) -> Result<Self> {
        Self::search(target, image, Some(driver))
    }

    fn search(target: &Target, image: Image, driver: Option<CudaVersion>) -> Result<Self> {
        let Backend::Cuda(architecture) = target.backend() else {
            return Err(Error::invalid(format!("{target} has no PTX")).help("name a target like cuda:sm_90"));
        };
        let needs = Needs { target, architecture, image, driver };
        let (files, absent) = nvrtc_files::candidates();
        dynamic::first_suitable(files, absent, |library, file| Self::accept(library, file, needs))
    }

    /// Sets up the copy in `library`, or says why it cannot do what is needed.
    fn accept(library: &'static Library, file: &Path, needs: Needs<'_>) -> Result<Self> {
        let get_version = VersionApi::find(library, file)?.nvrtcVersion;
        let file = file_of(get_version as *const c_void).unwrap_or_else(|| file.to_owned());
        let mut version = CudaVersion { major: 0, minor: 0 };
        // SAFETY: the function writes one `int` to each.
        unsafe { get_version(&raw mut version.major, &raw mut version.minor) };
        if version < CudaVersion::OLDEST {
            let error = Error::unavailable(format!("NVRTC {version} ({}) is too old", file.display()));
            return Err(error.help(format!("install version {} or later", CudaVersion::OLDEST.major)));
        }
        let kind = if needs.image == Image::Cubin { "sm" } else { "compute" };
        // The suffix allows the instructions that only this architecture has.
        let suffix = if needs.target.is_architecture_specific() { "a" } else { "" };
        let architecture = format!("--gpu-architecture={kind}_{}{suffix}", needs.architecture);
        let nvrtc = Self { api: Api::find(library, &file)?, file, version, image: needs.image, architecture };
        nvrtc.check_architecture(needs.architecture)?;
        if let Some(driver) = needs.driver
            && driver < version.needed_for(needs.image)
        {
            let message = format!("the CUDA driver supports CUDA {driver}, which is too old for {nvrtc}");
            return Err(Error::unavailable(message).help("update the driver, or install NVRTC of the driver's version"));
        }
        nvrtc.load_builtins()?;
        Ok(nvrtc)
    }

    fn check_architecture(&self, number: u32) -> Result<()> {
        let mut count = 0;
        // SAFETY: the function writes one `int`.
        self.check(unsafe { (self.api.nvrtcGetNumSupportedArchs)(&raw mut count) })?;
        let mut supported = vec![0; count as usize];
        // SAFETY: there is room for as many numbers as NVRTC said.
        self.check(unsafe { (self.api.nvrtcGetSupportedArchs)(supported.as_mut_ptr()) })?;
        if supported.contains(&(number as c_int)) {
            return Ok(());
        }
        let error = Error::unavailable(format!("{self} cannot compile for sm_{number}"));
        Err(error.help(format!("it knows {supported:?}; install a version that knows this GPU")))
    }

    /// NVRTC asks the loader for its builtins by their bare name, which finds the file beside it only if that is loaded already.
    fn load_builtins(&self) -> Result<()> {
        let name = nvrtc_files::builtins_name(self.version.major, self.version.minor);
        if dynamic::load(&self.file.with_file_name(&name)).is_ok() {
            return Ok(());
        }
        // The builtins may be elsewhere or under another name, and only compiling tells.
        let empty = Unit { source: String::new(), flags: Vec::new() };
        if self.start(&empty)?.status != NO_BUILTINS {
            return Ok(());
        }
        Err(Error::unavailable(format!("{self} cannot load {name}")).help("put that file in the same folder"))
    }

    /// The image, and the compiler's messages. PTX ends in a 0.
    pub fn compile(&self, unit: &Unit) -> Result<(Vec<u8>, String)> {
        let program = self.start(unit)?;
        let log = program.fetch(self.api.nvrtcGetProgramLogSize, self.api.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        if program.status != 0 {
            return Err(refused(&format!("{self} (status {})", program.status), &log));
        }
        let image = match self.image {
            Image::Cubin => program.fetch(self.api.nvrtcGetCUBINSize, self.api.nvrtcGetCUBIN)?,
            Image::Ptx => program.fetch(self.api.nvrtcGetPTXSize, self.api.nvrtcGetPTX)?,
        };
        Ok((image, log))
    }

    /// Runs the compiler. The result says how that went.
    fn start(&self, unit: &Unit) -> Result<Program<'_>> {
        let source = c_source(&unit.source)?;
        let flags: Vec<CString> =
            unit.flags.iter().chain([&self.architecture]).map(|flag| c_source(flag)).collect::<Result<_>>()?;
        let pointers: Vec<*const c_char> = flags.iter().map(|flag| flag.as_ptr()).collect();
        let name = c"kernels.cu".as_ptr();
        let mut handle = ptr::null_mut();
        let no_headers = ptr::null();
        // SAFETY: the texts outlive the call.
        self.check(unsafe {
            (self.api.nvrtcCreateProgram)(&raw mut handle, source.as_ptr(), name, 0, no_headers, no_headers)
        })?;
        // SAFETY: the program has been made, and the flags outlive the call.
        let status = unsafe { (self.api.nvrtcCompileProgram)(handle, pointers.len() as c_int, pointers.as_ptr()) };
        Ok(Program { nvrtc: self, handle, status })
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(Error::system(format!("{self} failed with status {status}"))) }
    }
}

impl Compiler for Nvrtc {
    fn identity(&self) -> String {
        format!("{} {} {}", self.version, stamp(&self.file), self.architecture)
    }

    fn extension(&self) -> &'static str {
        match self.image {
            Image::Cubin => "cubin",
            Image::Ptx => "ptx",
        }
    }

    fn translate(&self, unit: &Unit) -> Result<Vec<u8>> {
        let (image, _log) = self.compile(unit)?;
        Ok(image)
    }
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {} ({})", self.version, self.file.display())
    }
}

/// A program that has been through the compiler.
struct Program<'a> {
    nvrtc: &'a Nvrtc,
    handle: Handle,
    /// What the compiler gave: 0 for success.
    status: c_int,
}

impl Program<'_> {
    /// One of its results, by the functions that give that result's size and its bytes.
    fn fetch(&self, measure: Measure, fetch: Fetch) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is alive.
        self.nvrtc.check(unsafe { measure(self.handle, &raw mut size) })?;
        let mut bytes = vec![0; size];
        // SAFETY: there is room for as many bytes as NVRTC said.
        self.nvrtc.check(unsafe { fetch(self.handle, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this.
        unsafe { (self.nvrtc.api.nvrtcDestroyProgram)(&raw mut self.handle) };
    }
}
