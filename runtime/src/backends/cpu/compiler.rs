//! Finds and runs the system's C compiler.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;
use std::{env, fs, io};

use tempfile::TempDir;
use tenweft_abi::plan::Unit;
use tenweft_abi::{Error, Result};

use super::compiler_facts::CompilerFacts;
use super::linker::Linkage;
use super::programs::{behind_launcher, locate};
use crate::cache;
use crate::compile::{Compiler, complaint, side_by_side, stamp};
use crate::os::{self, Platform};

/// With these flags gcc mixes independent chains of arithmetic, as clang does unasked. clang refuses the flags.
const GCC_FLAGS: [&str; 2] = ["-fschedule-insns", "-fsched-pressure"];

/// On Windows, gcc aligns its stack to only 16 bytes, but saves wider vectors there by instructions that need more.
const MINGW_GCC_FLAG: &str = "-Wa,-muse-unaligned-vector-move";

/// The programs that take Microsoft's flags. Microsoft's own has no vector extensions either.
const MICROSOFTS_DRIVERS: [&str; 2] = ["cl", "clang-cl"];

/// The first gcc with `__builtin_convertvector`.
const OLDEST_GCC: u32 = 9;

/// The C compiler: `$CC`, or else the first of `cc`, `gcc` and `clang` on the path.
#[derive(Clone, Debug)]
pub struct CCompiler {
    program: PathBuf,
    /// The words after the first in `$CC`, as in `ccache gcc`.
    arguments: Vec<OsString>,
    /// Whether this process is to load the compiler's libraries. An export may be for any system.
    is_for_host: bool,
    facts: OnceLock<CompilerFacts>,
}

impl Compiler for CCompiler {
    fn identity(&self) -> String {
        let stamps: Vec<String> = self.programs().iter().map(|program| stamp(program)).collect();
        let prelude = blake3::hash(os::WINDOWS_PRELUDE.as_bytes());
        format!("{stamps:?} {:?} {GCC_FLAGS:?} {MINGW_GCC_FLAG} {prelude}", self.arguments)
    }

    fn extension(&self) -> &'static str {
        env::consts::DLL_EXTENSION
    }

    /// Gives a shared library.
    fn translate(&self, unit: &Unit) -> Result<Vec<u8>> {
        let workshop = workshop()?;
        let folder = workshop.path();
        let platform = self.platform()?;
        let library = folder.join(platform.shared_library("kernels"));
        if platform.is_windows() {
            // The linker's list of exports is read from the object.
            let objects = [folder.join("kernels.o")];
            self.compile_to(&objects[0], unit, &["-c"])?;
            let linkage = Linkage {
                name: "kernels",
                public_objects: &objects,
                private_objects: &[],
                version: None,
                large_section: None,
            };
            self.link(&linkage, folder)?;
        } else {
            self.compile_to(&library, unit, platform.linker_flags())?;
        }
        fs::read(&library).map_err(|error| cannot_use(&library, &error))
    }
}

impl CCompiler {
    /// Finds the compiler without starting it. It is taken to compile for this machine.
    pub fn find() -> Result<Self> {
        let (program, arguments) = match env::var_os("CC").filter(|chosen| !chosen.to_string_lossy().trim().is_empty())
        {
            Some(chosen) => chosen_command(&chosen)?,
            None => (usual_program()?, Vec::new()),
        };
        if MICROSOFTS_DRIVERS.iter().any(|name| program.file_stem().is_some_and(|stem| stem.eq_ignore_ascii_case(name)))
        {
            let error = Error::unavailable(format!("CC is {}, which cannot build kernels", program.display()));
            return Err(error.help("set CC to clang (`winget install LLVM.LLVM`), or to MinGW's gcc"));
        }
        Ok(Self { program, arguments, is_for_host: true, facts: OnceLock::new() })
    }

    /// Finds the compiler, which may compile for any system.
    pub fn find_for_any_system() -> Result<Self> {
        Ok(Self { is_for_host: false, ..Self::find()? })
    }

    /// The compiler's path.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// The kind of libraries that the compiler makes.
    pub fn platform(&self) -> Result<Platform> {
        if let Some(platform) = self.assumed_platform() {
            return Ok(platform);
        }
        let facts = self.facts()?;
        if self.is_for_host && !facts.suits(env::consts::OS, env::consts::ARCH) {
            return Err(no_compiler(&format!("{} does not compile for this system", self.program.display())));
        }
        Ok(facts.platform)
    }

    /// The platform, if it is known without asking the compiler. Asking takes as long as compiling a small kernel does.
    fn assumed_platform(&self) -> Option<Platform> {
        os::PLATFORM.filter(|_| self.is_for_host)
    }

    /// What the compiler compiles for, as `std::env::consts::ARCH` names it, if kernels have instructions for that.
    pub fn architecture(&self) -> Result<Option<&'static str>> {
        Ok(self.facts()?.architecture)
    }

    /// Compiles each unit to an object in `folder`. Only the symbols that ask for it are visible outside a shared library.
    pub fn objects(&self, units: &[Unit], folder: &Path) -> Result<Vec<PathBuf>> {
        side_by_side(units.len(), &|number| {
            let object = folder.join(format!("{number}.o"));
            self.compile_to(&object, &units[number], &["-c", "-fvisibility=hidden"])?;
            Ok(object)
        })
    }

    /// Makes a shared library in `folder`, and its import library if the platform has those.
    pub fn link(&self, linkage: &Linkage<'_>, folder: &Path) -> Result<()> {
        let platform = self.platform()?;
        let mut command = self.command();
        command.args(linkage.arguments(platform, folder)?);
        self.run(command, &folder.join(platform.shared_library(linkage.name)))
    }

    /// Writes the unit's source beside `output`, and compiles it.
    fn compile_to(&self, output: &Path, unit: &Unit, flags: &[&str]) -> Result<()> {
        let source = output.with_extension("c");
        let platform = self.platform()?;
        fs::write(&source, [platform.prelude(), &unit.source].concat()).map_err(|error| cannot_use(&source, &error))?;
        let mut command = self.command();
        command.args(&unit.flags);
        if self.is_gcc() {
            command.args(GCC_FLAGS);
            command.args((platform == Platform::MinGw).then_some(MINGW_GCC_FLAG));
        }
        if let Some(folder) = output.parent().filter(|_| platform.is_windows()) {
            // Source may have the assembler embed a file of that folder.
            command.arg("-I").arg(folder);
        }
        command.arg("-pipe").args(platform.compiler_flags()).arg(source).args(flags);
        self.run(command, output)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        // `$CC` may have flags that would change results.
        command.args(&self.arguments).arg("-fno-fast-math");
        command
    }

    /// Runs `command`, which is to make the file `output`.
    fn run(&self, mut command: Command, output: &Path) -> Result<()> {
        let outcome = command.arg("-o").arg(output).output().map_err(|error| self.cannot_start(&error))?;
        if outcome.status.success() && output.exists() { Ok(()) } else { Err(self.failure(&outcome)) }
    }

    fn cannot_start(&self, error: &io::Error) -> Error {
        let message = format!("cannot start the C compiler {}: {error}", self.program.display());
        if error.kind() == io::ErrorKind::WouldBlock {
            Error::system(message).help("raise the limit on processes")
        } else {
            Error::unavailable(message)
        }
    }

    fn failure(&self, outcome: &Output) -> Error {
        let name = self.program.display();
        if let Some(version) = self.facts().ok().and_then(|facts| facts.gcc_version)
            && version < OLDEST_GCC
        {
            let message = format!("the C compiler {name} is gcc {version}, which is too old");
            return Error::unavailable(message).help(format!("set CC to gcc {OLDEST_GCC} or later, or to clang"));
        }
        // Microsoft's linker prints its errors to the standard output.
        let complaint = complaint(&String::from_utf8_lossy(&[&outcome.stdout[..], &outcome.stderr].concat()));
        let message = format!("the C compiler {name} made no library ({})\n{complaint}", outcome.status);
        Error::system(message.trim_end()).help("CC must be gcc or clang; `tenweft show` prints the source")
    }

    /// The files that `$CC` runs, with links followed. The last is the compiler itself.
    fn programs(&self) -> Vec<PathBuf> {
        let mut words = vec![self.program.as_path()];
        words.extend(self.arguments.iter().map(Path::new));
        let mut programs: Vec<PathBuf> = words.iter().filter_map(|word| locate(word)).collect();
        if let Some(compiler) = behind_launcher(&words) {
            programs.push(compiler);
        }
        programs.iter().filter_map(|program| program.canonicalize().ok()).collect()
    }

    /// Goes by the file's name, unless the compiler has to be asked anyway.
    fn is_gcc(&self) -> bool {
        if self.assumed_platform().is_none() {
            return self.facts().is_ok_and(|facts| facts.gcc_version.is_some());
        }
        let path = self.programs().pop().unwrap_or_default();
        path.file_name().is_some_and(|name| name.to_string_lossy().split('-').any(|part| part == "gcc"))
    }

    /// Starts the compiler, the first time. One that fails here is left to fail again when it compiles, which tells more.
    fn facts(&self) -> Result<&CompilerFacts> {
        if let Some(facts) = self.facts.get() {
            return Ok(facts);
        }
        let outcome = self.command().args(CompilerFacts::FLAGS).output().map_err(|error| self.cannot_start(&error))?;
        Ok(self.facts.get_or_init(|| CompilerFacts::from_macros(&String::from_utf8_lossy(&outcome.stdout))))
    }
}

/// The program of `$CC`, and its arguments.
fn chosen_command(chosen: &OsString) -> Result<(PathBuf, Vec<OsString>)> {
    // A path may have spaces in it.
    if let Some(program) = locate(Path::new(chosen)) {
        return Ok((program, Vec::new()));
    }
    let chosen = chosen.to_string_lossy();
    let mut words = chosen.split_whitespace();
    let program = words.next().and_then(|first| locate(Path::new(first)));
    let program = program.ok_or_else(|| no_compiler(&format!("CC is `{chosen}`, which was not found")))?;
    Ok((program, words.map(OsString::from).collect()))
}

fn usual_program() -> Result<PathBuf> {
    let mut names = ["cc", "gcc", "clang"].map(PathBuf::from).into_iter().chain(os::unlisted_compiler());
    names.find_map(|name| locate(&name)).ok_or_else(|| no_compiler("none of `cc`, `gcc` and `clang` is on the PATH"))
}

/// A new folder to work in: in the system's temporary folder, or failing that in the kernel cache.
pub(super) fn workshop() -> Result<TempDir> {
    let error = match tempfile::tempdir() {
        Ok(workshop) => return Ok(workshop),
        Err(error) => error,
    };
    let in_cache = cache::folder(cache::KERNELS).and_then(|folder| tempfile::tempdir_in(folder).ok());
    in_cache.ok_or_else(|| Error::system(format!("cannot make a folder to compile in: {error}")))
}

fn no_compiler(cause: &str) -> Error {
    Error::unavailable(format!("no C compiler: {cause}")).help(os::COMPILER_ADVICE)
}

fn cannot_use(file: &Path, error: &io::Error) -> Error {
    Error::system(format!("cannot compile in {}: {error}", file.parent().unwrap_or(file).display()))
}
