//! Finds programs on the path, and the compiler that a launcher such as ccache runs.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::os::variable;

/// Programs that run a compiler: the one that follows them in a command, or the one whose name a link to them has.
const LAUNCHERS: [&str; 5] = ["ccache", "sccache", "distcc", "icecc", "buildcache"];

/// The program that a shell would run for `name`.
pub(super) fn locate(name: &Path) -> Option<PathBuf> {
    candidates(name, env::var_os("PATH")).next()
}

fn has_launchers_name(file: &Path) -> bool {
    file.file_stem().is_some_and(|name| LAUNCHERS.iter().any(|launcher| name == *launcher))
}

/// Whether `word` runs a launcher, through a link or not.
fn is_launcher(word: &Path) -> bool {
    locate(word).and_then(|program| program.canonicalize().ok()).is_some_and(|file| has_launchers_name(&file))
}

/// Whether `word` is one of ccache's settings, as in `ccache max_size=1G gcc`.
fn is_setting(word: &Path) -> bool {
    word.to_string_lossy().contains('=') && !word.exists()
}

/// The compiler that a command runs, if one of its `words` is a launcher. The rules are those of ccache's manual.
pub(super) fn behind_launcher(words: &[&Path]) -> Option<PathBuf> {
    let launcher = words.iter().position(|word| is_launcher(word))?;
    let asked_for = words[launcher..].iter().find(|word| !has_launchers_name(word) && !is_setting(word))?;
    let chosen = variable("CCACHE_COMPILER").or_else(|| variable("CCACHE_CC")).map(PathBuf::from);
    let mut name = chosen.as_deref().unwrap_or(asked_for);
    // A link to the launcher stands for the next compiler of the same name.
    if is_launcher(name) {
        name = Path::new(name.file_name()?);
    }
    let folders = variable("CCACHE_PATH").or_else(|| variable("PATH"));
    candidates(name, folders).find(|program| !is_launcher(program))
}

/// The programs called `name` in a list of `folders`. A name with a slash is a path, and is not searched for.
fn candidates(name: &Path, folders: Option<OsString>) -> impl Iterator<Item = PathBuf> {
    which::which_in_all(name, folders, env::current_dir().unwrap_or_default()).into_iter().flatten()
}
