//! Classifies 1,000 digits with a `.te` program and trained weights. The argument is the folder `examples/digits`.

use std::collections::HashMap;
use std::path::PathBuf;

use tenweft::prelude::*;

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).unwrap_or("examples/digits".into()));
    let cpu = Device::open("cpu")?;
    let mut arrays = HashMap::new();
    for file in ["weights.safetensors", "test.npz", "pytorch_logits.npy"] {
        arrays.extend(cpu.load(folder.join(file))?);
    }

    // The arrays give the program's inputs and params their dtypes and shapes.
    let program = Program::load(folder.join("classify.te"))?;
    let graph = program.graph_with(&arrays)?;
    let module = compile(graph.inputs(), graph.outputs(), &cpu)?.bind(&arrays)?;

    let inputs = graph.inputs().iter().map(|input| &arrays[input.name()]);
    let results = module.run(inputs)?;
    let right_count = results[2].item::<i64>()?;
    println!("{right_count} digits are right");
    Ok(())
}
