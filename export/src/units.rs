//! Says which units of source go into which library, and compiles them.

use std::path::{Path, PathBuf};

use tenweft_abi::plan::Unit;
use tenweft_abi::{Result, Target};
use tenweft_runtime::CCompiler;
use tenweft_runtime::package::Package;

use crate::c_text::array;

/// The symbols by which the interface calls the main unit, each without its prefix `tenweft_`.
const ENTRY_POINTS: [&str; 8] = ["call", "shapes", "run", "bind", "free", "error", "set_threads", "set_stream"];

/// The units of source that a library is compiled from.
pub(crate) struct Units {
    table_of_kernels: Unit,
    interface: Unit,
    /// The main unit, and a CPU's kernels.
    private: Vec<Unit>,
}

/// The files that the [`Units`] are compiled to.
pub(crate) struct Objects {
    table_of_kernels: PathBuf,
    interface: PathBuf,
    pub private: Vec<PathBuf>,
}

impl Units {
    pub fn new(name: &str, package: &Package<'_>, target: &Target, interface: String, main: String) -> Self {
        // A GPU's kernels are in the package, as images.
        let plan = &package.manifest.plan;
        let (kernels, kernel_units) =
            if target.is_gpu() { (&[][..], &[][..]) } else { (&plan.kernels[..], &plan.units[..]) };
        let symbols: Vec<&str> = kernels.iter().map(|kernel| kernel.symbol.as_str()).collect();

        // Static libraries hide nothing, so a symbol that joins two units must not be that of another library too.
        let entry_points = ENTRY_POINTS.map(|entry_point| format!("tenweft_{entry_point}"));
        let joining = entry_points.iter().map(String::as_str).chain(symbols.iter().copied());
        let renamings: String = joining.map(|symbol| format!("#define {symbol} {symbol}_of_{name}\n")).collect();
        let renamed = |unit: Unit| Unit { source: renamings.clone() + &unit.source, ..unit };

        let mut private = vec![renamed(support_unit(main))];
        private.extend(kernel_units.iter().cloned().map(renamed));
        Self {
            table_of_kernels: renamed(support_unit(table_of_kernels(package, &symbols))),
            interface: renamed(support_unit(interface)),
            private,
        }
    }

    /// Compiles all units side by side, into `folder`.
    pub fn compile(self, compiler: &CCompiler, folder: &Path) -> Result<Objects> {
        let mut units = vec![self.table_of_kernels, self.interface];
        units.extend(self.private);
        let mut objects = compiler.objects(&units, folder)?;
        Ok(Objects { table_of_kernels: objects.remove(0), interface: objects.remove(0), private: objects })
    }
}

impl Objects {
    /// The objects whose symbols a shared library exports.
    pub fn public(&self) -> [PathBuf; 2] {
        [self.table_of_kernels.clone(), self.interface.clone()]
    }

    /// A static library has no table of kernels, since `tenweft-runtime` cannot load it.
    pub fn for_static_library(&self) -> Vec<PathBuf> {
        [std::slice::from_ref(&self.interface), &self.private].concat()
    }
}

fn table_of_kernels(package: &Package<'_>, symbols: &[&str]) -> String {
    let declarations: String = symbols.iter().map(|symbol| format!("void {symbol}();\n")).collect();
    let table = package.table_symbol();
    format!("{declarations}__attribute__((visibility(\"default\"))) void (*const {table}[])() = {};\n", array(symbols))
}

/// The support code is compiled without the target's instructions, so that it can refuse a CPU that lacks them.
fn support_unit(source: String) -> Unit {
    Unit { source, flags: ["-std=gnu11", "-O2", "-w"].map(String::from).into() }
}
