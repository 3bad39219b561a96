//! Saving that is cut short leaves no trace but a plain message.

use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::sandbox::{Sandbox, printed};

fn files_in(sandbox: &Sandbox, folder: &str) -> usize {
    fs::read_dir(sandbox.path(folder)).unwrap().count()
}

#[test]
fn a_signal_leaves_no_file_beside_the_output() {
    let sandbox = Sandbox::new("y = broadcast_to(sum(x), [50000000])");
    fs::create_dir(sandbox.path("out")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tenweft"));
    command.args("run p.te -i x.npy -o out/y.npz".split(' ')).current_dir(sandbox.path(""));
    let mut child = command.env("TENWEFT_CACHE_DIR", sandbox.path("cache")).spawn().unwrap();
    let descriptors = format!("/proc/{}/fd", child.id());
    let folder = sandbox.path("out").canonicalize().unwrap();
    let is_writing = || {
        let mut targets = fs::read_dir(&descriptors).unwrap().flatten().filter_map(|link| link.path().read_link().ok());
        targets.any(|target| target.parent() == Some(&folder))
    };
    while !is_writing() {
        assert!(child.try_wait().unwrap().is_none(), "it ended before it was seen to write");
        std::thread::sleep(Duration::from_millis(1));
    }
    // No handler can catch this signal, so this test covers Ctrl-C too.
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(files_in(&sandbox, "out"), 0);
}

/// A limit on the size of files refuses writes as a full disk does.
#[test]
fn a_full_disk_gives_one_plain_line() {
    let sandbox = Sandbox::new("y = broadcast_to(sum(x), [100000])");
    printed(&mut sandbox.command("run p.te -i x.npy"));
    fs::create_dir(sandbox.path("out")).unwrap();
    for name in ["y.npy", "y.npz", "y.safetensors"] {
        let script = format!(r#"trap "" XFSZ; ulimit -f 8; exec "$0" run p.te -i x.npy -o out/{name}"#);
        let mut command = Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_tenweft")]).current_dir(sandbox.path(""));
        let output = command.env("TENWEFT_CACHE_DIR", sandbox.path("cache")).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(message, format!("error: cannot write out/{name}: File too large (os error 27)\n"));
        assert_eq!((output.status.code(), files_in(&sandbox, "out")), (Some(1), 0));
    }
}

/// Only an array's checksum shows this damage, so any command that reports the damage has read the array.
#[test]
fn only_the_arrays_that_a_command_needs_are_read() {
    let sandbox = Sandbox::new("a = full([20000], 1, u8); b = full([20000], 2, u8); output a, b");
    printed(&mut sandbox.command("run p.te -o both.npz"));
    let mut bytes = fs::read(sandbox.path("both.npz")).unwrap();
    bytes[30_000] = 3;
    fs::write(sandbox.path("both.npz"), bytes).unwrap();
    fs::write(sandbox.path("a.te"), "y = sum(a)").unwrap();
    fs::write(sandbox.path("b.te"), "y = sum(b)").unwrap();
    assert!(printed(&mut sandbox.command("run a.te -i both.npz")).contains("20000"));
    printed(&mut sandbox.command("show b.te -i both.npz"));
    crate::sandbox::assert_fails(&mut sandbox.command("run b.te -i both.npz"), 1, &["both.npz", "`b`", "checksum"]);
}
