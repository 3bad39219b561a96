//! Writes a plan as a C library and its header. Users call `Module::export` of the `tenweft` crate instead.
//!
//! The library needs nothing of tenweft when it runs. It is linked from these parts:
//!
//! | part | made by | holds |
//! |---|---|---|
//! | the package | `pack.rs` | the plan for `tenweft-runtime`, values, and a GPU's images |
//! | the main unit | `main_unit.rs` | the package, the plan as C tables (`tables.rs`), and `support/*.h`, which follow those tables |
//! | the interface | `interface.rs` | the functions that users call, which `header.rs` declares |
//! | a CPU's kernels | the plan's units | the generated code |

mod c_text;
mod formulas;
mod header;
mod interface;
mod main_unit;
mod name;
mod pack;
mod tables;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{env, fs};

use interface::Interface;
use main_unit::PACKAGE_SECTION;
use tenweft_abi::plan::Unit;
use tenweft_abi::{Backend, Error, Plan, Result, Target, bail, ensure};
use tenweft_runtime::package::Package;
use tenweft_runtime::{CCompiler, Module, compiler_of, files};

/// A larger package is linked by a script, which GNU ld and lld take, and some other linkers do not.
const LARGE_PACKAGE_BYTES: usize = 1 << 30;

/// For the `path` `build/model`, writes `build/libmodel.so` and `build/model.h`, and gives the library's path.
///
/// `module` is the module that runs `plan`, if there is one. If its params are bound, the library holds them.
pub fn write(path: &Path, plan: &Plan, module: Option<&Module>) -> Result<PathBuf> {
    let target: Target = plan.target.parse()?;
    check_plan(plan, &target)?;
    let name = name::of_path(path)?;
    let compiler = find_compiler(&target)?;
    let failed = |error: io::Error| Error::system(format!("cannot export to {}: {error}", path.display()));
    let workshop = tempfile::tempdir().map_err(failed)?;

    let package_path = workshop.path().join("package");
    let packed = pack::write(&package_path, plan, &target, module)?;
    let package = Package { manifest: packed.manifest, bytes: packed.file.bytes() };
    let interface = Interface::new(&name, &package.manifest, &target);
    let header = header::print(&interface, &target, compiler_of(&package));

    // A GPU's kernels are in the package, as images.
    let mut units = if target.is_gpu() { Vec::new() } else { plan.units.clone() };
    units.push(support_unit(main_unit::print(&package, &package_path, &packed.values, &target)));
    units.push(support_unit(interface.source(&header)));
    let library_name = format!("lib{name}.so");
    let large_section = if package.bytes.len() > LARGE_PACKAGE_BYTES { Some(PACKAGE_SECTION) } else { None };
    let linked = compiler.link(&units, &library_name, &interface.version, large_section, workshop.path())?;

    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder).map_err(failed)?;
    }
    let library_path = path.with_file_name(library_name);
    install(&library_path, fs::File::open(linked).map_err(failed)?)?;
    install(&path.with_file_name(format!("{name}.h")), header.as_bytes())?;
    Ok(library_path)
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

/// For another architecture than this machine's, the user must name a cross-compiler.
fn find_compiler(target: &Target) -> Result<CCompiler> {
    let architecture = target.instructions().architecture().unwrap_or(env::consts::ARCH);
    if architecture != env::consts::ARCH && env::var_os("CC").is_none() {
        let error = Error::unavailable(format!("{target} needs a C compiler for {architecture}"));
        return Err(error.help(format!("set CC to one, such as {architecture}-linux-gnu-gcc")));
    }
    CCompiler::find()
}

/// The support code is compiled without the target's instructions, so that it can refuse a CPU that lacks them.
fn support_unit(source: String) -> Unit {
    Unit { source, flags: ["-std=gnu11", "-O2", "-w"].map(String::from).into() }
}

/// Replaces the file at `path`. A failure leaves an existing file as it was.
fn install(path: &Path, mut contents: impl Read) -> Result<()> {
    files::replace(path, |file| {
        io::copy(&mut contents, file).map_err(|error| Error::system(error.to_string()))?;
        Ok(())
    })
}
