//! The kernel cache, when things go wrong.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::sandbox::{Sandbox, assert_fails, can_run, printed};

const RUN: &str = "run p.te -i x.npy";

#[test]
fn a_warm_cache_starts_no_compiler_and_a_damaged_one_is_rebuilt() {
    let sandbox = Sandbox::new("y = sum(x)");
    let compiler = sandbox.script("counting-cc", "echo >> starts; exec cc \"$@\"");
    let starts_after_a_run = || {
        assert!(printed(sandbox.command("run p.te -i x.npy").env("CC", &compiler)).contains("40.25"));
        fs::read(sandbox.path("starts")).unwrap().len()
    };
    assert_eq!([starts_after_a_run(), starts_after_a_run()], [1, 1]);
    for entry in fs::read_dir(sandbox.path("cache/kernels")).unwrap() {
        fs::File::options().write(true).open(entry.unwrap().path()).unwrap().set_len(1000).unwrap();
    }
    assert_eq!([starts_after_a_run(), starts_after_a_run()], [2, 2]);
}

#[test]
fn runs_without_a_usable_cache() {
    let sandbox = Sandbox::new("y = sum(x)");
    assert!(
        printed(sandbox.command("run p.te -i x.npy").env("TENWEFT_CACHE_DIR", sandbox.path("p.te"))).contains("40.25")
    );
}

/// Permissions do not stop root, so the folders are mounts, which only the command sees.
#[test]
fn runs_with_a_cache_that_is_full_or_read_only() {
    if !can_run("unshare", &["-rm", "mount", "-t", "tmpfs", "none", "/tmp"]) {
        return;
    }
    let sandbox = Sandbox::new("y = sum(x)");
    let compiler = sandbox.script("counting-cc", "echo >> starts; exec cc \"$@\"");
    let run = |mount: &str| {
        let mut command = assert_cmd::Command::new("unshare");
        command.args(["-rm", "sh", "-c", &format!(r#"{mount} && exec "$0" {RUN}"#), env!("CARGO_BIN_EXE_tenweft")]);
        command.current_dir(sandbox.path("")).env("TENWEFT_CACHE_DIR", "cache").env("CC", &compiler);
        command
    };
    let starts_after = |mount: &str| {
        assert!(printed(&mut run(mount)).contains("40.25"), "{mount}");
        fs::read(sandbox.path("starts")).unwrap().len()
    };
    fs::create_dir(sandbox.path("cache")).unwrap();
    let full = "mount -t tmpfs -o size=4k none cache";
    let read_only = "mount -o bind,ro cache cache";
    assert_eq!([full, read_only, "true", read_only].map(starts_after), [1, 2, 3, 3]);
    assert_fails(run(full).env("TMPDIR", sandbox.path("cache")), 1, &["No space left"]);
    starts_after("true");
}

#[test]
fn sixteen_processes_share_an_empty_cache() {
    let sandbox = Sandbox::new("y = sum(x)");
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| assert!(printed(&mut sandbox.command(RUN)).contains("40.25")));
        }
    });
    assert_eq!(fs::read_dir(sandbox.path("cache/kernels")).unwrap().count(), 1);
}

#[test]
fn the_next_run_works_after_a_kill_or_a_compiler_that_fails() {
    let sandbox = Sandbox::new("y = sum(x)");
    let compiler = sandbox.script("moody-cc", "[ -e mood ] && . ./mood; exec cc \"$@\"");
    let run = || {
        let mut command = sandbox.command(RUN);
        command.env("CC", &compiler).env("TMPDIR", sandbox.path(""));
        command
    };
    fs::write(sandbox.path("mood"), "kill -9 $PPID; exit").unwrap();
    run().assert().interrupted();
    fs::write(sandbox.path("mood"), "echo out of patience >&2; exit 1").unwrap();
    assert_fails(&mut run(), 1, &["made no library", "out of patience"]);
    fs::remove_file(sandbox.path("mood")).unwrap();
    assert!(printed(&mut run()).contains("40.25"));
}

#[test]
fn the_longest_unused_go_past_the_bound_and_the_command_clears_the_rest() {
    let sandbox = Sandbox::new("y = sum(x)");
    let run = || printed(sandbox.command(RUN).env("TENWEFT_CACHE_MIB", "2"));
    let days_ago = |days: u64| SystemTime::now() - Duration::from_secs(days * 86_400);
    run();
    let used = fs::read_dir(sandbox.path("cache/kernels")).unwrap().next().unwrap().unwrap().path();
    fs::File::open(&used).unwrap().set_modified(days_ago(9)).unwrap();
    run();
    fs::create_dir(sandbox.path("cache/tuning")).unwrap();
    let plant = |name: &str, start: &str, days| {
        let path = sandbox.path("cache").join(name);
        fs::write(&path, start).unwrap();
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.set_len(1 << 20).and_then(|()| file.set_modified(days_ago(days))).map(|()| path).unwrap()
    };
    let [old, older] = [3, 5].map(|days| plant(&format!("kernels/{days:032}.so"), "", days));
    let others = [old, older, plant("tuning/cpu.txt", "tenweft-tuning 1", 7)];
    let users = ["kernels/mine.so", "tuning/notes.txt"].map(|name| plant(name, "precious", 8));
    fs::write(sandbox.path("p.te"), "y = max(x)").unwrap();
    assert!(run().contains("30.25") && used.exists());
    assert_eq!(others.map(|path| path.exists()), [true, false, true]);

    assert!(printed(&mut sandbox.command("cache")).contains("kernels  3 files, 1.0 MiB of at most 1024"));
    assert!(
        printed(&mut sandbox.command("cache --clear"))
            .ends_with("0 files, 0.0 MiB of at most 1024\ntuning   1 file, 1.0 MiB\n")
    );
    assert!(printed(&mut sandbox.command("cache --clear-tuning")).ends_with("tuning   0 files, 0.0 MiB\n"));
    assert!(run().contains("30.25") && users.iter().all(|path| path.exists()));
}

#[test]
fn records_are_counted_and_cleared_however_an_editor_saved_them() {
    let sandbox = Sandbox::new("");
    let plain = "tenweft-tuning 1\n";
    let wide = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let saved: [Vec<u8>; 5] = [
        format!("\u{feff}{plain}").into(),
        format!("\r\n \t\r\n  {plain}").into(),
        wide(&format!("\u{feff}\r\n{plain}"), u16::to_le_bytes),
        wide(&format!("\u{feff}{plain}"), u16::to_be_bytes),
        wide(plain, u16::to_le_bytes),
    ];
    fs::create_dir_all(sandbox.path("cache/tuning")).unwrap();
    for (number, bytes) in saved.iter().enumerate() {
        fs::write(sandbox.path(&format!("cache/tuning/{number}.txt")), bytes).unwrap();
    }
    fs::write(sandbox.path("cache/tuning/notes.txt"), format!("\u{feff}about {plain}")).unwrap();
    assert!(printed(&mut sandbox.command("cache")).contains("tuning   5 files"));
    printed(&mut sandbox.command("cache --clear-tuning"));
    assert_eq!(fs::read_dir(sandbox.path("cache/tuning")).unwrap().count(), 1);
}

/// A network of 20 layers of different widths. The layer `odd_one` has another activation.
fn network(odd_one: usize) -> String {
    let mut text = "h0 = x\n".to_owned();
    for layer in 0..20 {
        let activation = if layer == odd_one { "tanh" } else { "relu" };
        let weights = format!("full([{}, {}], 0.25) * sum(x)", 3 + layer, 4 + layer);
        text += &format!("h{} = {activation}(h{layer} @ ({weights})) / 100\n", layer + 1);
    }
    text
}

/// Runs the program with a compiler that notes its source. Gives the kernels that were compiled, the result and the log.
fn run_and_count(sandbox: &Sandbox, compiler: &Path) -> (usize, String, String) {
    fs::write(sandbox.path("compiled"), "").unwrap();
    let output = sandbox.command("run p.te -i x.npy -v").env("CC", compiler).assert().success().get_output().clone();
    let source = fs::read_to_string(sandbox.path("compiled")).unwrap();
    let [result, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (source.matches("i64 task, char").count(), result, log)
}

const NOTING_COMPILER: &str = r#"for word; do case $word in *.c) cat "$word" >> compiled;; esac; done; exec cc "$@""#;

#[test]
fn a_changed_layer_compiles_only_its_own_kernels() {
    let sandbox = Sandbox::new(&network(usize::MAX));
    let compiler = sandbox.script("noting-cc", NOTING_COMPILER);
    assert!(run_and_count(&sandbox, &compiler).0 >= 20);

    fs::write(sandbox.path("p.te"), network(7)).unwrap();
    let (kernels, result, _) = run_and_count(&sandbox, &compiler);
    assert!((1..=3).contains(&kernels), "{kernels}");
    assert_eq!(result, printed(sandbox.command(RUN).env("TENWEFT_CACHE_DIR", sandbox.path("other"))));

    // A program with other names and fewer layers finds all its kernels.
    let shorter: Vec<_> =
        network(7).lines().take(12).map(|line| line.replace('h', "g").replace("tang", "tanh")).collect();
    fs::write(sandbox.path("p.te"), shorter.join("\n")).unwrap();
    assert_eq!(run_and_count(&sandbox, &compiler).0, 0);
}

#[test]
fn a_warm_start_does_not_lower_unless_the_program_or_its_schedule_differs() {
    let sandbox = Sandbox::new("y = sum(x * 2)");
    let compiler = sandbox.script("noting-cc", NOTING_COMPILER);
    let lowers = || run_and_count(&sandbox, &compiler).2.contains("lowered");
    assert_eq!([lowers(), lowers()], [true, false]);

    fs::write(sandbox.path("p.te"), "y = sum(x * 4)").unwrap();
    assert!(lowers() && printed(&mut sandbox.command(RUN)).contains("161"));
    for entry in fs::read_dir(sandbox.path("cache/index")).unwrap() {
        fs::write(entry.unwrap().path(), "damaged").unwrap();
    }
    assert_eq!([lowers(), lowers()], [true, false]);

    let lowers_with = |trace: &str| {
        fs::write(sandbox.path("p.trace"), trace).unwrap();
        let output = sandbox.command("run p.te -i x.npy -v --schedule p.trace").output().unwrap();
        String::from_utf8(output.stderr).unwrap().contains("lowered")
    };
    assert_eq!(["", "", "unroll y.l"].map(lowers_with), [true, false, true]);
}
