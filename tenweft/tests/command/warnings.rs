//! Tests the warnings for programs that follow the rules, and probably do not mean what they say.

use std::process::Command;

use tenweft::prelude::*;

use crate::sandbox::Sandbox;

fn warnings_of(program: &str) -> String {
    let output = Sandbox::new(program).command("show p.te -i x.npy").assert().success().get_output().clone();
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_floored_quotient_that_becomes_a_float_is_pointed_out() {
    for program in [
        "y[T] = 10000.0 ** (-2 * T / T.val()) where T in 8",
        "y[I, J] = 1 / 2 * x[I, J]",
        "y[I, J] = sqrt(J / 2 + 1) * x[I, J]",
        "y[I] += (J / 3).cast(f32) * x[I, J]",
        "y = x * 10 ** -3",
        "y = x * 2 ** 64",
        "y[I, J] = x[I, J] * J.val() ** -1",
        "q[T] = T / 4 where T in 8; y = q * 0.5",
    ] {
        let printed = warnings_of(program);
        assert!(printed.contains("`/` on integers floors") && printed.lines().count() == 1, "{program}: {printed}");
    }
    for program in [
        "y[T] = 10000.0 ** (-2 * (T // 2) / 8.0) where T in 8",
        "y[I, J] = x[I, J / 2] * 0.5 where J in 6",
        "y[I, J] = x[I, J].when(J / 2 == 1, 0.0)",
        "y[I, J] = x[I, J] * (4 / 2) + 2 * J / 2",
        "y = x * 10 ** 3 + 10.0 ** -3",
        "y[T] = T / 3 where T in 8",
        "y = repeat(reshape(x, [3, 2]), 2, 0) / 2 + mean(arange(4))",
    ] {
        assert_eq!(warnings_of(program), "", "{program}");
    }
}

/// The test runs itself again, since a program with no subscriber gets its warnings on the real stderr.
#[test]
fn a_gradient_by_a_namesake_is_pointed_out() -> Result<()> {
    if std::env::var_os("IS_INSIDE").is_some() {
        // A subscriber that has come and gone must not silence later warnings.
        tracing::subscriber::with_default(tracing_subscriber::fmt().finish(), || {});
        let placeholder = |name| te::placeholder(name, 3, DType::F32);
        let weight = placeholder("weight")?;
        let bias = placeholder("bias")?;
        let y = &weight * topi::greater(&bias, 0)?;
        return te::grad(y, [placeholder("weight")?, weight, bias, placeholder("unused")?]).map(drop);
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "warnings::a_gradient_by_a_namesake_is_pointed_out"]).env("IS_INSIDE", "1");
    let printed = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(printed.contains("another tensor called `weight`") && printed.lines().count() == 1, "{printed}");
    Ok(())
}
