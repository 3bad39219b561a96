//! Tests which copy of NVRTC or of ROCm is used, on a machine that has several.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use assert_cmd::Command;

use crate::sandbox::{Sandbox, assert_fails, printed};

/// The folder of the simulator's libraries.
fn simulator(test: &str) -> Option<PathBuf> {
    let folder = env::var_os("GPU_SIM_FOLDER").map(PathBuf::from);
    if folder.is_none() {
        io::stderr().write_all(format!("{test}: skipped, outside the simulator\n").as_bytes()).unwrap();
    }
    folder
}

/// Copies a library to `name` in the sandbox, and gives the path by which messages name it.
fn install(sandbox: &Sandbox, library: &Path, name: &str) -> String {
    let path = sandbox.path(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::copy(library, &path).unwrap();
    path.canonicalize().unwrap().display().to_string()
}

/// The line that `tenweft devices` prints for a backend, and any reasons that follow it.
fn device_line(command: &mut Command, backend: &str) -> String {
    printed(command).lines().find(|line| line.starts_with(backend)).unwrap().to_owned()
}

#[test]
fn the_first_nvrtc_that_suits_the_driver_is_used_unless_one_is_named() {
    let Some(simulator) = simulator("choosing NVRTC") else { return };
    let sandbox = Sandbox::new("total = sum(x)");
    install(&sandbox, &simulator.join("libcuda.so"), "driver/libcuda.so");
    let copy = |name: &str| install(&sandbox, &simulator.join("libnvrtc.so"), name);
    let [old, newest, older] = ["a/libnvrtc.so.11.8", "b/libnvrtc.so.13.2", "c/libnvrtc.so.12.4"].map(copy);
    std::os::unix::fs::symlink(&old, sandbox.path("a/libnvrtc.so")).unwrap();
    let folders = env::join_paths(["driver", "a", "b", "c"].map(|folder| sandbox.path(folder))).unwrap();
    let command = |arguments: &str, driver: &str| {
        let mut command = sandbox.command(arguments);
        command.env("LD_LIBRARY_PATH", &folders).env("GPU_SIM_DRIVER", driver);
        command
    };
    for (driver, backend, expected) in
        [("13020", "cuda", &newest), ("13000", "cuda", &newest), ("13000", "nvptx", &older), ("12000", "cuda", &older)]
    {
        let line = device_line(&mut command("devices", driver), backend);
        assert!(line.contains(&format!("({expected})")) && !line.contains("unavailable"), "driver {driver}: {line}");
    }
    let run = "run p.te -i x.npy --target cuda";
    assert!(printed(&mut command(run, "12000")).contains("40.25"));
    assert_fails(command(run, "12000").env("GPU_SIM_ARCH", "11"), 3, &[&old, "too old", &newest, &older, "sm_11"]);

    for chosen in [&older, "c"] {
        assert!(device_line(command("devices", "13020").env("TENWEFT_NVRTC", chosen), "cuda").contains(&older));
    }
    assert_fails(command(run, "13020").env("TENWEFT_NVRTC", &old), 3, &[&old, "too old"]);
    assert_fails(command(run, "13020").env("TENWEFT_NVRTC", "nowhere"), 3, &["TENWEFT_NVRTC is nowhere"]);
    assert_fails(command(run, "13020").env("TENWEFT_NVRTC", "p.te"), 3, &["cannot load", "p.te"]);
}

#[test]
fn rocm_path_comes_first_if_its_libraries_are_new_enough() {
    let Some(simulator) = simulator("choosing ROCm") else { return };
    let sandbox = Sandbox::new("");
    let line = |home: &str| device_line(sandbox.command("devices").env("ROCM_PATH", sandbox.path(home)), "rocm");
    let chosen = install(&sandbox, &simulator.join("libhiprtc.so"), "chosen/lib/libhiprtc.so.6");
    assert!(line("chosen").contains(&chosen), "{}", line("chosen"));
    // This library has none of hiprtc's functions.
    install(&sandbox, &simulator.join("libnvrtc.so"), "old/lib/libhiprtc.so");
    assert!(line("old").contains(simulator.file_name().unwrap().to_str().unwrap()), "{}", line("old"));
}
