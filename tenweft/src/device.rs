//! Where modules run and arrays live.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ndarray::{ArrayBase, Data, Dimension};
use tenweft_abi::{Backend, DType, Element, Error, HostArray, Result, Target};
use tenweft_runtime::{Compiler, NdArray, files, thread_count};
use tenweft_te::{IntoShape, Size};

/// Something that runs modules: the CPU, or the reference evaluator.
#[derive(Clone)]
pub struct Device {
    target: Target,
    /// `None` for the evaluator.
    compiler: Option<Arc<Compiler>>,
}

impl Device {
    /// Opens a device by the name of its [`Target`].
    ///
    /// If it or its compiler is absent, the error [`is_unavailable`](Error::is_unavailable).
    pub fn open(name: &str) -> Result<Self> {
        let target: Target = name.parse()?;
        if target.is_gpu() {
            return Err(Error::unavailable(format!(
                "this version of tenweft can print kernels for {target}, but cannot run them"
            )));
        }
        if !target.instructions().is_present() {
            return Err(Error::unavailable(format!("this CPU cannot run {}", target.instructions().name())));
        }
        let compiler = (target.backend() == Backend::Cpu).then(Compiler::find).transpose()?.map(Arc::new);
        Ok(Self { target: target.with_threads(thread_count()), compiler })
    }

    /// The devices that are present and run generated code. The evaluator is not among them.
    pub fn all() -> Vec<Self> {
        ["cpu"].into_iter().chain(Target::GPU_NAMES).filter_map(|name| Self::open(name).ok()).collect()
    }

    /// What to schedule for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// A copy of an array of any layout.
    pub fn upload<S: Data<Elem: Element>, D: Dimension>(&self, array: &ArrayBase<S, D>) -> Result<NdArray> {
        NdArray::from_ndarray(array)
    }

    /// An array of zeros, such as [`Module::run_into`](crate::Module::run_into) fills.
    pub fn zeros(&self, shape: impl IntoShape, dtype: DType) -> Result<NdArray> {
        let shape = shape.into_shape();
        let sizes: Option<Vec<usize>> = shape.iter().map(Size::as_usize).collect();
        let sizes = sizes
            .ok_or_else(|| Error::invalid(format!("an array's sizes must be numbers from 0 up, not {shape:?}")))?;
        HostArray::zeros(&sizes, dtype).map(NdArray::from_host)
    }

    /// The named arrays of a `.npz` or `.safetensors` file. That of a `.npy` file is named after the file.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Vec<(String, NdArray)>> {
        files::load(path.as_ref())?.into_iter().map(|(name, array)| Ok((name, NdArray::from_host(array?)))).collect()
    }

    /// Writes named arrays to a `.npz` or `.safetensors` file, or one to a `.npy` file. A failure leaves the file as it was.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        arrays: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<NdArray>)>,
    ) -> Result<()> {
        let arrays: Vec<_> = arrays.into_iter().collect();
        files::save(
            path.as_ref(),
            &arrays.iter().map(|(name, array)| (name.as_ref(), array.as_ref().host())).collect::<Vec<_>>(),
        )
    }

    pub(crate) fn compiler(&self) -> Option<&Compiler> {
        self.compiler.as_deref()
    }
}

impl AsRef<Target> for Device {
    fn as_ref(&self) -> &Target {
        &self.target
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
        match &self.compiler {
            Some(compiler) => write!(
                f,
                "{self}, {}, compiled by {}",
                tenweft_abi::count(self.target.threads(), "thread"),
                compiler.program().display()
            ),
            None => f.write_str("the evaluator: slow, and the standard for the rest"),
        }
    }
}
