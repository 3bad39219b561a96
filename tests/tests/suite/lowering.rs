//! Tests lowering's passes, as `tenweft show --emit ir --after PASS` prints them.

use tenweft::prelude::*;
use tenweft_schedule::{pass_names, print_after};
use tenweft_tests::models;

/// The kernels of a program under the default rules, after a pass.
fn after(pass: &str, text: &str, target: &str) -> Result<String> {
    let graph = Program::parse(text)?.graph()?;
    let target: Target = target.parse()?;
    print_after(pass, &schedule::auto(graph.outputs(), &target)?, graph.inputs(), &target)
}

#[test]
fn each_pass_shows_what_it_did() -> Result<()> {
    let softmax = "input x: f32[2048, 4096]; y = softmax(x, 1)";
    let product = "input a: f32[96, 256], b: f32[256, 96]; y = a @ b";
    let transpose = "input x: f32[1001, 1001]; y = transpose(x)";
    let names = pass_names();
    for (pass, text, target, words) in [
        ("specialize", softmax, "cpu:avx2", "in 8 lanes"),
        ("rare", transpose, "cpu:avx2", ", rarely"),
        ("read-ahead", softmax, "cpu:avx2", "fetch x."),
        ("registers", product, "cpu:avx2", " registers"),
        ("registers", product, "cpu:avx2", "keep order"),
        ("transposes", transpose, "cpu:avx2", "transpose column."),
    ] {
        let previous = names[names.iter().position(|name| *name == pass).unwrap() - 1];
        assert!(!after(previous, text, target)?.contains(words), "`{words}` before {pass}");
        let printed = after(pass, text, target)?;
        assert!(printed.contains(words), "no `{words}` after {pass}:\n{printed}");
    }

    let starts_at_zero = |pass: &str| Ok::<_, Error>(after(pass, product, "cuda:sm_90")?.matches("shared[0..").count());
    assert!(starts_at_zero("shared-memory")? < starts_at_zero("flatten")?);
    Ok(())
}

#[test]
fn equal_kernels_are_one_from_flatten_on() -> Result<()> {
    let count = |pass: &str, steps: usize| {
        Ok::<_, Error>(after(pass, &models::lstm(4, steps, 8, 16), "cpu:avx2")?.matches("tasks [").count())
    };
    assert!(count("draft", 40)? >= count("draft", 8)? + 32);
    assert_eq!(count("flatten", 40)?, count("flatten", 8)?);
    Ok(())
}

#[test]
fn the_number_of_threads_changes_nothing() -> Result<()> {
    let graph = Program::parse(&models::lstm(4, 12, 8, 16))?.graph()?;
    let target: Target = "cpu:avx2".parse()?;
    let schedule = schedule::auto(graph.outputs(), &target)?;
    let alone = lower(&schedule, graph.inputs(), &target.clone().with_threads(1))?;
    let together = lower(&schedule, graph.inputs(), &target.with_threads(8))?;
    assert_eq!(alone.to_string(), together.to_string());
    assert_eq!(alone.source(), together.source());
    Ok(())
}
