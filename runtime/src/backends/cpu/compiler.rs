//! Finds and runs the system's C compiler.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs, io};

use tempfile::TempDir;
use tenweft_abi::plan::Unit;
use tenweft_abi::{Error, Result};

use super::programs::{behind_launcher, locate};
use crate::cache;
use crate::compile::{Compiler, complaint, side_by_side, stamp};

/// With these flags gcc mixes independent chains of arithmetic, as clang does unasked. clang refuses the flags.
const GCC_FLAGS: [&str; 2] = ["-fschedule-insns", "-fsched-pressure"];

/// The first gcc with `__builtin_convertvector`.
const OLDEST_GCC: u32 = 9;

/// The C compiler: `$CC`, or else the first of `cc`, `gcc` and `clang` on the path.
#[derive(Clone, Debug)]
pub struct CCompiler {
    program: PathBuf,
    /// The words after the first in `$CC`, as in `ccache gcc`.
    arguments: Vec<OsString>,
}

impl Compiler for CCompiler {
    fn identity(&self) -> String {
        let stamps: Vec<String> = self.programs().iter().map(|program| stamp(program)).collect();
        format!("{stamps:?} {:?} {GCC_FLAGS:?}", self.arguments)
    }

    fn extension(&self) -> &'static str {
        "so"
    }

    /// Gives a shared library.
    fn translate(&self, unit: &Unit) -> Result<Vec<u8>> {
        let workshop = workshop()?;
        let library = workshop.path().join("kernels.so");
        self.compile_to(&library, unit, &["-shared", "-lm"])?;
        fs::read(&library).map_err(|error| cannot_use(&library, &error))
    }
}

impl CCompiler {
    /// Finds the compiler without starting it.
    pub fn find() -> Result<Self> {
        let Some(chosen) = env::var_os("CC").filter(|chosen| !chosen.to_string_lossy().trim().is_empty()) else {
            let program = ["cc", "gcc", "clang"].iter().find_map(|name| locate(Path::new(name)));
            let program = program.ok_or_else(|| no_compiler("`cc` is not on the PATH"))?;
            return Ok(Self { program, arguments: Vec::new() });
        };
        // A path may have spaces in it.
        if let Some(program) = locate(Path::new(&chosen)) {
            return Ok(Self { program, arguments: Vec::new() });
        }
        let chosen = chosen.to_string_lossy();
        let mut words = chosen.split_whitespace();
        let program = words.next().and_then(|first| locate(Path::new(first)));
        let program = program.ok_or_else(|| no_compiler(&format!("CC is `{chosen}`, which was not found")))?;
        Ok(Self { program, arguments: words.map(OsString::from).collect() })
    }

    /// The compiler's path.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Compiles the units in `folder`, and gives the path of one shared library called `name`. The library exports only
    /// the symbols that ask to be exported, with this `version`.
    ///
    /// Code reaches only 2 GiB to its data, so a `large_section` is placed after everything else.
    pub fn link(
        &self,
        units: &[Unit],
        name: &str,
        version: &str,
        large_section: Option<&str>,
        folder: &Path,
    ) -> Result<PathBuf> {
        let objects = side_by_side(units.len(), &|number| {
            let object = folder.join(format!("{number}.o"));
            self.compile_to(&object, &units[number], &["-c", "-fvisibility=hidden"])?;
            Ok(object)
        })?;
        let mut command = self.command();
        command.args(objects).args(["-shared", "-pthread", "-lm", "-ldl", &format!("-Wl,-soname,{name}")]);
        add_script(
            &mut command,
            "--version-script",
            &folder.join("versions"),
            &format!("{version} {{ global: *; }};"),
        )?;
        if let Some(section) = large_section {
            let output = format!("{section} ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : {{ *({section}) }}");
            let script = format!("SECTIONS {{ {output} }} INSERT AFTER .bss;");
            add_script(&mut command, "--script", &folder.join("sections"), &script)?;
        }
        let library = folder.join(name);
        self.run(command, &library)?;
        Ok(library)
    }

    /// Writes the unit's source beside `output`, and compiles it.
    fn compile_to(&self, output: &Path, unit: &Unit, flags: &[&str]) -> Result<()> {
        let source = output.with_extension("c");
        fs::write(&source, &unit.source).map_err(|error| cannot_use(&source, &error))?;
        let mut command = self.command();
        command.args(&unit.flags);
        if self.is_gcc() {
            command.args(GCC_FLAGS);
        }
        command.args(["-pipe", "-fPIC"]).arg(source).args(flags);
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
        if let Some(version) = self.gcc_version()
            && version < OLDEST_GCC
        {
            let message = format!("the C compiler {name} is gcc {version}, which is too old");
            return Error::unavailable(message).help(format!("set CC to gcc {OLDEST_GCC} or later, or to clang"));
        }
        let complaint = complaint(&String::from_utf8_lossy(&outcome.stderr));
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

    /// Goes by the file's name, since asking the compiler would take as long as compiling a small kernel does.
    fn is_gcc(&self) -> bool {
        let path = self.programs().pop().unwrap_or_default();
        path.file_name().is_some_and(|name| name.to_string_lossy().split('-').any(|part| part == "gcc"))
    }

    /// The major version, if the compiler says that it is gcc. This starts the compiler, so it is asked only after a failure.
    fn gcc_version(&self) -> Option<u32> {
        let output = self.command().args(["-dM", "-E", "-x", "c", "/dev/null"]).output().ok()?;
        let macros = String::from_utf8_lossy(&output.stdout);
        // clang claims to be gcc 4.
        if macros.contains("#define __clang__ ") {
            return None;
        }
        macros.lines().find_map(|line| line.strip_prefix("#define __GNUC__ "))?.trim().parse().ok()
    }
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

/// Writes a script for the linker to `path`, and passes that with `flag`.
fn add_script(command: &mut Command, flag: &str, path: &Path, script: &str) -> Result<()> {
    fs::write(path, script).map_err(|error| cannot_use(path, &error))?;
    command.args(["-Xlinker", flag, "-Xlinker"]).arg(path);
    Ok(())
}

fn no_compiler(cause: &str) -> Error {
    Error::unavailable(format!("no C compiler: {cause}")).help("install gcc or clang, or set CC to a C compiler")
}

fn cannot_use(file: &Path, error: &io::Error) -> Error {
    Error::system(format!("cannot compile in {}: {error}", file.parent().unwrap_or(file).display()))
}
