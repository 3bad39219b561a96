//! NVIDIA's compiler for CUDA source, as a library.

use std::ffi::CString;

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;
use tenweft_abi::plan::Unit;
use tenweft_abi::{Backend, Error, Result, Target};

use super::Cuda;
use crate::cache::Entry;
use crate::gpu::Gpu;

/// What NVRTC makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    /// Machine code.
    Cubin,
    /// Text, which the driver compiles as it loads it.
    Ptx,
}

/// NVRTC, set up for one architecture.
#[derive(Clone, Debug)]
pub struct Nvrtc {
    version: (i32, i32),
    image: Image,
    /// The flag that names the architecture.
    architecture: String,
}

impl Nvrtc {
    /// Loads the library. It needs no GPU.
    pub fn find(target: &Target, image: Image) -> Result<Self> {
        let Backend::Cuda(number) = target.backend() else {
            return Err(Error::invalid(format!("{target} has no PTX")).help("name a target like cuda:sm_90"));
        };
        // SAFETY: this only tries to load NVIDIA's library. `cudarc` would panic at any other call without it.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::unavailable("no CUDA compiler: libnvrtc.so was not found").help(
                "install the CUDA toolkit, or `pip install nvidia-cuda-nvrtc`, and add the folder of libnvrtc to LD_LIBRARY_PATH",
            ));
        }
        let ((mut major, mut minor), mut count) = ((0, 0), 0);
        // SAFETY: each writes one `int` to each argument.
        unsafe { sys::nvrtcVersion(&raw mut major, &raw mut minor).result() }.map_err(failure)?;
        if major < 12 {
            return Err(
                Error::unavailable(format!("NVRTC {major}.{minor} is too old")).help("install version 12 or later")
            );
        }
        // SAFETY: as above.
        unsafe { sys::nvrtcGetNumSupportedArchs(&raw mut count).result() }.map_err(failure)?;
        let mut supported = vec![0; count as usize];
        // SAFETY: there is room for as many as it said.
        unsafe { sys::nvrtcGetSupportedArchs(supported.as_mut_ptr()).result() }.map_err(failure)?;
        if !supported.contains(&(number as i32)) {
            let error = Error::unavailable(format!("NVRTC {major}.{minor} cannot compile for sm_{number}"));
            return Err(error.help(format!("it knows {supported:?}; install a version that knows this GPU")));
        }
        let kind = if image == Image::Cubin { "sm" } else { "compute" };
        // The suffix allows the instructions that only this architecture has.
        let suffix = if target.has_warpgroups() { "a" } else { "" };
        Ok(Self { version: (major, minor), image, architecture: format!("--gpu-architecture={kind}_{number}{suffix}") })
    }

    /// [`Self::find`], for output that this GPU's driver can load.
    pub fn for_gpu(gpu: &Cuda, image: Image) -> Result<Self> {
        let nvrtc = Self::find(gpu.target(), image)?;
        let (own, driver) = (nvrtc.version, (gpu.driver / 1000, gpu.driver % 1000 / 10));
        // Machine code loads on any driver of its major version, but PTX on no earlier one.
        if own.0 > driver.0 || image == Image::Ptx && own > driver {
            let message =
                format!("the CUDA driver supports CUDA {}.{}, which is too old for {nvrtc}", driver.0, driver.1);
            return Err(Error::unavailable(message).help("update the driver, or install NVRTC of the driver's version"));
        }
        Ok(nvrtc)
    }

    /// The image of `unit`, from the cache if it is there.
    pub fn cached(&self, unit: &Unit) -> Result<Vec<u8>> {
        let entry = Entry::new(unit, &format!("{self:?}"), if self.image == Image::Cubin { "cubin" } else { "ptx" });
        entry.read().map_or_else(|| Ok(entry.fill(|| Ok(self.compile(unit)?.0))?.0), Ok)
    }

    /// The image, and the compiler's messages. PTX ends in a 0.
    pub fn compile(&self, unit: &Unit) -> Result<(Vec<u8>, String)> {
        let source = CString::new(&*unit.source).map_err(|_| Error::invalid("the source holds a 0 byte"))?;
        let program = Program(result::create_program(&source, Some(c"kernels.cu")).map_err(failure)?);
        let flags: Vec<&str> = unit.flags.iter().chain([&self.architecture]).map(String::as_str).collect();
        // SAFETY: here and below, the program lives until it is dropped.
        let (status, log) = unsafe { (result::compile_program(program.0, &flags), result::get_program_log(program.0)) };
        let bytes = |text: Vec<std::ffi::c_char>| text.into_iter().map(|it| it.to_ne_bytes()[0]).collect::<Vec<u8>>();
        let log = String::from_utf8_lossy(&bytes(log.map_err(failure)?)).trim_end_matches(['\0', '\n']).to_owned();
        if let Err(NvrtcError(code)) = status {
            let complaint: String = log.chars().take(2000).collect();
            let error = Error::system(format!("{self} made no kernels ({code:?})\n{complaint}"));
            return Err(
                error.help("libnvrtc-builtins must be on the library path too; `tenweft show` prints the source")
            );
        }
        let image = match self.image {
            // SAFETY: as above.
            Image::Ptx => unsafe { result::get_ptx(program.0) }.map(bytes),
            Image::Cubin => program.cubin(),
        };
        Ok((image.map_err(failure)?, log))
    }
}

impl std::fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "NVRTC {}.{}", self.version.0, self.version.1)
    }
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn cubin(&self) -> Result<Vec<u8>, NvrtcError> {
        let mut size = 0;
        // SAFETY: the program is alive.
        unsafe { sys::nvrtcGetCUBINSize(self.0, &raw mut size) }.result()?;
        let mut cubin = vec![0_u8; size];
        // SAFETY: there is room for as many bytes as it said.
        unsafe { sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()) }.result().map(|()| cubin)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing uses it after this.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

fn failure(NvrtcError(code): NvrtcError) -> Error {
    Error::system(format!("NVRTC failed: {code:?}"))
}
