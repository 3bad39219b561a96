//! Tests the `tenweft` command as a user runs it.

// The tests that are left out on some systems need a shell's scripts, or what only Linux has.
#[cfg(unix)]
mod cache;
#[cfg(unix)]
mod compilers;
mod export;
#[cfg(target_os = "linux")]
mod gpu_libraries;
#[cfg(target_os = "linux")]
mod hosts;
mod limits;
mod models;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod other_systems;
#[cfg(target_os = "linux")]
mod outputs;
mod sandbox;
#[cfg(unix)]
mod tune;
mod walkthrough;
mod warnings;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use sandbox::{Sandbox, assert_fails, cpu, printed};

#[test]
fn classifies_the_digits() {
    let sandbox = Sandbox::new("");
    let digits = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/digits");
    let inputs = ["weights.safetensors", "test.npz", "pytorch_logits.npy"].map(|name| digits.join(name));
    let screen = printed(sandbox.command("run").arg(digits.join("classify.te")).arg("-i").args(&inputs));
    let lines: Vec<&str> = screen.lines().collect();
    assert!(lines.len() <= 10 && lines.iter().all(|line| line.len() <= 80), "{screen}");
    let [.., "right: i64[]", "911", "distance_from_pytorch: f32[]", distance] = lines[..] else { panic!("{screen}") };
    assert!(distance.parse::<f32>().unwrap() < 1e-4);
}

#[test]
fn prints_outputs_as_numpy_does() {
    let sandbox =
        Sandbox::new("a = x; b = x > 1; c = sum(x); d = x * 1e9; e = broadcast_to(7, [2000]); output a, b, c, d, e");
    let expected = "a: f32[2, 3]\n[[ 1.5  -2.   30.25]\n [ 4.    0.5   6.  ]]\n\
        b: bool[2, 3]\n[[ True False  True]\n [ True False  True]]\nc: f32[]\n40.25\n\
        d: f32[2, 3]\n[[ 1.500e+09 -2.000e+09  3.025e+10]\n [ 4.000e+09  5.000e+08  6.000e+09]]\n\
        e: i64[2000]\n[7 7 7 ... 7 7 7]\n";
    assert_eq!(printed(&mut sandbox.command("run p.te -i x=x.npy")), expected);
}

#[test]
fn faults_name_their_cause_and_leave_the_output_file() {
    for (program, words) in [
        ("y = x @ x", ["p.te:1:5", "depths 3 and 2"]),
        ("y[N] = x[0, N + 1] where N in 3", ["p.te:1:8", "out of bounds"]),
        ("y = x + z", ["p.te:1:9", "`z`"]),
        ("input z: f32[2]; y = z", ["no array", "`z`"]),
    ] {
        let sandbox = Sandbox::new(program);
        fs::write(sandbox.path("out.npy"), "precious").unwrap();
        assert_fails(&mut sandbox.command("run p.te -i x.npy -o out.npy"), 1, &words);
        assert_eq!(fs::read(sandbox.path("out.npy")).unwrap(), b"precious");
    }
}

#[test]
#[cfg(unix)]
fn a_file_is_written_only_where_and_as_it_should_be() {
    use std::os::unix::fs::PermissionsExt;

    let sandbox = Sandbox::new("y = x");
    assert_fails(&mut sandbox.command("run p.te -i x.npy -o no/y.npy"), 1, &["no/y.npy", "folder does not exist"]);
    fs::set_permissions(sandbox.path("x.npy"), fs::Permissions::from_mode(0o666)).unwrap();
    printed(&mut sandbox.command("run p.te -i x.npy -o x.npy"));
    assert_eq!(sandbox.path("x.npy").metadata().unwrap().permissions().mode() & 0o777, 0o666);
}

#[test]
fn an_array_is_found_by_any_stored_name_and_an_unused_one_is_ignored() {
    let sandbox = Sandbox::new("param _0_weight; y = sum(_0_weight)");
    cpu().save(sandbox.path("w.npz"), [("0.weight", &cpu().load(sandbox.path("x.npy")).unwrap()[0].1)]).unwrap();
    fs::write(sandbox.path("cut.npy"), b"\x93NUMPY").unwrap();
    assert!(printed(&mut sandbox.command("run p.te -i w.npz cut.npy")).contains("40.25"));
    assert_fails(&mut sandbox.command("run p.te -i _0_weight=cut.npy"), 1, &["cut.npy", "not a whole"]);
    assert_fails(&mut sandbox.command("run p.te -i x.npy"), 1, &["supplied: x"]);
}

#[test]
#[cfg(unix)]
fn fast_math_in_cc_changes_nothing() {
    let sandbox = Sandbox::new("y = sum(isnan(x / 0 * 0))");
    assert_eq!(printed(sandbox.command("run p.te -i x.npy").env("CC", "cc -ffast-math")), "y: i64[]\n6\n");
}

#[test]
#[cfg(unix)]
fn the_status_says_what_is_missing() {
    let sandbox = Sandbox::new("y = x");
    assert_fails(sandbox.command("run p.te -i x.npy").env("CC", "no-such-cc"), 3, &["no C compiler", "no-such-cc"]);
    assert_fails(sandbox.command("run p.te -i x.npy").env_remove("CC").env("PATH", ""), 3, &["no C compiler"]);
    assert_fails(sandbox.command("run p.te -i x.npy").env("CC", "false"), 1, &["made no library"]);
    assert_fails(
        sandbox.command("run p.te -i x.npy --target cuda").env("CUDA_VISIBLE_DEVICES", ""),
        3,
        &["CUDA driver"],
    );
    assert_fails(&mut sandbox.command("run p.te -i x.npy --target cpuu"), 2, &["did you mean `cpu`"]);
    assert_fails(&mut sandbox.command("tune p.te -i x.npy --schedule s"), 2, &["takes no other"]);
    assert_fails(&mut sandbox.command("run p.te -i y.npy"), 1, &["y.npy"]);
}

#[test]
fn on_a_simulated_gpu() {
    let Some(simulator) = std::env::var_os("GPU_SIM_FOLDER").map(PathBuf::from) else {
        writeln!(std::io::stderr(), "the command on a GPU: skipped, outside the simulator").unwrap();
        return;
    };
    let sandbox = Sandbox::new("total = sum(x)");
    let command = |arguments: &str| sandbox.command(&format!("{arguments} p.te -i x.npy --target cuda"));
    assert!(String::from_utf8_lossy(&command("run").assert().success().get_output().stdout).contains("40.25"));
    let again = command("bench -v --json --seconds 0").assert().success().get_output().clone();
    assert!(String::from_utf8_lossy(&again.stdout).contains("median_us"));
    assert!(String::from_utf8_lossy(&again.stderr).contains("found in the cache"));
    assert_fails(command("run").env("GPU_SIM_DRIVER", "11080"), 3, &["too old", "11.8", "525"]);
    assert_fails(command("run").env("GPU_SIM_DRIVER", "12040"), 3, &["too old for NVRTC", "update the driver"]);
    assert_fails(command("run").env("GPU_SIM_ARCH", "61"), 3, &["cannot compile for sm_61"]);
    assert_fails(&mut sandbox.command("run p.te -i x.npy --target cuda:1"), 3, &["no CUDA device 1"]);

    fs::copy(simulator.join("libcuda.so"), sandbox.path("libcuda.so")).unwrap();
    let alone = command("run").env("LD_LIBRARY_PATH", sandbox.path("")).output().unwrap();
    // The message says how to install NVRTC, unless the machine has a real NVRTC, whose output the simulator refuses.
    let message = String::from_utf8_lossy(&alone.stderr);
    assert!(message.contains("pip install nvidia-cuda-nvrtc") || message.contains("not the simulator's"), "{message}");
}

#[test]
fn show_devices_and_the_evaluator_need_no_compiler() {
    let sandbox = Sandbox::new("total = sum(x)");
    for (arguments, words) in [
        ("show p.te -i x.npy", "void tenweft_total_0("),
        ("show p.te -i x.npy --emit ir", "call: kernel 0"),
        ("show p.te -i x.npy --emit schedule", "vectorize total."),
        ("run p.te -i x.npy --target reference", "40.25"),
        ("devices", "no C compiler"),
    ] {
        assert!(printed(sandbox.command(arguments).env("CC", "no-such-cc")).contains(words), "{arguments}");
    }
}

#[test]
fn show_prints_the_loops_after_a_pass() {
    let sandbox = Sandbox::new("input x: f32[4, 64]; y = -x");
    let show = |options: &str| sandbox.command(&format!("show p.te --target cpu:avx2 {options}"));
    assert!(printed(&mut show("--emit ir --after draft")).contains(", as 8 lanes:"));
    assert!(printed(&mut show("--emit ir --after specialize")).contains(" in 8 lanes"));
    for (options, words) in [("--emit ir --after nothing", "read-ahead"), ("--after draft", "--after needs --emit ir")]
    {
        let output = show(options).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{options}");
    }
}

#[test]
fn bench_prints_json() {
    let text = printed(&mut Sandbox::new("y = exp(x)").command("bench p.te -i x.npy --seconds 0 --json"));
    assert!(serde_json::from_str::<serde_json::Value>(&text).unwrap()["median_us"].is_f64());
}

#[test]
fn a_profile_has_a_row_for_each_kernel() {
    let sandbox = Sandbox::new("a = cumsum(x, 1); b = cumsum(a, 1); total = max(b)");
    let text = printed(&mut sandbox.command("bench p.te -i x.npy --seconds 0 --profile"));
    let rows: Vec<Vec<&str>> = text.lines().skip(1).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["kernel", "launches", "µs", "share", "GFLOP/s", "GB/s"]);
    let shares = rows[1..].iter().map(|row| row[row.len() - 3].trim_end_matches('%').parse::<f64>().unwrap());
    assert!((shares.sum::<f64>() - 100.0).abs() < 0.5, "{text}");
    assert!(rows.iter().any(|row| row[..2] == ["total", "1"]), "{text}");
    assert!(rows.iter().any(|row| row[1] == "2"), "{text}");
}

#[test]
fn a_program_saved_as_utf_16_runs() {
    let sandbox = Sandbox::new("");
    let text = "\u{feff}# größe\r\ny =\u{a0}sum(x)\r\n";
    fs::write(sandbox.path("p.te"), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>()).unwrap();
    assert!(printed(&mut sandbox.command("run p.te -i x.npy")).contains("40.25"));
}

#[test]
fn runs_an_edited_schedule() {
    let sandbox = Sandbox::new("total = sum(x)");
    let chosen = printed(&mut sandbox.command("show p.te -i x.npy --emit schedule"));
    fs::write(sandbox.path("same.trace"), chosen).unwrap();
    let source = |flags: &str| printed(&mut sandbox.command(&format!("show p.te -i x.npy{flags}")));
    assert_eq!(source(" --schedule same.trace"), source(""));

    fs::write(sandbox.path("own.trace"), "rfactor total.k -> rows\nparallel rows.k\n").unwrap();
    assert!(source(" --schedule own.trace --emit dot").contains("kernel total_partial"));
    assert!(source(" --schedule own.trace --target cuda:sm_90").contains("blockIdx.x"));
    assert!(printed(&mut sandbox.command("run p.te -i x.npy --schedule own.trace")).contains("40.25"));

    fs::write(sandbox.path("bad.trace"), "\nparallel total.k\n").unwrap();
    assert_fails(&mut sandbox.command("bench p.te -i x.npy --schedule bad.trace"), 1, &["bad.trace:2:1", "rfactor"]);
}

#[test]
fn a_fraction_in_place_of_a_file_is_named() {
    assert_fails(&mut Sandbox::new("y = x * s").command("run p.te -i x.npy s=1.5"), 1, &["a file or an i64", "1.5"]);
}
