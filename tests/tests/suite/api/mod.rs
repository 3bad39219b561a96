//! The API, as whole programs.

#[rustfmt::skip]
mod programs;

use std::process::Command;

use tenweft::Result;

/// Runs the test `name` again in an empty folder with a cache of its own, where it writes files and tuning records.
fn run_in_a_folder(name: &str, body: impl FnOnce() -> Result<()>) -> Result<()> {
    const IS_INSIDE: &str = "TENWEFT_TEST_IS_INSIDE";
    if std::env::var_os(IS_INSIDE).is_some() {
        return body();
    }
    let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(std::env::current_exe().unwrap()));
    command.args(["--exact", name]).current_dir(&folder).env(IS_INSIDE, "1").env("TENWEFT_CACHE_DIR", folder.path());
    let printed = String::from_utf8(command.stderr(std::process::Stdio::inherit()).output().unwrap().stdout).unwrap();
    assert!(printed.contains("1 passed"), "{printed}");
    Ok(())
}
