//! Tests the threads of exported libraries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tenweft::prelude::*;
use tenweft_tests::{cpu, report};

use super::{allowed_cores, several_threads};

#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{}: {printed}{}", output.status, String::from_utf8_lossy(&output.stderr));
    printed
}

/// Compiles a program of this folder in `folder`. The program may include the support code of exported libraries.
fn compile_c(compiler: &str, file: &str, folder: &Path, flags: &[&str]) -> PathBuf {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut command = Command::new(compiler);
    command.current_dir(folder).arg(tests.join("tests/suite/threads").join(file));
    command.arg("-I").arg(tests.join("../export/src/support"));
    printed(command.args(["-std=gnu11", "-O2", "-pthread", "-ldl"]).args(flags));
    folder.join("a.out")
}

#[test]
fn the_team_keeps_to_the_callers_float_mode_and_to_the_launchs_seats() {
    let folder = tempfile::tempdir().unwrap();
    printed(&mut Command::new(compile_c("cc", "team.c", folder.path(), &[])));

    let compiler = "aarch64-linux-gnu-gcc";
    let emulator = "qemu-aarch64";
    if [compiler, emulator].iter().any(|tool| Command::new(tool).arg("--version").output().is_err()) {
        return report(&format!("the team on AArch64: skipped without {compiler} and {emulator}"));
    }
    printed(Command::new(emulator).arg(compile_c(compiler, "team.c", folder.path(), &["-static"])));
}

#[test]
fn the_quota_is_the_least_of_the_cgroups_that_hold_the_process() {
    const VERSION_2: &str = "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
    const VERSION_1: &str = "31 1 0:27 /docker/a /cg/set rw - cgroup cgroup rw,cpuset\n\
        32 1 0:28 /docker/a /cg/time rw - cgroup cgroup rw,cpu,cpuacct\n";
    let in_version_2 = |group| [("proc/self/cgroup", group), ("proc/self/mountinfo", VERSION_2)].to_vec();
    let in_version_1 = |group| {
        [("proc/self/cgroup", group), ("proc/self/mountinfo", VERSION_1), ("cg/time/cpu.cfs_period_us", "50000\n")]
            .to_vec()
    };
    let service = "0::/work.slice/app.service\n";
    let of_slice = "sys/fs/cgroup/work.slice/cpu.max";
    let of_service = "sys/fs/cgroup/work.slice/app.service/cpu.max";
    let container = "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n0::/\n";
    let cases = [
        (in_version_2("0::/\n"), vec![("sys/fs/cgroup/cpu.max", "250000 100000\n")], "2"),
        (in_version_2(service), vec![(of_slice, "max 100000\n"), (of_service, "300000 100000\n")], "3"),
        (in_version_2(service), vec![(of_slice, "400000 100000\n"), (of_service, "900000 100000\n")], "4"),
        (in_version_2(service), vec![(of_slice, "max 100000\n"), (of_service, "max 100000\n")], "none"),
        (in_version_1(container), vec![("cg/time/cpu.cfs_quota_us", "250000\n")], "5"),
        (in_version_1(container), vec![("cg/time/cpu.cfs_quota_us", "-1\n")], "none"),
        (in_version_1("4:cpu,cpuacct:/docker/a/inner\n"), vec![("cg/time/cpu.cfs_quota_us", "300000\n")], "6"),
        (in_version_1("4:cpu,cpuacct:/docker/ab\n"), vec![("cg/time/cpu.cfs_quota_us", "300000\n")], "none"),
        (Vec::new(), vec![("sys/fs/cgroup/cpu.max", "700000 100000\n")], "7"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let program = compile_c("cc", "quota.c", folder.path(), &[]);
    for (layout, limits, expected) in cases {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in layout.iter().chain(&limits) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(printed(Command::new(&program).current_dir(&root)), expected, "{layout:?} {limits:?}");
    }
}

#[test]
fn openmps_binding_leaves_a_library_the_cores_that_taskset_gave() -> Result<()> {
    let Some(threads) = several_threads("OpenMP and an exported library") else { return Ok(()) };
    let folder = tempfile::tempdir().unwrap();
    let graph = Program::parse("input x: f32[1048576]; y = x * 2")?.graph()?;
    compile(graph.inputs(), graph.outputs(), &cpu())?.export(folder.path().join("twice"))?;
    let flags = ["-fopenmp", "-I.", "-L.", "-ltwice", "-Wl,-rpath,$ORIGIN"];
    let program = compile_c("cc", "openmp.c", folder.path(), &flags);
    let cores_of_workers = |cores: &[usize]| {
        let mut command = Command::new("taskset");
        command.arg("-c").arg(cores.iter().map(usize::to_string).collect::<Vec<_>>().join(",")).arg(&program);
        printed(command.env("OMP_PROC_BIND", "close").env_remove("RAYON_NUM_THREADS"))
    };
    let cores = allowed_cores();
    assert_eq!(cores_of_workers(&cores), format!("{}\n", cores.len()).repeat(threads.min(256) - 1));
    assert_eq!(cores_of_workers(&cores[1..2]), "");
    Ok(())
}
