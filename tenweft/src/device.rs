//! Where modules run and arrays live.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ndarray::{ArrayBase, Data, Dimension};
use tenweft_abi::{DType, Element, Error, Precision, Result, Target};
use tenweft_runtime::{Location, NdArray, Toolchain, files};
use tenweft_te::{IntoShape, Size};

/// Something that runs modules: the CPU, a GPU, or the reference evaluator.
#[derive(Clone)]
pub struct Device {
    target: Target,
    location: Location,
    /// The evaluator has no toolchain.
    toolchain: Option<Arc<Toolchain>>,
}

impl Device {
    /// Opens a device by the name of its [`Target`].
    ///
    /// `cuda:1` is the second GPU, and `nvptx` is `cuda` through PTX. `cuda:sm_80` is the first GPU, limited to the
    /// instructions of that architecture. `vulkan:portable` is the first GPU, limited to the features that nearly all
    /// GPUs have.
    ///
    /// If the device or its compiler is absent, the error [`is_unavailable`](Error::is_unavailable).
    pub fn open(name: &str) -> Result<Self> {
        let (target, toolchain) = Toolchain::open(name)?;
        let location = toolchain.as_ref().map_or(Location::Host, Toolchain::location);
        Ok(Self { target, location, toolchain: toolchain.map(Arc::new) })
    }

    /// The devices that are present and run generated code. The evaluator is not among them.
    ///
    /// A GPU that several backends reach is listed once for each backend.
    pub fn all() -> Vec<Self> {
        let mut devices = Vec::new();
        if let Ok(cpu) = Self::open("cpu") {
            devices.push(cpu);
        }
        for backend in Target::GPU_NAMES {
            // `nvptx` is another way to compile for the GPUs of `cuda`.
            if backend == "nvptx" {
                continue;
            }
            let mut number = 0;
            while let Ok(gpu) = Self::open(&format!("{backend}:{number}")) {
                devices.push(gpu);
                number += 1;
            }
        }
        devices
    }

    /// The target to schedule for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The same device, on which [`compile`](crate::compile) may give up that much accuracy in products. Arrays serve both.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { target: self.target.with_precision(precision), ..self }
    }

    /// Copies an array of any layout to this device.
    pub fn upload<S: Data<Elem: Element>, D: Dimension>(&self, array: &ArrayBase<S, D>) -> Result<NdArray> {
        self.location.upload(array)
    }

    /// Makes an array of zeros on this device, for example as an output for
    /// [`Module::run_into`](crate::Module::run_into).
    pub fn zeros(&self, shape: impl IntoShape, dtype: DType) -> Result<NdArray> {
        let shape = shape.into_shape();
        let sizes: Option<Vec<usize>> = shape.iter().map(Size::as_usize).collect();
        let sizes = sizes
            .ok_or_else(|| Error::invalid(format!("an array's sizes must be numbers from 0 up, not {shape:?}")))?;
        NdArray::zeros(&sizes, dtype, self.location)
    }

    /// Loads the named arrays of a `.npz`, `.safetensors` or `.gguf` file, or of the shards that a `.safetensors.index.json`
    /// lists. The one array of a `.npy` file is named after the file.
    ///
    /// On the host, the arrays of a `.npy`, `.safetensors` or `.gguf` file of 16 MiB or more are mapped, and take memory only as
    /// they are read. The arrays keep their values if the file is then changed or deleted.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Vec<(String, NdArray)>> {
        self.location.load(path)
    }

    /// Writes named arrays to a `.npz` or `.safetensors` file, or one array to a `.npy` file. A failure leaves the file
    /// as it was.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        arrays: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<NdArray>)>,
    ) -> Result<()> {
        let arrays: Vec<_> = arrays.into_iter().collect();
        let named: Vec<_> = arrays.iter().map(|(name, array)| (name.as_ref(), array.as_ref())).collect();
        files::save(path.as_ref(), &named)
    }

    /// Waits until all calls so far have finished.
    ///
    /// On a GPU a call returns once its kernels are queued. Reading an array needs no `synchronize`, since the read
    /// waits by itself.
    pub fn synchronize(&self) -> Result<()> {
        if let Location::Gpu(gpu) = self.location { gpu.synchronize() } else { Ok(()) }
    }

    /// Measures how long the device takes for the calls that `work` makes. A CUDA GPU is timed by events in its stream.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        if let Location::Gpu(gpu) = self.location {
            return gpu.time(Box::new(work));
        }
        let start = Instant::now();
        work()?;
        Ok(start.elapsed())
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

/// Prints the target's name.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.fmt(f)
    }
}

/// Prints the target's name, and the toolchain that compiles for the target.
impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.toolchain() {
            Some(toolchain) => write!(f, "{self}, {toolchain}"),
            None => f.write_str("the evaluator: slow, and the standard for the rest"),
        }
    }
}
