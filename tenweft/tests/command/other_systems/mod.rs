//! Exports libraries for Windows, macOS and musl with cross-compilers, and links C programs with them.

use std::fs;
use std::path::Path;

use assert_cmd::Command;
use tenweft::prelude::*;

use crate::models::with_model;
use crate::sandbox::{Sandbox, assert_fails, can_run, cpu, printed};

const MINGW: &str = "x86_64-w64-mingw32-gcc";
const FOR_MACOS: &str = "zig cc -target aarch64-macos";

/// A folder with the digits model as `compiler` exports it for these `instructions`, with `digits.c`, and with its inputs.
fn exported_digits(compiler: &str, instructions: &str) -> Result<Sandbox> {
    let sandbox = Sandbox::new("");
    let digits = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/digits");
    let files = ["weights.safetensors", "test.npz", "pytorch_logits.npy"].map(|name| digits.join(name));
    let mut export = sandbox.command(&format!("export -o digits --with-params --cpu {instructions}"));
    printed(export.arg(digits.join("classify.te")).arg("-i").args(&files).env("CC", compiler));

    for (name, array) in cpu().load(&files[1])?.into_iter().chain(cpu().load(&files[2])?) {
        let bytes: Vec<u8> = match array.dtype() {
            DType::U8 => array.to_ndarray::<u8>()?.into_iter().collect(),
            _ => array.to_ndarray::<f32>()?.into_iter().flat_map(f32::to_le_bytes).collect(),
        };
        fs::write(sandbox.path(&name), bytes).unwrap();
    }
    fs::write(sandbox.path("digits.c"), include_str!("digits.c")).unwrap();
    Ok(sandbox)
}

/// What a line of words prints when it runs in the sandbox.
fn run(sandbox: &Sandbox, line: &str) -> String {
    let words: Vec<&str> = line.split(' ').collect();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).current_dir(sandbox.path(""));
    printed(command.env("WINEDEBUG", "-all").env("WINEPREFIX", Path::new(env!("CARGO_TARGET_TMPDIR")).join("wine")))
}

#[test]
fn windows_runs_the_digits_on_several_threads() -> Result<()> {
    if !can_run(MINGW, &["--version"]) || !can_run("clang", &["--version"]) || !can_run("wine", &["--version"]) {
        return Ok(());
    }
    // Debian's clang does not find MinGW's libgcc by itself.
    let libgcc = printed(Command::new(MINGW).arg("-print-libgcc-file-name"));
    let clang = format!("clang --target=x86_64-w64-mingw32 -L{}", Path::new(&libgcc).parent().unwrap().display());
    for compiler in [MINGW, &clang] {
        let sandbox = exported_digits(compiler, "native")?;
        run(&sandbox, &format!("{MINGW} digits.c -L. -ldigits -o shared.exe"));
        assert_eq!(run(&sandbox, "wine shared.exe"), "911 911 911 4 threads", "{compiler}");
        let refusal = Module::load(sandbox.path("digits.dll"), &cpu()).unwrap_err();
        assert!(refusal.to_string().contains("a library for Windows"), "{refusal}");

        fs::remove_file(sandbox.path("digits.dll")).unwrap();
        run(&sandbox, &format!("{MINGW} digits.c libdigits.a -o static.exe"));
        assert_eq!(run(&sandbox, "wine static.exe"), "911 911 911 4 threads", "{compiler}");
    }
    Ok(())
}

#[test]
fn windows_has_the_right_sines_of_large_angles() {
    if !can_run(MINGW, &["--version"]) || !can_run("wine", &["--version"]) {
        return;
    }
    let sandbox = Sandbox::new("input x: f64[1]; y = concatenate([sin(x), cos(x), tan(x)], 0)");
    assert_fails(sandbox.command("export p.te -o Kernel32").env("CC", MINGW), 1, &["already has a meaning"]);
    printed(sandbox.command("export p.te -o waves").env("CC", MINGW));
    fs::write(sandbox.path("waves.c"), include_str!("waves.c")).unwrap();
    run(&sandbox, &format!("{MINGW} waves.c libwaves.a -o waves.exe"));

    let angles = "0.5 -3.141592653589793 1e9 -1e20 1e30 1.7e308";
    let expected =
        angles.split(' ').map(|angle| angle.parse::<f64>().unwrap()).flat_map(|x| [x.sin(), x.cos(), x.tan()]);
    let printed = run(&sandbox, &format!("wine waves.exe {angles}"));
    let results: Vec<u64> = printed.split_whitespace().map(|bits| bits.parse().unwrap()).collect();
    assert_eq!(results.len(), 18);
    for (bits, want) in results.into_iter().zip(expected) {
        assert!(bits.abs_diff(want.to_bits()) <= 4, "{} is not {want}", f64::from_bits(bits));
    }
}

#[test]
fn a_program_for_macos_links_with_either_library() -> Result<()> {
    if !can_run("zig", &["version"]) {
        return Ok(());
    }
    let sandbox = exported_digits(FOR_MACOS, "apple")?;
    for (library, is_loaded) in [("libdigits.dylib", true), ("libdigits.a", false)] {
        run(&sandbox, &format!("{FOR_MACOS} digits.c {library} -o program"));
        let program = String::from_utf8_lossy(&fs::read(sandbox.path("program")).unwrap()).into_owned();
        assert_eq!(program.contains("@rpath/libdigits.dylib"), is_loaded);
    }
    let whole = fs::read(sandbox.path("libdigits.dylib")).unwrap();
    for (bytes, words) in [(&whole[..], "a library for macOS"), (&whole[..whole.len() - 1], "cut short")] {
        fs::write(sandbox.path("copy.dylib"), bytes).unwrap();
        let refusal = Module::load(sandbox.path("copy.dylib"), &cpu()).unwrap_err();
        assert!(refusal.to_string().contains(words), "{refusal}");
    }
    let mut for_this_cpu = sandbox.command("export p.te -o other --cpu avx2");
    fs::write(sandbox.path("p.te"), "input x: f32[N]; y = -x").unwrap();
    assert_fails(for_this_cpu.env("CC", FOR_MACOS), 3, &["need a C compiler for x86_64", "is for aarch64"]);
    Ok(())
}

#[test]
fn a_static_musl_program_runs_models() -> Result<()> {
    if !can_run("musl-gcc", &["--version"]) {
        return Ok(());
    }
    let sandbox = with_model()?;
    printed(sandbox.command("export m.onnx -i in.npz -o sums").env("CC", "musl-gcc"));
    fs::write(sandbox.path("sums.c"), include_str!("sums.c")).unwrap();
    run(&sandbox, "musl-gcc -static sums.c libsums.a -o program");
    assert_eq!(printed(Command::new(sandbox.path("program")).env_clear()), "21 11");

    let sandbox = exported_digits("musl-gcc", "native")?;
    run(&sandbox, "musl-gcc -static digits.c libdigits.a -o program");
    assert_eq!(run(&sandbox, sandbox.path("program").to_str().unwrap()), "911 911 911 ");
    Ok(())
}

#[test]
fn microsofts_compiler_is_refused_with_advice() {
    let sandbox = Sandbox::new("y = x");
    let compiler = sandbox.script("cl.exe", "exit 2");
    assert_fails(
        sandbox.command("run p.te -i x.npy").env("CC", compiler),
        3,
        &["cannot build kernels", "winget install"],
    );
}
