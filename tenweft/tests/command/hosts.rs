//! Tests the command on a host that refuses things: room for its output, threads, or running code from the cache.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output, Stdio};

use crate::sandbox::{Sandbox, assert_fails, can_run};

/// Makes a command that starts after the shell has run `setup`. `prefix` is a program to run the shell with, if any.
fn after(sandbox: &Sandbox, prefix: &[&str], setup: &str, arguments: &str) -> Command {
    let mut command = Command::new("env");
    command.args(prefix).args(["sh", "-c", &format!(r#"{setup} && exec "$0" {arguments}"#)]);
    command.arg(env!("CARGO_BIN_EXE_tenweft")).current_dir(sandbox.path(""));
    command.env("TENWEFT_CACHE_DIR", sandbox.path("cache"));
    command
}

fn full() -> Stdio {
    File::options().write(true).open("/dev/full").unwrap().into()
}

fn without_reader() -> Stdio {
    let (_, writer) = io::pipe().unwrap();
    writer.into()
}

fn stderr_of(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn a_stderr_that_takes_nothing_changes_no_status() {
    let sandbox = Sandbox::new("y = sum(x)");
    // `tenweft cache` warns of a folder that others could write to.
    fs::create_dir_all(sandbox.path("cache/tuning")).unwrap();
    fs::set_permissions(sandbox.path("cache/tuning"), fs::Permissions::from_mode(0o777)).unwrap();
    let cases = [
        ("run p.te -i x.npy -v -o y.npy", 0),
        ("run p.te -i x.npy unused=x.npy", 0),
        ("cache", 0),
        ("run p.te", 1),
        ("run --no-such-flag", 2),
    ];
    for (arguments, expected) in cases {
        for stream in [full(), without_reader()] {
            let output = after(&sandbox, &[], "true", arguments).stderr(stream).output().unwrap();
            assert_eq!(output.status.code(), Some(expected), "{arguments}");
        }
        let output = after(&sandbox, &[], "exec 2>&-", arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(expected), "{arguments}");
    }
    assert!(sandbox.path("y.npy").exists());
}

#[test]
fn a_full_stdout_is_an_error_and_a_reader_that_left_is_not() {
    let sandbox = Sandbox::new("y = sum(x)");
    for arguments in ["run p.te -i x.npy", "show p.te -i x.npy --emit dot", "cache", "--help", "--version"] {
        let output = after(&sandbox, &[], "true", arguments).stdout(full()).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{arguments}");
        assert!(stderr_of(&output).contains("cannot print"), "{arguments}");
        let output = after(&sandbox, &[], "true", arguments).stdout(without_reader()).output().unwrap();
        assert!(output.status.success(), "{arguments}");
    }
}

/// A limit on processes does not hold for root. A thread is refused in the same way if there is no room for the
/// thread's stack.
#[test]
fn runs_on_the_threads_that_the_system_grants() {
    let sandbox = Sandbox::new("wide = broadcast_to(x, [100000, 2, 3]); y = sum(wide > 1)");
    let gibibyte = 1_u64 << 30;
    // An address space of 9.5 GiB holds none of the first stacks, and four of the second.
    for (stack_bytes, words) in [(64 * gibibyte, "use 1 of 8"), (2 * gibibyte, "use 2 of 8")] {
        let mut command = after(&sandbox, &[], "ulimit -v 9961472", "run p.te -i x.npy");
        command.env("RUST_MIN_STACK", stack_bytes.to_string()).env("RAYON_NUM_THREADS", "8");
        let output = command.output().unwrap();
        let warning = stderr_of(&output);
        assert!(output.stdout.ends_with(b"400000\n"), "{warning}");
        assert!(warning.contains("refused a thread") && warning.contains(words), "{warning}");
    }
}

#[test]
fn a_noexec_cache_is_named_and_still_saves_compiling() {
    if !can_run("unshare", &["-rm", "mount", "-t", "tmpfs", "none", "/tmp"]) {
        return;
    }
    let sandbox = Sandbox::new("y = sum(x)");
    let compiler = sandbox.script("counting-cc", "echo >> starts; exec cc \"$@\"");
    fs::create_dir(sandbox.path("cache")).unwrap();
    let run = || {
        let setup = "mount --bind cache cache && mount -o remount,bind,noexec cache";
        let mut command = after(&sandbox, &["unshare", "-rm"], setup, "run p.te -i x.npy");
        command.env("CC", &compiler);
        command
    };
    for _ in 0..2 {
        let output = run().output().unwrap();
        assert!(output.stdout.ends_with(b"40.25\n") && stderr_of(&output).contains("noexec"), "{output:?}");
    }
    assert_eq!(fs::read(sandbox.path("starts")).unwrap().len(), 1);
    let mut nowhere_to_run = assert_cmd::Command::from(run());
    assert_fails(nowhere_to_run.env("TMPDIR", sandbox.path("cache")), 1, &["noexec", "TENWEFT_CACHE_DIR"]);
}
