//! Tests programs and arrays as large as the language allows.
//! `tests/checks/speed/scale` times the long programs at two lengths.

use tenweft::prelude::*;
use tenweft_abi::{HostArray, Scalar};
use tenweft_tests::{cpu, filled, present, setting};

/// Builds, runs, prints and drops a program on a stack of 2 MiB. Each input is all ones, and the last output is `want`.
fn assert_gives(text: String, want: f64) -> Result<()> {
    let work = move || {
        let program = Program::parse(&text)?;
        let cpu = cpu();
        let graph = program.graph()?;
        let ones = |input: &Tensor| filled(&[3], input.dtype(), |_| Scalar::Int(1));
        let inputs: Vec<NdArray> = graph.inputs().iter().map(ones).collect();
        let schedule = schedule::auto(graph.outputs(), cpu.target())?;
        for device in [&cpu, &Device::open("reference")?] {
            let results = build(&schedule, graph.inputs(), device)?.run(&inputs)?;
            assert_eq!(results.last().unwrap().host()?.get(0).to_f64(), want, "on {device}");
        }
        let lowered = lower(&schedule, graph.inputs(), cpu.target())?;
        let printed = format!("{program:?}{graph:?}{schedule}{}{}{lowered}", schedule.trace(), schedule.dot());
        assert!(printed.len() > 2 * text.len());
        Ok(())
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(work).unwrap().join().unwrap()
}

/// `t1` is `step` of `t0`, and so on, where `@` stands for the tensor before.
/// Gives the text and the last tensor's number.
fn chain(dtype: &str, step: &str) -> (String, usize) {
    let length = setting("STATEMENTS", 2000);
    let line = |number: usize| format!("t{} = {}\n", number + 1, step.replace('@', &format!("t{number}")));
    (format!("input t0: {dtype}[3]\n{}", (0..length).map(line).collect::<String>()), length)
}

#[test]
fn a_chain_that_fuses() -> Result<()> {
    let (text, length) = chain("i32", "@ + t0");
    assert_gives(text, 1.0 + length as f64)
}

#[test]
fn a_chain_of_diamonds() -> Result<()> {
    let (text, length) = chain("i32", "maximum(@ + 1, @ - 1)");
    assert_gives(text, 1.0 + length as f64)
}

#[test]
fn a_chain_of_reductions() -> Result<()> {
    let (text, length) = chain("i32", "max(@) + t0");
    assert_gives(text, 1.0 + length as f64)
}

/// Each rotation reads the rotation before under two guards.
#[test]
fn a_chain_of_rotations() -> Result<()> {
    let (text, length) = chain("i32", "concatenate([strided_slice(@, [1], [3]), strided_slice(@, [0], [1])])");
    assert_gives(format!("{text}y = sum(t{length})"), 3.0)
}

#[test]
fn a_chain_of_gradients() -> Result<()> {
    let (text, length) = chain("f32", "@ * t0");
    assert_gives(format!("{text}y = grad(t{length}, [t0])"), 1.0 + length as f64)
}

#[test]
fn a_chain_of_outputs() -> Result<()> {
    let (text, length) = chain("i32", "@ + t0");
    let outputs: String = (1..=length).map(|number| format!("output t{number}\n")).collect();
    assert_gives(text + &outputs, 1.0 + length as f64)
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn five_thousand_inputs() -> Result<()> {
    let names: Vec<String> = (0..5000).map(|number| format!("x{number}")).collect();
    let inputs: String = names.iter().map(|name| format!("input {name}: f32[3]\n")).collect();
    assert_gives(format!("{inputs}y = {}", names.join(" + ")), 5000.0)?;
    assert_gives(format!("{inputs}y = sum(concatenate([{}]))", names.join(", ")), 15_000.0)
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn more_than_two_to_the_31_elements() -> Result<()> {
    const ROWS: usize = (1 << 15) + 3;
    const COLUMNS: usize = (1 << 16) + 5;
    let last = ROWS * COLUMNS - 1;
    let mut marked = HostArray::zeros(&[ROWS, COLUMNS], DType::U8)?;
    for (at, value) in [(last, 9), (last - COLUMNS, 5), (7, 3)] {
        marked.set(at, Scalar::Int(value));
    }
    let mut marked = NdArray::from_host(marked);
    // The simulator would take hours.
    let names = if std::env::var_os("GPU_SIM_FOLDER").is_some() { &["cpu"][..] } else { &["cpu", "cuda"] };
    for device in present("2^31 elements", names) {
        marked = marked.moved_to(&device)?;
        for rows in [ROWS.to_string(), "N".to_owned()] {
            let text = format!(
                "input x: u8[{rows}, {COLUMNS}], at: i64[]; flat = reshape(x, [-1])
                y = x + 1; top = max(x, 1); picked[] = flat[at[]]; output y, top, picked"
            );
            let graph = Program::parse(&text)?.graph()?;
            let at = device.upload(&ndarray::arr0(last as i64))?;
            let got = compile(graph.inputs(), graph.outputs(), &device)?.run([&marked, &at])?;
            let y = got[0].host()?;
            let top = got[1].to_ndarray::<u8>()?;
            assert_eq!([7, 8, 1 << 31, last - COLUMNS, last].map(|at| y.get(at).to_i64()), [4, 1, 1, 6, 10]);
            assert_eq!([top[0], top[ROWS - 2], top[ROWS - 1], top.sum(), got[2].item()?], [3, 5, 9, 17, 9]);
        }
    }
    Ok(())
}
