//! Exports libraries for Windows, macOS and musl with cross-compilers, and links C programs with them.

use std::f64::consts::PI;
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

/// What a program from `x: f64[N]` to three times as many doubles gives under Wine, when it is exported for these `instructions`.
fn on_windows(program: &str, instructions: &str, x: &[f64]) -> Vec<f64> {
    let sandbox = Sandbox::new(program);
    printed(sandbox.command(&format!("export p.te -o numbers --cpu {instructions}")).env("CC", MINGW));
    fs::write(sandbox.path("numbers.c"), include_str!("numbers.c")).unwrap();
    fs::write(sandbox.path("x"), x.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<u8>>()).unwrap();
    run(&sandbox, &format!("{MINGW} numbers.c libnumbers.a -o numbers.exe"));
    let printed = run(&sandbox, &format!("wine numbers.exe {}", x.len()));
    let results: Vec<f64> = printed.split_whitespace().map(|bits| f64::from_bits(bits.parse().unwrap())).collect();
    assert_eq!(results.len(), 3 * x.len());
    results
}

#[test]
fn windows_has_the_right_sines_of_large_angles() {
    if !can_run(MINGW, &["--version"]) || !can_run("wine", &["--version"]) {
        return;
    }
    let angles = [0.5, -PI, 1e9, -1e20, 1e30, 1.7e308];
    let expected = [f64::sin, f64::cos, f64::tan].into_iter().flat_map(|function| angles.map(function));
    let program = "input x: f64[N]; y = concatenate([sin(x), cos(x), tan(x)], 0)";
    for (got, want) in on_windows(program, "native", &angles).into_iter().zip(expected) {
        assert!(got.to_bits().abs_diff(want.to_bits()) <= 4, "{got} is not {want}");
    }
    // No double is nearer to a multiple of pi / 2. The cosine is from mpmath, since glibc's is 8 ulp off.
    let hardest = 6381956970095103.0 * 2.0_f64.powi(797);
    assert_eq!(on_windows(program, "native", &[hardest])[1], -4.687165924254628e-19);
}

#[test]
fn windows_rounds_a_multiply_add_once_without_the_instruction() {
    if !can_run(MINGW, &["--version"]) || !can_run("wine", &["--version"]) {
        return;
    }
    let cases = [
        [0.1, 10.0, -1.0],
        [1.0000000000000004, 1.0000000000000004, -1.0000000000000009],
        [1.6341681540852291e308, -2.0, f64::MAX],
        [1e300, 1e300, f64::NEG_INFINITY],
        [3e-162, -7e-163, 5e-324],
        [1.0 + f64::EPSILON, 1.5, -1e-300],
        // In `f32` these are just past a tie, which a sum in `f64` would round to.
        [1.000244140625, 1.000244140625, 1e-30],
        [1.9369631, 2.1513551, -1.7354427e-24],
    ];
    let x = cases.as_flattened();
    let program = "
        input x: f64[N]
        h = cast(x, f32)
        wide[I] = x[I] * x[(I + 1) % N] + x[(I + 2) % N] where I in N
        narrow[I] = h[I] * h[(I + 1) % N] + h[(I + 2) % N] where I in N
        y = concatenate([wide, cast(narrow, f64), x], 0)";
    let results = on_windows(program, "portable", x);
    for (number, [a, b, c]) in cases.into_iter().enumerate() {
        let narrow = f64::from((a as f32).mul_add(b as f32, c as f32));
        for (got, want) in [(results[3 * number], a.mul_add(b, c)), (results[x.len() + 3 * number], narrow)] {
            assert!(
                got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                "{a} * {b} + {c}: {got}, not {want}"
            );
        }
    }
}

#[test]
fn the_names_of_windowss_libraries_are_refused() {
    if can_run(MINGW, &["--version"]) {
        let sandbox = Sandbox::new("input x: f64[1]; y = -x");
        assert_fails(sandbox.command("export p.te -o Kernel32").env("CC", MINGW), 1, &["already has a meaning"]);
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
