//! The test's process: its settings, its output and its memory, and how a test gets a process to itself.

use std::fmt::Debug;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::{env, fs};

use tenweft::prelude::*;

/// This variable is set in a process that [`in_own_process`] started.
const IS_INSIDE: &str = "TENWEFT_TEST_IS_INSIDE";

/// Prints a line that the test harness does not hide.
pub fn report(line: &str) {
    io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// Reads a number from the environment, for runs that are longer than CI's.
pub fn setting<T: FromStr<Err: Debug>>(name: &str, default: T) -> T {
    env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Runs `body` alone: the test `name` starts again with these variables, in an empty folder that is also its cache.
pub fn in_own_process(name: &str, variables: &[(&str, &str)], body: impl FnOnce() -> Result<()>) -> Result<()> {
    if env::var_os(IS_INSIDE).is_some() {
        return body();
    }
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", name])
        .current_dir(&folder)
        .env(IS_INSIDE, "1")
        .env("TENWEFT_CACHE_DIR", folder.path())
        .envs(variables.iter().copied())
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    // The exit status is not enough, since the harness also succeeds when no test has this name.
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("1 passed"), "{}: {printed}", output.status);
    Ok(())
}

/// Reads a line of this process's status in bytes, such as `RssAnon`, or `VmHWM` for the peak of resident memory.
pub fn status_bytes(key: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap();
    let kibibytes: usize = value.split_whitespace().next().unwrap().parse().unwrap();
    kibibytes * 1024
}
