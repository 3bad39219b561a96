//! Tests the command with C compilers that are old, or that stand behind a launcher.

use std::os::unix::fs::symlink;
use std::{env, fs};

use crate::sandbox::{Sandbox, assert_fails, printed};

#[test]
fn a_gcc_that_is_too_old_is_named() {
    let sandbox = Sandbox::new("y = sum(x)");
    let failing_as = |macros: &str| {
        let body = format!("case \"$*\" in *-dM*) printf '{macros}';; *) echo syntax error >&2; exit 1;; esac");
        let mut command = sandbox.command("run p.te -i x.npy");
        command.env("CC", sandbox.script("some-cc", &body));
        command
    };
    assert_fails(&mut failing_as("#define __GNUC__ 8\\n"), 3, &["some-cc is gcc 8", "gcc 9 or later"]);
    assert_fails(&mut failing_as("#define __GNUC__ 9\\n"), 1, &["syntax error"]);
    assert_fails(&mut failing_as("#define __GNUC__ 4\\n#define __clang__ 1\\n"), 1, &["syntax error"]);
}

#[test]
fn a_new_compiler_behind_ccache_compiles_again() {
    let sandbox = Sandbox::new("y = sum(x)");
    for folder in ["tools", "links", "real"] {
        fs::create_dir(sandbox.path(folder)).unwrap();
    }
    // This script stands for ccache, which finds `real/own-cc` in each case below.
    let launcher = sandbox.script("tools/ccache", r#"case "$1" in *own-cc) shift;; esac; exec real/own-cc "$@""#);
    symlink(&launcher, sandbox.path("links/own-cc")).unwrap();
    let path_with = |folders: &[&str]| {
        let usual = env::var_os("PATH").unwrap();
        env::join_paths(folders.iter().map(|folder| sandbox.path(folder)).chain(env::split_paths(&usual))).unwrap()
    };
    let cases = [
        ("ccache own-cc", path_with(&["tools", "real"]), None),
        ("own-cc", path_with(&["links", "real"]), None),
        ("links/own-cc", path_with(&["real"]), None),
        ("ccache own-cc", path_with(&["tools", "links", "real"]), None),
        ("ccache own-cc", path_with(&["tools"]), Some(("CCACHE_PATH", "real"))),
        ("own-cc", path_with(&["links"]), Some(("CCACHE_PATH", "real"))),
        ("own-cc", path_with(&["links"]), Some(("CCACHE_COMPILER", "real/own-cc"))),
    ];
    let mut release = String::new();
    for (compiler, path, variable) in cases {
        for _ in 0..2 {
            release.push('#');
            sandbox.script("real/own-cc", &format!("{release}\necho >> starts; exec cc \"$@\""));
            for _ in 0..2 {
                printed(sandbox.command("run p.te -i x.npy").env("CC", compiler).env("PATH", &path).envs(variable));
            }
            assert_eq!(fs::read(sandbox.path("starts")).unwrap().len(), release.len(), "{compiler} {variable:?}");
        }
    }
}
