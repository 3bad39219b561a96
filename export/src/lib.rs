//! Writes a plan as a C library and its header. Users call `Module::export` of the `tenweft` crate instead.
//!
//! The library needs nothing of tenweft when it runs. A shared and a static one are made from these parts:
//!
//! | part | made by | holds |
//! |---|---|---|
//! | the package | `pack.rs` | the plan for `tenweft-runtime`, values, and a GPU's images |
//! | the main unit | `main_unit.rs` | the package, the plan as C tables (`tables.rs`), and `support/*.h`, which follow those tables |
//! | the interface | `interface.rs` | the functions that users call, which `header.rs` declares |
//! | a CPU's kernels | the plan's units | the generated code |
//! | the table of those | `units.rs` | what `tenweft-runtime` looks for in a shared library |

mod archive;
mod c_text;
mod destination;
mod formulas;
mod header;
mod interface;
mod main_unit;
mod name;
mod pack;
mod tables;
mod units;

use std::path::{Path, PathBuf};

use destination::{Destination, cannot_export};
use interface::Interface;
use main_unit::PACKAGE_SECTION;
use tenweft_abi::{Backend, Error, Plan, Result, Target, bail, ensure};
use tenweft_runtime::package::Package;
use tenweft_runtime::{CCompiler, Linkage, Module, Platform, compiler_of};
use units::Units;

/// A larger package is linked by a script, which GNU ld and lld take, and some other linkers do not.
const LARGE_PACKAGE_BYTES: usize = 1 << 30;
/// A program, and a library for macOS or Windows, must stay somewhat under 2 GiB.
const MAX_PACKAGE_BYTES_WITHOUT_SCRIPT: usize = 7 << 28;

/// For the `path` `build/model`, writes a shared and a static library and `model.h` in `build`, and gives the first one's path.
///
/// `module` is the module that runs `plan`, if there is one. If its params are bound, the libraries hold them.
pub fn write(path: &Path, plan: &Plan, module: Option<&Module>) -> Result<PathBuf> {
    let target: Target = plan.target.parse()?;
    check_plan(plan, &target)?;
    let compiler = find_compiler(&target)?;
    let platform = compiler.platform()?;
    let name = name::of_path(path, platform)?;
    let workshop = tempfile::tempdir().map_err(|error| cannot_export(path, &error))?;

    // The file is named after its folder, since an assembler would prefer a file of the same name in the user's own.
    let package_path = workshop.path().join(workshop.path().file_name().unwrap_or_default());
    let packed = pack::write(&package_path, plan, &target, module)?;
    let package = Package { manifest: packed.manifest, bytes: packed.file.bytes() };
    check_size(&package, platform)?;
    let interface = Interface::new(&name, &package.manifest, &target);
    let header = header::print(&interface, &target, compiler_of(&package));
    let embedding = main_unit::embed(&name, &package_path, platform);
    let main = main_unit::print(&package, &embedding, &packed.values, &target, platform);
    let units = Units::new(&name, &package, &target, interface.source(&header), main);

    let objects = units.compile(&compiler, workshop.path())?;
    let linkage = Linkage {
        name: &name,
        public_objects: &objects.public(),
        private_objects: &objects.private,
        version: Some(&interface.version),
        large_section: (package.bytes.len() > LARGE_PACKAGE_BYTES).then_some(PACKAGE_SECTION),
    };
    compiler.link(&linkage, workshop.path())?;

    let destination = Destination::create(path, &name, platform)?;
    let shared_library = destination.copy_shared_library(workshop.path())?;
    if package.bytes.len() <= MAX_PACKAGE_BYTES_WITHOUT_SCRIPT {
        destination.write_static_library(&objects.for_static_library())?;
    } else {
        // A static library that was left here would have the values of an earlier export.
        destination.remove_static_library()?;
    }
    destination.write_header(&header)?;
    Ok(shared_library)
}

fn check_plan(plan: &Plan, target: &Target) -> Result<()> {
    if target.backend() == Backend::Reference {
        bail!("the evaluator has no kernels to export");
    }
    ensure!(plan.call.exchanges.is_empty(), "a module with collectives cannot be exported");
    if !matches!(target.backend(), Backend::Cpu | Backend::Cuda(_)) {
        let error = Error::invalid(format!("a module for {target} cannot be exported"));
        return Err(error.help("export it for `cpu` or `cuda`"));
    }
    Ok(())
}

fn check_size(package: &Package<'_>, platform: Platform) -> Result<()> {
    if platform != Platform::Elf && package.bytes.len() > MAX_PACKAGE_BYTES_WITHOUT_SCRIPT {
        let error = Error::invalid("a library for macOS or Windows can hold at most 1.75 GiB of values");
        return Err(error.help("leave the params out of the library, and pass them to it"));
    }
    Ok(())
}

/// The compiler decides the system that the library is for, but the target decides its instructions.
fn find_compiler(target: &Target) -> Result<CCompiler> {
    let compiler = CCompiler::find_for_any_system()?;
    if let (Some(needed), Some(made)) = (target.instructions().architecture(), compiler.architecture()?)
        && needed != made
    {
        let program = compiler.program().display();
        let error =
            Error::unavailable(format!("the instructions need a C compiler for {needed}, and {program} is for {made}"));
        let suitable = if made == "aarch64" { "neon" } else { "x86-64-v3" };
        return Err(
            error.help(format!("choose others, such as `--cpu {suitable}`, or set CC to a compiler for {needed}"))
        );
    }
    Ok(compiler)
}
