//! Runs plans on the CPU: C through the system's compiler, on a team of threads.

mod compiler;
mod compiler_facts;
mod float_mode;
mod launcher;
mod library;
mod linker;
mod openmp;
mod programs;
mod share;
mod team;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use compiler::CCompiler;
pub use float_mode::set_flush_subnormals;
use launcher::CpuKernels;
use library::Library;
pub use library::is_in_c_library;
pub use linker::Linkage;
pub use openmp::OpenMp;
use tenweft_abi::plan::Kernel;
use tenweft_abi::{Error, Result, Target, count};

use crate::compile::Compiler;
use crate::device::{Code, Kernels, Loader};
use crate::package::Package;
use crate::threads::thread_count;

/// Finds the C compiler.
pub(crate) fn loader() -> Result<Box<dyn Loader>> {
    Ok(Box::new(CpuLoader { compiler: CCompiler::find()? }))
}

struct CpuLoader {
    compiler: CCompiler,
}

impl Loader for CpuLoader {
    fn compiler(&self) -> Option<&dyn Compiler> {
        Some(&self.compiler)
    }

    fn load(&self, kernels: &[Kernel], units: &[Code<'_>]) -> Result<Arc<dyn Kernels>> {
        let libraries = units.iter().map(|code| Library::of_binary(code.binary())).collect::<Result<Vec<_>>>()?;
        let mut functions = Vec::new();
        for kernel in kernels {
            functions.push(libraries[kernel.unit].function(&kernel.symbol)?);
        }
        Ok(Arc::new(CpuKernels::new(functions, libraries)))
    }
}

impl fmt::Display for CpuLoader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, compiled by {}", count(thread_count(), "thread"), self.compiler.program().display())
    }
}

/// Loads the kernels of a library that was exported for `target`. The file at `path` holds `bytes`, and in them `package`.
pub(crate) fn load_exported(
    path: &Path,
    bytes: &[u8],
    package: &Package<'_>,
    target: &Target,
) -> Result<Arc<dyn Kernels>> {
    library::check_system(bytes)?;
    if !target.instructions().is_present() {
        let error = Error::unavailable(format!("this CPU cannot run {target}"));
        return Err(error.help("export the library again with a lower `--cpu`"));
    }
    let library = Library::of_export(path, bytes)?;
    let functions = library.functions(&package.table_symbol(), package.manifest.plan.kernels.len())?;
    Ok(Arc::new(CpuKernels::new(functions, vec![library])))
}
