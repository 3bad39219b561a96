//! Gives each test a folder to run the command in.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

use assert_cmd::Command;
use ndarray::array;
use tempfile::TempDir;
use tenweft::prelude::*;

/// A folder with a cache of its own, a program `p.te`, and `x.npy`.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new(program: &str) -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        fs::write(sandbox.path("p.te"), program).unwrap();
        let x = cpu().upload(&array![[1.5_f32, -2.0, 30.25], [4.0, 0.5, 6.0]]).unwrap();
        cpu().save(sandbox.path("x.npy"), [("x", x)]).unwrap();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tenweft"));
        command.current_dir(self.0.path()).env("TENWEFT_CACHE_DIR", self.path("cache")).args(arguments.split(' '));
        command
    }

    #[cfg(unix)]
    pub fn script(&self, name: &str, body: &str) -> PathBuf {
        use std::os::unix::fs::PermissionsExt;

        fs::write(self.path(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
        self.path(name)
    }
}

/// The file that `export` makes for this system.
pub fn library(name: &str) -> String {
    format!("{}{name}{}", env::consts::DLL_PREFIX, env::consts::DLL_SUFFIX)
}

pub fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

pub fn printed(command: &mut Command) -> String {
    String::from_utf8(command.assert().success().get_output().stdout.clone()).unwrap()
}

#[track_caller]
pub fn assert_fails(command: &mut Command, status: i32, words: &[&str]) {
    let message = String::from_utf8(command.assert().code(status).get_output().stderr.clone()).unwrap();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

/// Reports a program that does not run here. The test fails if CI requires that program.
pub fn can_run(program: &str, arguments: &[&str]) -> bool {
    let can_run = Command::new(program).args(arguments).ok().is_ok();
    if !can_run {
        assert!(
            !env::var("TENWEFT_TEST_REQUIRE").is_ok_and(|required| required.split(',').any(|name| name == program))
        );
        io::stderr().write_all(format!("command: skipped what needs {program}\n").as_bytes()).unwrap();
    }
    can_run
}
