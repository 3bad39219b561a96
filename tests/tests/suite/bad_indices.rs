//! A call that fails for an index says which value it was, and which tensor held it.

use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_tests::{filled, floats, run_program, usual_devices};

#[test]
fn on_cpus_and_gpus_the_message_has_the_value_and_its_holder() {
    let cases = [
        ("y = take(table, ids, 0)", 7, "an index of `table` (f32[5, 3]) is out of range: `ids` holds 7"),
        ("y = take(table, reshape(ids, [2, 2]), 0)", -6, "`ids` holds -6"),
        ("y[I] = table[ids[I] * 2, 0]", 4, "out of range: computed from `ids`, it is 8"),
        ("y[I] = table[0, others[ids[I]]]", 9, "an index of `others` (i64[4]) is out of range: `ids` holds 9"),
        ("y[I] = table[others[I], ids[I]]", 3, "`ids` holds 3"),
        ("y = take(table, ids, 0)", i64::MIN, "`ids` holds -9223372036854775806 or beyond"),
    ];
    for device in usual_devices("bad indices") {
        for (text, bad, expected) in cases {
            let ids = filled(&[4], DType::I64, |position| Scalar::Int(if position == 2 { bad } else { 1 }));
            let others = filled(&[4], DType::I64, |_| Scalar::Int(2));
            let arrays = [("table", floats(&[5, 3], &[0.0])), ("ids", ids), ("others", others)];
            let message = run_program(text, &arrays, &device).unwrap_err().to_string();
            assert!(message.ends_with(expected), "{text} on {device}: {message}");
        }
    }
}
