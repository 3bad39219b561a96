//! Checks and times whole models from their files, against the CPU's results.

use std::path::Path;
use std::process::Command;

use serde::Deserialize;
use tenweft::onnx;
use tenweft::prelude::*;

use crate::{results, timing};

/// A quantized model rounds its activations, so a last bit in one layer can be a whole step in the next.
const ONNX_TOLERANCE: f64 = 2e-2;
/// The tokens of the prompt, and those that are written.
const PROMPT_TOKENS: usize = 256;
const NEW_TOKENS: usize = 128;
/// Two devices may break a near tie differently, after which their texts part for good. So only this many tokens must agree.
const COMPARED_TOKENS: usize = 4;

/// What the example `generate` prints.
#[derive(Deserialize)]
struct Generated {
    ids: Vec<i64>,
    prompt_tokens_per_s: f64,
    tokens_per_s: f64,
}

/// The figures of a row for an ONNX model, whose inputs are in the `.npz` file of the same name.
pub fn onnx(path: &Path) -> Result<String> {
    let arrays = Device::open("cpu")?.load(path.with_extension("npz"))?;
    let mut options = onnx::Options::new().with_typical_examples();
    for (name, array) in &arrays {
        options = options.example(name, array)?;
    }
    let graph = onnx::Model::load(path)?.graph_with(&options)?;
    let inputs_on = |device: &Device| -> Result<Vec<NdArray>> {
        let mut inputs = Vec::new();
        for input in graph.inputs() {
            let found = arrays.iter().find(|(name, _)| name == input.name());
            let (_, array) =
                found.ok_or_else(|| Error::invalid(format!("there is no array for `{}`", input.name())))?;
            inputs.push(array.to_device(device)?);
        }
        Ok(inputs)
    };
    let cpu = Device::open("cpu")?;
    let want = graph.compile(&cpu)?.run(inputs_on(&cpu)?)?;

    let device = Device::open("cuda")?;
    let module = graph.compile(&device)?;
    let inputs = inputs_on(&device)?;
    let mut outputs = module.run(&inputs)?;
    results::check(&outputs, &want, ONNX_TOLERANCE)?;
    Ok(format!("{:9.1}", timing::race(vec![timing::timer_of(&device, &module, &inputs, &mut outputs)])?[0]))
}

/// The figures of a row for a GGUF model: the microseconds for each new token, and the rates.
pub fn gguf(path: &Path) -> Result<String> {
    let want = generate(path, "cpu", COMPARED_TOKENS)?;
    let got = generate(path, "cuda", NEW_TOKENS)?;
    if !got.ids.starts_with(&want.ids) {
        return Err(Error::invalid(format!("it writes {:?}, and the CPU {:?}", &got.ids[..want.ids.len()], want.ids)));
    }
    let Generated { prompt_tokens_per_s, tokens_per_s, .. } = got;
    Ok(format!(
        "{:9.1} writes {tokens_per_s:.0} tokens a second, and reads {prompt_tokens_per_s:.0}",
        1e6 / tokens_per_s
    ))
}

/// Runs the example, which must have been built beside this program.
fn generate(path: &Path, target: &str, tokens: usize) -> Result<Generated> {
    let failure = |error: &dyn std::fmt::Display| Error::system(format!("the example `generate` failed: {error}"));
    let example = std::env::current_exe().map_err(|error| failure(&error))?.with_file_name("examples").join("generate");
    let context = tenweft::gguf::File::open(path)?.size("llama.context_length").unwrap_or(usize::MAX);
    let prompt: Vec<String> =
        (0..PROMPT_TOKENS.min(context / 2)).map(|position| (position * 7 % 200).to_string()).collect();

    let mut command = Command::new(example);
    command.arg(path).args(["--json", "--precision", "exact", "--target", target]);
    command.args(["--ids", &prompt.join(","), "--tokens", &tokens.min(context / 2).to_string()]);
    let output = command.output().map_err(|error| failure(&error))?;
    if !output.status.success() {
        return Err(failure(&String::from_utf8_lossy(&output.stderr).trim()));
    }
    serde_json::from_slice(&output.stdout).map_err(|error| failure(&error))
}
