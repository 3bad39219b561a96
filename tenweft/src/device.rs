//! Where modules run and arrays live.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ndarray::{ArrayBase, Data, Dimension};
use tenweft_abi::{DType, Element, Error, Result, Target};
use tenweft_runtime::{Location, NdArray, Toolchain, files};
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
    /// instructions of that architecture, and `vulkan:portable` the first with only what nearly all have.
    /// If the device or its compiler is absent, the error [`is_unavailable`](Error::is_unavailable).
    pub fn open(name: &str) -> Result<Self> {
        let (target, toolchain) = Toolchain::open(name)?;
        let location = toolchain.as_ref().map_or(Location::Host, Toolchain::location);
        Ok(Self { target, location, toolchain: toolchain.map(Arc::new) })
    }

    /// The devices that are present and run generated code. The evaluator is not among them.
    ///
    /// A GPU that several backends reach is there once for each.
    pub fn all() -> Vec<Self> {
        let of = |backend| (0..).map_while(move |number: usize| Self::open(&format!("{backend}:{number}")).ok());
        let gpus = Target::GPU_NAMES.into_iter().filter(|&backend| backend != "nvptx").flat_map(of);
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

    /// The named arrays of a `.npz` or `.safetensors` file, or of the shards that a `.safetensors.index.json` lists. That
    /// of a `.npy` file is named after the file.
    ///
    /// On the host, the arrays of a `.npy` or `.safetensors` file of 16 MiB or more are mapped, and take memory only as
    /// they are read. They keep their values if the file is then changed or deleted.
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
        let named: Vec<_> = arrays.iter().map(|(name, array)| (name.as_ref(), array.as_ref())).collect();
        files::save(path.as_ref(), &named)
    }

    /// Waits for the calls so far. On a GPU a call returns once its kernels are queued; reading an array waits by itself.
    pub fn synchronize(&self) -> Result<()> {
        if let Location::Gpu(gpu) = self.location { gpu.synchronize() } else { Ok(()) }
    }

    /// How long the device takes over the calls that `work` makes. A CUDA GPU is timed by events in its stream.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        if let Location::Gpu(gpu) = self.location { gpu.time(Box::new(work)) } else { work().map(|()| start.elapsed()) }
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
            Some(toolchain) => write!(f, "{self}, {toolchain}"),
            None => f.write_str("the evaluator: slow, and the standard for the rest"),
        }
    }
}
