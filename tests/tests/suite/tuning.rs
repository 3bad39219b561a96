//! Tests the options that the rules offer to the tuner. `tenweft/tests/command/tune.rs` tests the search.

use tenweft::prelude::*;
use tenweft_schedule::{Choices, auto_with};
use tenweft_tests::{Problem, cpu, models, present, setting};

/// Sets every parameter at once to its option of each rank in turn.
fn assert_options_are_right(device: &Device) {
    let ranks = setting("OPTIONS", 2);
    for text in [
        "input a: f32[53, 300]; param b: f32[300, 131]; y = relu(a @ b + 1)",
        "input x: f32[2, 9, 17, 19], w: f32[20, 9, 3, 3]; y = max_pool2d(conv2d(x, w, padding=1), 2)",
        "input x: f32[70, 300]; a = tanh(x); b = transpose(x); c = softmax(x); d = sum(x, 0); output a, b, c, d",
        &models::attention(3, 70, 20),
        "input first: f32[24, 40], xs: f32[5, 24, 40]; param w: f32[40, 40]
         def step(h, x) { h = tanh(h @ w / 8 + x); return h, h }  last, ys = recur(step, [first], [xs])",
    ] {
        let problem = Problem::new(text, &[]);
        let schedule = |choices: &Choices| auto_with(problem.graph.outputs(), device.target(), choices).unwrap();
        let (default, decisions) = schedule(&Choices::new());
        assert_eq!(default.trace().to_string(), problem.auto(device).trace().to_string());
        for rank in 1..=ranks {
            // With nothing fused, most other parameters would go unused.
            let varied = decisions.iter().filter(|(parameter, _)| parameter.name != "fuse" || rank % 4 == 2);
            let choices =
                varied.map(|(key, parameter)| (key.clone(), parameter.options[rank % parameter.options.len()].clone()));
            let (other, _) = schedule(&choices.collect());
            assert_eq!(problem.fault(&other, device, 1e-4), None, "{text}\n{}", other.trace());
        }
    }
}

#[test]
fn options_are_right_on_the_cpu() {
    assert_options_are_right(&cpu());
}

#[test]
fn options_are_right_on_a_gpu() {
    for device in present("options", &["cuda"]) {
        assert_options_are_right(&device);
    }
}

#[test]
fn tuning_needs_a_value_for_each_size_and_knows_the_names() {
    let graph = Program::parse("input x: f32[B, 8]; y = exp(x)").unwrap().graph().unwrap();
    let outcome = |tuning: Tuning| tune(graph.inputs(), graph.outputs(), &cpu(), &tuning.trials(0));
    let message = |tuning| outcome(tuning).unwrap_err().to_string();
    assert!(message(Tuning::new()).contains("the size `B`"));
    assert!(message(Tuning::new().size("b", 3)).contains("no input has a run-time size `b`"));
    let zeros = |rows| cpu().zeros((rows, 8), DType::F32).unwrap();
    assert!(message(Tuning::new().array("z", zeros(3))).contains("no input or param `z`"));
    for tuning in [Tuning::new().size("B", 3), Tuning::new().array("x", zeros(3))] {
        assert_eq!(outcome(tuning).unwrap().run([zeros(5)]).unwrap()[0].shape(), [5, 8]);
    }
}
