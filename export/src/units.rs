//! The units of source that a library is compiled from.

use tenweft_abi::Target;
use tenweft_abi::plan::Unit;
use tenweft_runtime::package::Package;

use crate::c_text::array;

/// A static library leaves out this many units at the start.
pub(crate) const SHARED_ONLY_COUNT: usize = 1;
/// A shared library exports the symbols of this many units at the start.
pub(crate) const PUBLIC_COUNT: usize = 2;

/// The symbols by which the interface calls the main unit, each without its prefix `tenweft_`.
const ENTRY_POINTS: [&str; 8] = ["call", "shapes", "run", "bind", "free", "error", "set_threads", "set_stream"];

/// The table of kernels, the interface, the main unit, and then a CPU's kernels.
pub(crate) fn all(name: &str, package: &Package<'_>, target: &Target, interface: String, main: String) -> Vec<Unit> {
    // A GPU's kernels are in the package, as images.
    let plan = &package.manifest.plan;
    let (kernels, kernel_units) =
        if target.is_gpu() { (&[][..], &[][..]) } else { (&plan.kernels[..], &plan.units[..]) };
    let symbols: Vec<&str> = kernels.iter().map(|kernel| kernel.symbol.as_str()).collect();

    let mut units = Vec::from([table_of_kernels(package, &symbols), interface, main].map(support_unit));
    units.extend_from_slice(kernel_units);

    // Static libraries hide nothing, so a symbol that joins two units must not be that of another library too.
    let entry_points = ENTRY_POINTS.map(|entry_point| format!("tenweft_{entry_point}"));
    let joining = entry_points.iter().map(String::as_str).chain(symbols);
    let renamings: String = joining.map(|symbol| format!("#define {symbol} {symbol}_of_{name}\n")).collect();
    for unit in &mut units {
        unit.source.insert_str(0, &renamings);
    }
    units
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
