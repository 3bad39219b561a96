//! Classifies 1,000 digits. Its argument is the folder `examples/digits`.

use std::path::PathBuf;

use tenweft::prelude::*;

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).unwrap_or("examples/digits".into()));
    let (cpu, mut arrays) = (Device::open("cpu")?, std::collections::HashMap::new());
    for file in ["weights.safetensors", "test.npz", "pytorch_logits.npy"] {
        arrays.extend(cpu.load(folder.join(file))?);
    }
    let graph = Program::load(folder.join("classify.te"))?.graph_with(&arrays)?;
    let module = compile(graph.inputs(), graph.outputs(), &cpu)?.bind(&arrays)?;
    let results = module.run(graph.inputs().iter().map(|input| &arrays[input.name()]))?;
    println!("{} digits are right", results[2].item::<i64>()?);
    Ok(())
}
