//! Tests `tenweft export`.

#[cfg(target_os = "linux")]
use assert_cmd::Command;
use ndarray::array;
use tenweft::prelude::*;

use crate::sandbox::{Sandbox, assert_fails, can_run, cpu, library, printed};

#[test]
#[cfg(target_os = "linux")]
fn a_c_program_needs_only_the_libraries_and_a_cpu_that_has_their_instructions() {
    let sandbox = Sandbox::new("");
    let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/deploy/build"));
    build.env("TENWEFT", env!("CARGO_BIN_EXE_tenweft")).arg(sandbox.path("out")).assert().success();
    let wrong_shape = "a wrong shape gives 1: input `b` must be f32[K, N] (with K = 3, N = 5), but is f32[4, 5]";
    let program = sandbox.path("out/matmul");
    assert_eq!(printed(Command::new(&program).env_clear().env("PATH", "")), format!("all are right\n{wrong_shape}\n"));

    if !cpu().to_string().starts_with("cpu:avx") || !can_run("qemu-x86_64", &["--version"]) {
        return;
    }
    let mut on_older = Command::new("qemu-x86_64");
    on_older.args(["-cpu", "Nehalem"]).arg(&program).arg("20");
    assert_fails(&mut on_older, 1, &["this CPU cannot run cpu:avx", "--cpu"]);
    printed(&mut sandbox.command("export out/matmul_nn.te -o out/matmul_nn --cpu x86-64-v2"));
    assert!(printed(&mut on_older).ends_with("microseconds\n"));
}

#[test]
#[cfg(target_os = "linux")]
fn the_manuals_c_program_prints_what_the_manual_says() {
    let page = include_str!("../../../docs/deploy.md");
    let between = |start: &str, end: &str| page.split_once(start).unwrap().1.split_once(end).unwrap().0;
    let sandbox = Sandbox::new(between("With\n`", "`"));
    printed(&mut sandbox.command("export p.te -o build/model"));
    std::fs::write(sandbox.path("main.c"), between("```c\n", "```")).unwrap();
    let line = format!("cc {}", between("```sh\ncc ", "\n"));
    assert_eq!(printed(Command::new("sh").args(["-c", &line]).current_dir(sandbox.path(""))), "7\n");
}

#[test]
fn params_go_into_the_library_only_if_asked() -> Result<()> {
    let sandbox = Sandbox::new("param x; input v: f32[N, 2]; y = v @ x");
    let bare = format!("new/{}", library("bare"));
    assert_eq!(
        printed(&mut sandbox.command("export p.te -i x.npy -o new/bare")).replace('\\', "/"),
        format!("{bare}\n")
    );
    printed(&mut sandbox.command("export p.te -i x.npy -o whole --with-params"));
    let run = |file: &str| Module::load(sandbox.path(file), &cpu())?.run([cpu().upload(&array![[2.0_f32, 1.0]])?]);
    assert!(run(&bare).unwrap_err().to_string().contains("call `bind` first"));
    assert_eq!(run(&library("whole"))?[0].to_ndarray::<f32>()?, array![[7.0, -3.5, 66.5]].into_dyn());
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_program_does_not_start_with_a_library_that_takes_other_arguments() {
    let sandbox = Sandbox::new("");
    let export = |text: &str| {
        std::fs::write(sandbox.path("p.te"), text).unwrap();
        printed(&mut sandbox.command("export p.te -o minus"));
    };
    export("input a: f32[N], b: f32[N]; y = a - b");
    std::fs::write(sandbox.path("a.c"), "#include \"minus.h\"\nint main(void) { return minus(0, 0, 0) != 1; }")
        .unwrap();
    Command::new("cc")
        .current_dir(sandbox.path(""))
        .args(["a.c", "-L.", "-lminus", "-Wl,-rpath,$ORIGIN"])
        .assert()
        .success();
    export("input a: f64[N], b: f64[N]; y = a - 2 * b");
    Command::new(sandbox.path("a.out")).assert().success();
    export("input b: f32[N], a: f32[N]; y = a - b");
    assert_fails(&mut Command::new(sandbox.path("a.out")), 1, &["ARGUMENTS_", "not found"]);
}

#[test]
fn outputs_have_the_programs_names_and_not_those_of_operators_stages() -> Result<()> {
    let sandbox = Sandbox::new(
        "input v: f32[8]
         high, top = topk(v, 2)
         low, bottom = topk(v, 2, largest=false)
         peaks, places = cummax(v, 0)
         same = v
         output top, bottom, peaks, places, same",
    );
    printed(&mut sandbox.command("export p.te -o ranks"));
    let module = Module::load(sandbox.path(&library("ranks")), &cpu())?;
    let names: Vec<String> = module.outputs().iter().map(|port| port.name().to_owned()).collect();
    assert_eq!(names, ["top", "bottom", "peaks", "places", "v"]);
    let header = std::fs::read_to_string(sandbox.path("ranks.h")).unwrap();
    assert!(header.contains("DLTensor *out_top, DLTensor *out_bottom"), "{header}");
    Ok(())
}

#[test]
fn clang_builds_a_library_too() -> Result<()> {
    if !can_run("clang", &["--version"]) {
        return Ok(());
    }
    let sandbox = Sandbox::new("input v: f32[N, 2]; y = v @ x + 1");
    printed(sandbox.command("export p.te -i x.npy -o product").env("CC", "clang"));
    let inputs = [cpu().upload(&array![[2.0_f32, 1.0]])?, cpu().load(sandbox.path("x.npy"))?.remove(0).1];
    let results = Module::load(sandbox.path(&library("product")), &cpu())?.run(inputs)?;
    assert_eq!(results[0].to_ndarray::<f32>()?, array![[8.0, -2.5, 67.5]].into_dyn());
    Ok(())
}

#[test]
fn what_cannot_be_exported_is_refused() {
    let sandbox = Sandbox::new("y = x + 1");
    for (flags, status, words) in [
        ("-o my-model", 1, "not a name for a C function"),
        ("-o p.te/model", 1, "cannot export to p.te/model"),
        ("-o model --cpu pentium", 2, "x86-64-v3"),
        ("-o model --cpu avx2 --target cuda", 2, "cannot go with"),
        ("-o model --target reference", 1, "no kernels"),
    ] {
        assert_fails(&mut sandbox.command(&format!("export p.te -i x.npy {flags}")), status, &[words]);
    }
}
