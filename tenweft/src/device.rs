//! Where modules run and arrays live.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ndarray::{ArrayBase, Data, Dimension};
use tenweft_abi::{Backend, DType, Element, Error, Result, Target, count};
use tenweft_runtime::{Compiler, Gpu, Image, Location, NdArray, Nvrtc, Toolchain, files, thread_count};
use tenweft_te::{IntoShape, Size};

/// Something that runs modules: the CPU, a GPU, or the reference evaluator.
#[derive(Clone)]
pub struct Device {
    target: Target,
    location: Location,
    /// `None` for the evaluator.
    toolchain: Option<Arc<Toolchain>>,
}

impl Device {
    /// Opens a device by the name of its [`Target`].
    ///
    /// `cuda:1` is the second GPU, and `nvptx` is `cuda` through PTX. `cuda:sm_80` is the first GPU, with only the
    /// instructions of that architecture. If the device or its compiler is absent, the error [`is_unavailable`](Error::is_unavailable).
    pub fn open(name: &str) -> Result<Self> {
        let target: Target = name.parse()?;
        if let Backend::Cuda(architecture) = target.backend() {
            return Self::open_cuda(name, architecture);
        }
        if !target.instructions().is_present() {
            return Err(Error::unavailable(format!("this CPU cannot run {}", target.instructions().name())));
        }
        let toolchain = (target.backend() == Backend::Cpu).then(Compiler::find).transpose()?.map(Toolchain::Cpu);
        Ok(Self {
            target: target.with_threads(thread_count()),
            location: Location::Host,
            toolchain: toolchain.map(Arc::new),
        })
    }

    fn open_cuda(name: &str, architecture: u32) -> Result<Self> {
        let (backend, detail) = name.split_once(':').unwrap_or((name, "0"));
        let index = detail.parse::<usize>().ok();
        let gpu = Gpu::open(index.unwrap_or(0))?;
        let own = gpu.target();
        let target = if index.is_some() { own.clone() } else { Target::cuda(architecture, own.threads()) };
        if !own.runs(&target) {
            let error = Error::unavailable(format!(
                "the GPU is {own}, which lacks instructions or shared memory that {target} has"
            ));
            return Err(error.help("use `cuda`, which suits the GPU that is here"));
        }
        let nvrtc = Nvrtc::for_gpu(gpu, if backend == "nvptx" { Image::Ptx } else { Image::Cubin })?;
        Ok(Self { target, location: Location::Gpu(gpu), toolchain: Some(Arc::new(Toolchain::Cuda(gpu, nvrtc))) })
    }

    /// The devices that are present and run generated code. The evaluator is not among them.
    pub fn all() -> Vec<Self> {
        let gpus = (0..).map_while(|index: usize| Self::open(&format!("cuda:{index}")).ok());
        Self::open("cpu").into_iter().chain(gpus).collect()
    }

    /// What to schedule for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// A copy of an array of any layout.
    pub fn upload<S: Data<Elem: Element>, D: Dimension>(&self, array: &ArrayBase<S, D>) -> Result<NdArray> {
        self.location.upload(array)
    }

    /// An array of zeros, such as [`Module::run_into`](crate::Module::run_into) fills.
    pub fn zeros(&self, shape: impl IntoShape, dtype: DType) -> Result<NdArray> {
        let shape = shape.into_shape();
        let sizes: Option<Vec<usize>> = shape.iter().map(Size::as_usize).collect();
        let sizes = sizes
            .ok_or_else(|| Error::invalid(format!("an array's sizes must be numbers from 0 up, not {shape:?}")))?;
        NdArray::zeros(&sizes, dtype, self.location)
    }

    /// The named arrays of a `.npz` or `.safetensors` file. That of a `.npy` file is named after the file.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Vec<(String, NdArray)>> {
        self.location.load(path)
    }

    /// Writes named arrays to a `.npz` or `.safetensors` file, or one to a `.npy` file. A failure leaves the file as it was.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        arrays: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<NdArray>)>,
    ) -> Result<()> {
        let arrays: Vec<_> = arrays.into_iter().collect();
        let on_host = arrays.iter().map(|(_, array)| array.as_ref().host()).collect::<Result<Vec<_>>>()?;
        let named: Vec<_> = arrays.iter().zip(&on_host).map(|((name, _), array)| (name.as_ref(), &**array)).collect();
        files::save(path.as_ref(), &named)
    }

    /// Waits for the calls so far. On a GPU a call returns once its kernels are queued; reading an array waits by itself.
    pub fn synchronize(&self) -> Result<()> {
        if let Location::Gpu(gpu) = self.location { gpu.synchronize() } else { Ok(()) }
    }

    /// How long the device takes over the calls that `work` makes. A GPU is timed by events in its stream.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        if let Location::Gpu(gpu) = self.location { gpu.time(work) } else { work().map(|()| start.elapsed()) }
    }

    pub(crate) fn toolchain(&self) -> Option<&Toolchain> {
        self.toolchain.as_deref()
    }
}

impl AsRef<Location> for Device {
    fn as_ref(&self) -> &Location {
        &self.location
    }
}

/// The target's name.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.fmt(f)
    }
}

/// The target, and what runs it.
impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.toolchain() {
            Some(Toolchain::Cuda(gpu, nvrtc)) => {
                write!(
                    f,
                    "{self}, {}, {}, compiled by {nvrtc}",
                    gpu.name(),
                    count(self.target.threads(), "multiprocessor")
                )
            }
            Some(Toolchain::Cpu(compiler)) => write!(
                f,
                "{self}, {}, compiled by {}",
                count(self.target.threads(), "thread"),
                compiler.program().display()
            ),
            None => f.write_str("the evaluator: slow, and the standard for the rest"),
        }
    }
}
