//! Tests programs at and past the language's limits, and as editors save them.

use std::fs;
use std::process::Command;

use crate::sandbox::{Sandbox, assert_fails, printed};

/// Makes a command that runs with 2 GiB of memory and a stack of 2 MiB, if the system has such limits.
fn capped(sandbox: &Sandbox) -> assert_cmd::Command {
    if !cfg!(target_os = "linux") {
        return sandbox.command("run p.te -i x.npy");
    }
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"ulimit -v 2097152; ulimit -s 2048; exec "$0" run p.te -i x.npy"#,
        env!("CARGO_BIN_EXE_tenweft"),
    ]);
    command.current_dir(sandbox.path("")).env("TENWEFT_CACHE_DIR", sandbox.path("cache")).env("RAYON_NUM_THREADS", "2");
    command.into()
}

#[test]
fn past_each_limit_is_a_refusal_that_names_it() {
    for (program, words) in [
        (format!("y = {}x{}", "(".repeat(100_000), ")".repeat(100_000)), "200"),
        (format!("y = x\n#{}", "a".repeat(17 << 20)), "16 MiB"),
        (format!("y = reshape(x, [6{}])", ", 1".repeat(16)), "limit is 16"),
        #[cfg(target_os = "linux")]
        ("y = broadcast_to(x, [1000000000, 2, 3])".to_owned(), "memory"),
    ] {
        assert_fails(&mut capped(&Sandbox::new(&program)), 1, &[words]);
    }
}

#[test]
fn long_programs_and_long_expressions_work() {
    let chain: String = (0..10_000).map(|number| format!("t{} = t{number} * 0.5 + x\n", number + 1)).collect();
    let long = |term: &str| vec![term; 10_000].join(" + ");
    for (program, expected) in [
        (format!("t0 = x\n{chain}y = max(t10000)"), "60.5"),
        (format!("y = max({})", long("x")), "302500.0"),
        (format!("t[I, J] = {}; y = max(t)", long("x[I, J]")), "302500.0"),
        (format!("t[I] += {}; d = grad(t, [x]); y = max(d)", long("x[I, J]")), "10000.0"),
    ] {
        assert_eq!(printed(&mut capped(&Sandbox::new(&program))), format!("y: f32[]\n{expected}\n"));
    }
}

#[test]
fn a_program_is_the_same_however_an_editor_saves_it() {
    let sandbox = Sandbox::new("");
    let plain = "# größe\ns[I] += x[I, J].cast(\"f32\")\ny = sum(s)\n";
    let wide = |mark: &str, unit: fn(u16) -> [u8; 2]| format!("{mark}{plain}").encode_utf16().flat_map(unit).collect();
    let saved: [Vec<u8>; 7] = [
        format!("\u{feff}{plain}").into(),
        plain.replace('\n', "\r\n").into(),
        plain.replace(' ', "\u{a0}").into(),
        plain.replace("\"f32\"", "“f32”").into(),
        wide("\u{feff}", u16::to_le_bytes),
        wide("\u{feff}", u16::to_be_bytes),
        wide("", u16::to_le_bytes),
    ];
    fs::create_dir(sandbox.path("mes modèles")).unwrap();
    fs::rename(sandbox.path("x.npy"), sandbox.path("mes modèles/entrée 1.npy")).unwrap();
    for bytes in saved {
        fs::write(sandbox.path("mes modèles/été 1.te"), bytes).unwrap();
        let mut command = sandbox.command("run");
        command.args(["mes modèles/été 1.te", "-i", "x=mes modèles/entrée 1.npy"]);
        assert!(printed(command.env("TENWEFT_CACHE_DIR", sandbox.path("mes modèles/le cache"))).contains("40.25"));
    }
}
