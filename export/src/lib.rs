//! Writes a plan as a C library. Its kernels are linked with the plan as tables, and with `support/*.h`, which follow them.

mod interface;
mod tables;

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use tenweft_abi::plan::Unit;
use tenweft_abi::{Backend, Error, Plan, Result, Target, ensure};
use tenweft_runtime::package::{self, Manifest, Package, Span, Writer};
use tenweft_runtime::{CCompiler, Image, Module, Nvrtc, compile_all, files};

use interface::Interface;
use tables::literal;

const SYSTEM_HEADERS: &str =
    "dlfcn pthread sched signal stdarg stdatomic stdbool stddef stdint stdio stdlib string time";

/// The part of the library's file that holds the package.
const PACKAGE_SECTION: &str = ".tenweft";
/// A larger package is linked by a script, which GNU ld and lld take, and some other linkers do not.
const LARGE_PACKAGE_BYTES: usize = 1 << 30;

/// `module` is the one that runs `plan`, if there is one. Gives the library's path.
pub fn write(path: &Path, plan: &Plan, module: Option<&Module>) -> Result<PathBuf> {
    let target: Target = plan.target.parse()?;
    ensure!(target.backend() != Backend::Reference, "the evaluator has no kernels to export");
    ensure!(plan.call.exchanges.is_empty(), "a module with collectives cannot be exported");
    if !matches!(target.backend(), Backend::Cpu | Backend::Cuda(_)) {
        return Err(
            Error::invalid(format!("a module for {target} cannot be exported")).help("export it for `cpu` or `cuda`")
        );
    }
    let is_folder = path.as_os_str().as_bytes().ends_with(b"/");
    let name = path.file_name().filter(|_| !is_folder).unwrap_or_default().to_string_lossy();
    interface::check_name(&name).map_err(|error| error.context(format!("cannot export to {}", path.display())))?;
    let architecture = target.instructions().architecture().unwrap_or(env::consts::ARCH);
    if architecture != env::consts::ARCH && env::var_os("CC").is_none() {
        let error = Error::unavailable(format!("{target} needs a C compiler for {architecture}"));
        return Err(error.help(format!("set CC to one, such as {architecture}-linux-gnu-gcc")));
    }
    let compiler = CCompiler::find()?;
    let failed = |error: io::Error| Error::system(format!("cannot export to {}: {error}", path.display()));
    let workshop = tempfile::tempdir().map_err(failed)?;
    let embedded = workshop.path().join("package");
    let mut writer = Writer::create(&embedded)?;
    let (manifest, values) = pack(&mut writer, plan, &target, module)?;
    let written = writer.finish(&manifest)?;
    let package = Package { manifest, bytes: written.bytes() };
    let interface = Interface::new(&name, &package, &target);

    let sources = [main_source(&package, &values, &target, &embedded), interface.source()];
    let own = sources.map(|source| Unit { source, flags: ["-std=gnu11", "-O2", "-w"].map(String::from).into() });
    let units: Vec<Unit> = plan.units.iter().filter(|_| !target.is_gpu()).cloned().chain(own).collect();
    let file_name = format!("lib{name}.so");
    let large_section = (package.bytes.len() > LARGE_PACKAGE_BYTES).then_some(PACKAGE_SECTION);
    let library = compiler.link(&units, &file_name, &interface.version, large_section, workshop.path())?;

    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
    let system = |error: io::Error| Error::system(error.to_string());
    let mut library = fs::File::open(library).map_err(failed)?;
    files::replace(&path.with_file_name(&file_name), |file| io::copy(&mut library, file).map(drop).map_err(system))?;
    let header = interface.header();
    files::replace(&path.with_file_name(format!("{name}.h")), |file| {
        file.write_all(header.as_bytes()).map_err(system)
    })?;
    Ok(path.with_file_name(file_name))
}

/// Writes a package's values and images. Gives its manifest, and the part of it that holds values.
fn pack(writer: &mut Writer, plan: &Plan, target: &Target, module: Option<&Module>) -> Result<(Manifest, Span)> {
    let start = writer.position();
    let constants = plan.constants.iter().map(|values| writer.store(values)).collect::<Result<_>>()?;
    let bound = module.map_or(Ok(None), |module| module.store_bound_params(writer))?;
    let (values, mut images) = (start..writer.position(), Vec::new());
    if target.is_gpu() {
        let compilers = [Nvrtc::find(target, Image::Cubin)?, Nvrtc::find(target, Image::Ptx)?];
        let all_machine_code = compile_all(&compilers[0], &plan.units)?;
        let all_ptx = compile_all(&compilers[1], &plan.units)?;
        for (machine_code, ptx) in all_machine_code.iter().zip(&all_ptx) {
            images.push(vec![writer.add(&machine_code.bytes)?, writer.add(&ptx.bytes)?]);
        }
    }
    Ok((Manifest { plan: plan.clone(), constants, bound, images }, values))
}

/// All of the library but its interface and a CPU's kernels. `embedded` is the package's file.
fn main_source(package: &Package<'_>, values: &Span, target: &Target, embedded: &Path) -> String {
    let includes: String = SYSTEM_HEADERS.split(' ').map(|header| format!("#include <{header}.h>\n")).collect();
    // The path is a string for the assembler, inside one for C.
    let assembly = format!(
        ".pushsection {PACKAGE_SECTION}, \"a\"\n.balign {}\n.hidden tenweft_package\n.globl tenweft_package\ntenweft_package: .incbin {}\n.popsection",
        package::ALIGNMENT,
        literal(embedded.as_os_str().as_bytes())
    );
    let device: &[&str] = if target.is_gpu() {
        &[include_str!("support/cuda.h")]
    } else {
        &[include_str!("support/cores.h"), include_str!("support/threads.h"), include_str!("support/cpu.h")]
    };
    [
        &format!("#define _GNU_SOURCE\n{includes}__asm__({});", literal(assembly)),
        include_str!("support/dlpack.h"),
        include_str!("support/entry.h"),
        include_str!("support/plan.h"),
        &tables::print(package, values, target),
        &device.concat(),
        include_str!("support/arguments.h"),
        include_str!("support/module.h"),
    ]
    .join("\n")
}
