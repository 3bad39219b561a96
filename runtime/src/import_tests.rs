//! Tests that the crate's files import each other without a circle, and that shared code has no special case for CUDA.
//!
//! Outside `backends/`, no code may have the word "cuda" in it. Nor may it downcast, which is how a special case would get
//! from a trait object back to one backend's type.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path from the crate's root.
type ModulePath = Vec<String>;
type Imports = BTreeMap<ModulePath, BTreeSet<ModulePath>>;

/// The code of each file in `folder`, without its comments and tests.
fn read_modules(folder: &Path, parent: &[String], modules: &mut BTreeMap<ModulePath, String>) {
    for file in fs::read_dir(folder).unwrap() {
        let file = file.unwrap().path();
        let name = file.file_stem().unwrap().to_string_lossy().into_owned();
        let mut module = parent.to_vec();
        if name != "mod" && name != "lib" {
            module.push(name);
        }
        if file.is_dir() {
            read_modules(&file, &module, modules);
        } else if module != ["import_tests"] {
            let text = fs::read_to_string(&file).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            modules.insert(module, lines.filter(|line| !line.trim_start().starts_with("//")).collect());
        }
    }
}

fn modules() -> BTreeMap<ModulePath, String> {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut modules);
    modules
}

/// The paths in `code`. `a::{b, c}` gives `a::b` and `a::c`.
fn paths(code: &str) -> Vec<String> {
    let is_separator = |character: char| !character.is_alphanumeric() && !"_:".contains(character);
    let mut paths: Vec<String> =
        code.split(is_separator).filter(|word| word.contains("::")).map(String::from).collect();
    paths.retain(|path| !path.ends_with("::"));
    for (start, _) in code.match_indices("::{") {
        let prefix = code[..start].rsplit(is_separator).next().unwrap();
        let (names, _) = code[start + "::{".len()..].split_once('}').unwrap();
        paths.extend(names.split(',').map(|name| format!("{prefix}::{}", name.trim())));
    }
    paths
}

/// The modules that each module names a path into.
fn imports(modules: &BTreeMap<ModulePath, String>) -> Imports {
    let mut imports = Imports::new();
    for (module, code) in modules {
        for path in paths(code) {
            let mut named = module.clone();
            for segment in path.split("::") {
                match segment {
                    "crate" => named.clear(),
                    "super" => drop(named.pop()),
                    _ => named.push(segment.to_owned()),
                }
            }
            // A path ends in the names of items, which are dropped until a module is left.
            while !modules.contains_key(&named) {
                named.pop();
            }
            if named != *module {
                imports.entry(module.clone()).or_default().insert(named);
            }
        }
    }
    imports
}

/// What is left after removing, again and again, the modules that import nothing that is left.
fn in_or_above_a_circle(mut imports: Imports) -> Imports {
    loop {
        let left: BTreeSet<ModulePath> = imports.keys().cloned().collect();
        for imported in imports.values_mut() {
            imported.retain(|module| left.contains(module));
        }
        imports.retain(|_, imported| !imported.is_empty());
        if imports.len() == left.len() {
            return imports;
        }
    }
}

#[test]
fn no_imports_form_a_circle() {
    assert_eq!(in_or_above_a_circle(imports(&modules())), Imports::new());
}

#[test]
fn a_circle_is_found() {
    let mut modules = modules();
    // `compile` imports `cache`, so this closes a circle.
    modules.get_mut(&["cache".to_owned()][..]).unwrap().push_str(" use crate::compile::{Binary, Compiler};");
    assert!(in_or_above_a_circle(imports(&modules)).contains_key(&["cache".to_owned()][..]));
}

#[test]
fn shared_code_has_no_case_for_cuda() {
    for (module, code) in modules() {
        let is_shared = module.first().is_some_and(|top| top != "backends");
        let has_case = code.to_lowercase().contains("cuda") || code.contains("downcast");
        assert!(!(is_shared && has_case), "{module:?}");
    }
}
