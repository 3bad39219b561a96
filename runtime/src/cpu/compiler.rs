//! Finds and runs the system's C compiler.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use tenweft_abi::plan::Unit;
use tenweft_abi::{Error, Result};

use super::programs::{behind_launcher, locate};
use crate::cache::stamp;
use crate::compile::compile_all;

/// They mix independent chains of arithmetic, as clang does unasked. It refuses them.
const GCC_FLAGS: [&str; 2] = ["-fschedule-insns", "-fsched-pressure"];

/// The first gcc with `__builtin_convertvector`.
const OLDEST_GCC: u32 = 9;

/// The C compiler: `$CC`, or else the first of `cc`, `gcc` and `clang` on the path.
#[derive(Clone, Debug)]
pub struct Compiler {
    program: PathBuf,
    /// The words after the first in `$CC`, as in `ccache gcc`.
    arguments: Vec<OsString>,
}

impl Compiler {
    /// Finds the compiler without starting it.
    pub fn find() -> Result<Self> {
        let missing = |what: String| {
            Error::unavailable(format!("no C compiler: {what}")).help("install gcc or clang, or set CC to a C compiler")
        };
        let Some(chosen) = env::var_os("CC").filter(|chosen| !chosen.to_string_lossy().trim().is_empty()) else {
            let program = ["cc", "gcc", "clang"].iter().find_map(|name| locate(Path::new(name)));
            return Ok(Self {
                program: program.ok_or_else(|| missing("`cc` is not on the PATH".into()))?,
                arguments: Vec::new(),
            });
        };
        // A path may have spaces in it.
        if let Some(program) = locate(Path::new(&chosen)) {
            return Ok(Self { program, arguments: Vec::new() });
        }
        let chosen = chosen.to_string_lossy();
        let mut words = chosen.split_whitespace();
        let program = words.next().and_then(|first| locate(Path::new(first)));
        let program = program.ok_or_else(|| missing(format!("CC is `{chosen}`, which was not found")))?;
        Ok(Self { program, arguments: words.map(OsString::from).collect() })
    }

    /// The compiler's path.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// The files that `$CC` runs, with links followed. The last is the compiler itself.
    fn programs(&self) -> Vec<PathBuf> {
        let mut words = vec![self.program.as_path()];
        words.extend(self.arguments.iter().map(Path::new));
        let mut programs: Vec<PathBuf> = words.iter().filter_map(|word| locate(word)).collect();
        programs.extend(behind_launcher(&words));
        programs.iter().filter_map(|program| program.canonicalize().ok()).collect()
    }

    /// Changes when the compiler is replaced or upgraded.
    pub(crate) fn identity(&self) -> String {
        let stamps: Vec<String> = self.programs().iter().map(|program| stamp(program)).collect();
        format!("{stamps:?} {:?} {GCC_FLAGS:?}", self.arguments)
    }

    /// By its name, since asking it would take as long as a small kernel does.
    fn is_gcc(&self) -> bool {
        let path = self.programs().pop().unwrap_or_default();
        path.file_name().is_some_and(|name| name.to_string_lossy().split('-').any(|part| part == "gcc"))
    }

    /// The major version, if the compiler says that it is gcc. This starts it, and so is asked only after a failure.
    fn gcc_version(&self) -> Option<u32> {
        let output = self.command().args(["-dM", "-E", "-x", "c", "/dev/null"]).output().ok()?;
        let macros = String::from_utf8_lossy(&output.stdout);
        // clang claims to be gcc 4.
        if macros.contains("#define __clang__ ") {
            return None;
        }
        macros.lines().find_map(|line| line.strip_prefix("#define __GNUC__ "))?.trim().parse().ok()
    }

    /// Compiles `unit` in `folder`, and gives the shared library's bytes.
    pub(crate) fn compile(&self, unit: &Unit, folder: &Path) -> Result<Vec<u8>> {
        let library = self.translate(unit, folder, "kernels.so", &["-shared", "-lm"])?;
        std::fs::read(&library).map_err(|error| cannot_use(&library, &error))
    }

    /// Compiles the units in `folder`, and gives the path of one shared library called `name`, which exports only what
    /// asks to be, with this `version`.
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
        let numbered: Vec<_> = units.iter().enumerate().map(|(number, unit)| (unit, format!("{number}.o"))).collect();
        let compile =
            |(unit, object): &(&Unit, String)| self.translate(unit, folder, object, &["-c", "-fvisibility=hidden"]);
        let mut command = self.command();
        command.args(compile_all(&numbered, compile)?);
        command.args(["-shared", "-pthread", "-lm", "-ldl", &format!("-Wl,-soname,{name}")]);

        let mut scripts = vec![("--version-script", "versions", format!("{version} {{ global: *; }};"))];
        if let Some(section) = large_section {
            let output = format!("{section} ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : {{ *({section}) }}");
            scripts.push(("--script", "sections", format!("SECTIONS {{ {output} }} INSERT AFTER .bss;")));
        }
        for (flag, file_name, text) in scripts {
            let script = folder.join(file_name);
            std::fs::write(&script, text).map_err(|error| cannot_use(&script, &error))?;
            command.args(["-Xlinker", flag, "-Xlinker"]).arg(script);
        }
        self.finish(command, &folder.join(name))
    }

    fn translate(&self, unit: &Unit, folder: &Path, output: &str, flags: &[&str]) -> Result<PathBuf> {
        let (output, mut command) = (folder.join(output), self.command());
        let source = output.with_extension("c");
        std::fs::write(&source, &unit.source).map_err(|error| cannot_use(&source, &error))?;
        command.args(&unit.flags).args(GCC_FLAGS.iter().filter(|_| self.is_gcc())).args(["-pipe", "-fPIC"]);
        command.arg(source).args(flags);
        self.finish(command, &output)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        // `$CC` may have flags that would change results.
        command.args(&self.arguments).arg("-fno-fast-math");
        command
    }

    /// Runs `command`, and gives the path of its `output`.
    fn finish(&self, mut command: Command, output: &Path) -> Result<PathBuf> {
        let name = self.program.display();
        let outcome = command.arg("-o").arg(output).output();
        let outcome = outcome.map_err(|error| {
            let message = format!("cannot start the C compiler {name}: {error}");
            if error.kind() == io::ErrorKind::WouldBlock {
                Error::system(message).help("raise the limit on processes")
            } else {
                Error::unavailable(message)
            }
        })?;
        if !outcome.status.success() || !output.exists() {
            if let Some(version) = self.gcc_version().filter(|&version| version < OLDEST_GCC) {
                let message = format!("the C compiler {name} is gcc {version}, which is too old");
                return Err(
                    Error::unavailable(message).help(format!("set CC to gcc {OLDEST_GCC} or later, or to clang"))
                );
            }
            let complaint: String = String::from_utf8_lossy(&outcome.stderr).chars().take(2000).collect();
            let message = format!("the C compiler {name} made no library ({})\n{complaint}", outcome.status);
            return Err(
                Error::system(message.trim_end()).help("CC must be gcc or clang; `tenweft show` prints the source")
            );
        }
        Ok(output.to_owned())
    }
}

fn cannot_use(file: &Path, error: &io::Error) -> Error {
    Error::system(format!("cannot compile in {}: {error}", file.parent().unwrap_or(file).display()))
}
