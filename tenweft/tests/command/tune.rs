//! Tests `tenweft tune`. A stand-in for the C compiler decides which candidates are slow, wrong or broken.

use std::fs;
use std::path::PathBuf;

use assert_cmd::Command;

use crate::sandbox::{Sandbox, assert_fails, printed};

/// This program is one kernel, which `records-v1.txt` cuts up.
const PROGRAM: &str = "a = reshape(sin(arange(1600) * mean(x)), [40, 40]); y = max(a, 1) + 1";

/// A shell command that puts a C statement at the start of each kernel.
fn prepending(statement: &str) -> String {
    format!("sed -i 's/^void tenweft_.*{{$/& {statement};/' \"$source\"")
}

fn slowed() -> String {
    prepending("int usleep(unsigned); usleep(4000)")
}

/// The compiler runs `default` before its first job, which is the default schedule, and `later` before the others.
fn tune(sandbox: &Sandbox, flags: &str, default: &str, later: &str) -> Command {
    let script = format!(
        "for word; do case $word in *.c) source=$word;; esac; done
        echo >> starts
        if [ $(wc -l < starts) = 1 ]; then {default}; else {later}; fi
        exec cc \"$@\""
    );
    let mut command = sandbox.command(&format!("tune p.te -i x.npy {flags}"));
    command.env("CC", sandbox.script("odd-cc", &script));
    command
}

fn records(sandbox: &Sandbox) -> Option<PathBuf> {
    let files = fs::read_dir(sandbox.path("cache/tuning")).unwrap().map(|entry| entry.unwrap().path());
    files.into_iter().find(|path| path.extension().is_some_and(|extension| extension == "txt"))
}

fn loops(sandbox: &Sandbox) -> String {
    printed(&mut sandbox.command("show p.te -i x.npy --emit ir"))
}

#[test]
fn keeps_to_its_limits() {
    let sandbox = Sandbox::new(PROGRAM);
    assert_eq!(printed(&mut sandbox.command("tune p.te -i x.npy --seconds 0")), "nothing was tried: the time is up\n");
    assert!(printed(&mut sandbox.command("tune p.te -i x.npy --trials 2")).ends_with("after 2 trials\n"));
    assert_fails(&mut sandbox.command("tune p.te -i x.npy --target reference"), 1, &["no schedule to tune"]);
}

#[test]
fn a_candidate_that_is_broken_wrong_or_slow_is_not_kept() {
    for (default, later, ending) in [
        (&*slowed(), "exit 1", "after 2 trials, of which 2 failed\n"),
        (&slowed(), &prepending("return"), "after 2 trials, of which 2 failed\n"),
        (":", &slowed(), "after 2 trials\n"),
    ] {
        let sandbox = Sandbox::new(PROGRAM);
        let report = printed(&mut tune(&sandbox, "--trials 2", default, later));
        assert!(report.starts_with("1.00 times") && report.ends_with(ending), "{later}: {report}");
        assert_eq!(records(&sandbox), None);
    }
}

#[test]
fn a_winner_outlives_an_interruption_and_later_builds_use_it() {
    let sandbox = Sandbox::new(PROGRAM);
    let before = loops(&sandbox);
    let result = printed(&mut sandbox.command("run p.te -i x.npy"));
    tune(&sandbox, "--trials 9", &slowed(), "ls cache/tuning/*.txt && kill -9 $PPID").assert().interrupted();
    assert_ne!(loops(&sandbox), before);
    assert_eq!(printed(&mut sandbox.command("run p.te -i x.npy")), result);
}

#[test]
fn a_record_that_makes_things_slower_is_dropped() {
    let sandbox = Sandbox::new(PROGRAM);
    let before = loops(&sandbox);
    tune(&sandbox, "--trials 1", &slowed(), ":").assert().success();
    assert_ne!(loops(&sandbox), before);
    fs::remove_file(sandbox.path("starts")).unwrap();
    fs::remove_dir_all(sandbox.path("cache/kernels")).unwrap();
    tune(&sandbox, "--trials 0", ":", &slowed()).assert().success();
    assert_eq!(loops(&sandbox), before);
}

#[test]
fn records_of_each_version_are_read_and_those_of_a_later_one_are_left_alone() {
    let sandbox = Sandbox::new(PROGRAM);
    let before = loops(&sandbox);
    tune(&sandbox, "--trials 1", &slowed(), ":").assert().success();
    let path = records(&sandbox).unwrap();
    let first = include_str!("records-v1.txt");
    for text in [first.to_owned(), format!("\u{feff}{}", first.replace('\n', " \r\n"))] {
        fs::write(&path, text).unwrap();
        assert!(loops(&sandbox).contains("kernel 1") && !before.contains("kernel 1"));
    }

    let later = first.replace("tenweft-tuning 1", "tenweft-tuning 2");
    fs::write(&path, &later).unwrap();
    assert_eq!(loops(&sandbox), before);
    assert_fails(&mut sandbox.command("tune p.te -i x.npy"), 1, &["later release"]);
    assert_eq!(fs::read_to_string(&path).unwrap(), later);
}
