//! Continues a text with a Llama-style model from a GGUF file, always with the likeliest token.

mod model;
mod tokenizer;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use tenweft::gguf::File;
use tenweft::prelude::*;

use crate::model::Model;
use crate::tokenizer::Tokenizer;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Continues a text with a Llama-style model
#[derive(Parser)]
#[command(name = "generate")]
struct Options {
    /// The model, as a .gguf file
    file: PathBuf,
    /// The text to continue
    #[arg(required_unless_present = "ids")]
    prompt: Option<String>,
    /// The prompt as the numbers of its tokens
    #[arg(long, value_delimiter = ',', conflicts_with = "prompt")]
    ids: Vec<u32>,
    /// The most tokens to write
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// exact, tf32, bf16 or int8 [default: int8 for a quantized model, bf16 for one of bf16, and else exact]
    #[arg(long)]
    precision: Option<Precision>,
    /// The device to run on
    #[arg(long, default_value = "cpu")]
    target: String,
    /// Go on past the end of the text, and print the tokens' numbers and the speeds as JSON
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    match generate(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn generate(options: &Options) -> Outcome<()> {
    let launched = Instant::now();
    let file = File::open(&options.file)?;
    let tokenizer = if options.json && options.prompt.is_none() { None } else { Some(Tokenizer::new(&file)?) };
    let prompt = match (&options.prompt, &tokenizer) {
        (Some(text), Some(tokenizer)) => tokenizer.encode(text)?,
        _ => options.ids.iter().map(|&id| id.into()).collect(),
    };
    let capacity = prompt.len() + options.tokens as usize;
    let context = file.size("llama.context_length").unwrap_or(usize::MAX);
    if prompt.is_empty() {
        return Err("the prompt is empty".into());
    }
    if capacity > context {
        let (old, new) = (prompt.len(), options.tokens);
        return Err(format!(
            "the model has room for {context} tokens, and not for the prompt's {old} and the {new} of --tokens"
        )
        .into());
    }
    let device = Device::open(&options.target)?.with_precision(options.precision.unwrap_or(usual_precision(&file)));
    let mut model = Model::new(&file, capacity, device)?;

    let (first, prompt_time) = timed(|| model.read(&prompt))?;
    let first_token_time = launched.elapsed();
    let end = file.size("tokenizer.ggml.eos_token_id").ok().map(|id| id as i64);
    let mut ids = vec![first];
    let mut writing_time = Duration::ZERO;
    loop {
        let latest = ids[ids.len() - 1];
        if let Some(tokenizer) = tokenizer.as_ref().filter(|_| !options.json) {
            if Some(latest) == end {
                break;
            }
            io::stdout().write_all(&tokenizer.decode(latest))?;
            io::stdout().flush()?;
        }
        if ids.len() == options.tokens as usize {
            break;
        }
        let (next, time) = timed(|| model.read(&[latest]))?;
        ids.push(next);
        writing_time += time;
    }

    let prompt_rate = prompt.len() as f64 / prompt_time.as_secs_f64();
    let writing_rate = if ids.len() > 1 { (ids.len() - 1) as f64 / writing_time.as_secs_f64() } else { 0.0 };
    if options.json {
        let report = serde_json::json!({
            "prompt_ids": prompt,
            "ids": ids,
            "prompt_tokens_per_s": prompt_rate,
            "tokens_per_s": writing_rate,
            "first_token_s": first_token_time.as_secs_f64(),
        });
        writeln!(io::stdout(), "{report}")?;
    } else {
        writeln!(io::stdout())?;
        eprintln!(
            "read {} tokens at {prompt_rate:.0} a second, and wrote {} at {writing_rate:.0}",
            prompt.len(),
            ids.len()
        );
    }
    Ok(())
}

/// The precision that loses about as much as the file's own format has lost.
fn usual_precision(file: &File) -> Precision {
    if file.names().any(|name| file.block_format(name).is_some()) {
        Precision::Int8
    } else if file.arrays().any(|(_, array)| array.dtype() == DType::BF16) {
        Precision::Bf16
    } else {
        Precision::Exact
    }
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed()))
}

#[cfg(test)]
mod tests {
    use tenweft::gguf::Value;

    use super::*;

    /// The file has random weights, and what llama.cpp makes of a prompt. `tests/checks/fixtures/gguf_fixtures.py` wrote it.
    #[test]
    fn a_tiny_model_gives_the_tokens_that_llama_cpp_gives() -> Outcome<()> {
        let file = File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/generate/tiny.gguf"))?;
        let as_values = |ids: &[i64]| Vec::from_iter(ids.iter().map(|&id| Value::Integer(id.into())));
        let tokenizer = Tokenizer::new(&file)?;
        let text = file.text("test.prompt")?;
        let prompt = tokenizer.encode(&text)?;
        assert_eq!(as_values(&prompt), file.list("test.prompt_ids")?);
        assert_eq!(prompt.iter().flat_map(|&id| tokenizer.decode(id)).collect::<Vec<u8>>(), text.as_bytes());

        let mut model = Model::new(&file, 64, Device::open("cpu")?.with_precision(usual_precision(&file)))?;
        model.read(&prompt[..5])?;
        let mut ids = vec![model.read(&prompt[5..])?];
        while ids.len() < 8 {
            ids.push(model.read(&ids[ids.len() - 1..])?);
        }
        assert_eq!(as_values(&ids), file.list("test.next_ids")?);
        Ok(())
    }
}
