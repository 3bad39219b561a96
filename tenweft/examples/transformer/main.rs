//! Trains a small transformer to predict the next character of a text file, and prints what the model then writes.

mod model;
mod text;

use std::f64::consts::PI;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressStyle};
use ndarray::{Array2, ArrayView1, s};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tenweft::nn::{EvalStep, Params, TrainStep};
use tenweft::prelude::*;

use crate::model::{Config, Transformer};
use crate::text::Text;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// The steps from one validation, and one checkpoint, to the next.
const REPORT_INTERVAL: usize = 200;
/// The batches that a validation averages.
const VALIDATION_BATCHES: usize = 8;
/// The steps over which the learning rate rises to its peak.
const WARM_UP_STEPS: usize = 20;

/// Trains a character-level transformer on a text file, and prints a sample
#[derive(Parser)]
#[command(name = "transformer")]
struct Options {
    /// The text to learn from, in UTF-8
    file: PathBuf,
    /// The steps of training, with those of the checkpoint
    #[arg(long, default_value_t = 1000)]
    steps: usize,
    /// The sequences in a step
    #[arg(long, default_value_t = 16, value_parser = size())]
    batch: usize,
    /// The characters in a sequence
    #[arg(long, default_value_t = 64, value_parser = size())]
    context: usize,
    /// The size of each character's vector
    #[arg(long, default_value_t = 128, value_parser = size())]
    width: usize,
    /// The heads of each attention, which must divide the width
    #[arg(long, default_value_t = 4, value_parser = size())]
    heads: usize,
    /// The blocks of attention and dense layers
    #[arg(long, default_value_t = 2, value_parser = size())]
    layers: usize,
    /// The probability of dropping an element
    #[arg(long, default_value_t = 0.1)]
    dropout: f64,
    /// The peak of the learning rate
    #[arg(long, default_value_t = 3e-3)]
    learning_rate: f64,
    /// The characters to write at the end
    #[arg(long, default_value_t = 500)]
    sample: usize,
    /// Decides the initial weights, the batches, the dropout and the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// cpu, cuda, or another that `tenweft devices` lists
    #[arg(long, default_value = "cpu")]
    device: String,
    /// A .safetensors file to resume from if it exists, and to save to after each validation
    #[arg(long)]
    checkpoint: Option<PathBuf>,
}

fn size() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 20)
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Outcome<()> {
    let Options { context, width, heads, layers, dropout, .. } = *options;
    let text = Text::read(&options.file, context)?;
    let device = Device::open(&options.device)?;
    let mut params = Params::new(&device, options.seed);
    let config = Config { vocabulary: text.alphabet.len(), context, width, heads, layers, dropout };
    let model = Transformer::new(&mut params, &config)?;

    let spinner = ProgressBar::new_spinner().with_message("compiling");
    spinner.enable_steady_tick(Duration::from_millis(100));
    let tokens = te::placeholder("tokens", (options.batch, context), DType::I32)?;
    let targets = te::placeholder("targets", (options.batch, context), DType::I32)?;
    let loss = model.loss(&tokens, &targets)?;
    let mut step = model::train_step(&mut params, [&tokens, &targets], &loss, options.learning_rate)?;
    // Both of these read the parameters as training leaves them, and have no dropout.
    let validation = EvalStep::new(&params, [&tokens, &targets], [&loss])?;
    let prompt = te::placeholder("prompt", (1, context), DType::I32)?;
    let prediction = EvalStep::new(&params, [&prompt], [topi::softmax(model.logits(&prompt)?, -1)?])?;
    spinner.finish_and_clear();

    if let Some(path) = &options.checkpoint
        && path.exists()
    {
        step.load(&mut params, path)?;
    }
    let mut session = Session { params, text, device, options };
    session.train(&mut step, &validation)?;
    println!("\n{}", session.sample(&prediction)?);
    Ok(())
}

struct Session<'a> {
    params: Params,
    text: Text,
    device: Device,
    options: &'a Options,
}

impl Session<'_> {
    /// Takes the steps that a checkpoint has not covered yet.
    fn train(&mut self, step: &mut TrainStep, validation: &EvalStep) -> Outcome<()> {
        let first_step = step.steps()?;
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}, {eta} left")?;
        let bar = ProgressBar::new(self.options.steps as u64).with_style(style).with_position(first_step as u64);
        for number in first_step..self.options.steps {
            step.set_learning_rate(self.learning_rate(number))?;
            let batch = self.training_batch(number)?;
            let loss = step.run(&mut self.params, batch)?[0].item::<f32>()?;
            bar.set_message(format!("loss {loss:.3}, gradient norm {:.2}", step.gradient_norm()?));
            bar.inc(1);

            let done = number + 1;
            if done.is_multiple_of(REPORT_INTERVAL) || done == self.options.steps {
                if !loss.is_finite() {
                    return Err(format!("the loss is {loss} at step {done}; try a lower --learning-rate").into());
                }
                let validation_loss = self.validation_loss(validation)?;
                bar.suspend(|| println!("step {done}: loss {loss:.3}, validation loss {validation_loss:.3}"));
                if let Some(path) = &self.options.checkpoint {
                    step.save(&self.params, path)?;
                }
            }
        }
        bar.finish_and_clear();
        Ok(())
    }

    /// The rate rises to its peak, and then falls along a cosine to a tenth of the peak.
    fn learning_rate(&self, step_number: usize) -> f64 {
        let warm_up = ((step_number + 1) as f64 / WARM_UP_STEPS as f64).min(1.0);
        let progress = step_number as f64 / self.options.steps as f64;
        self.options.learning_rate * warm_up * (0.55 + 0.45 * (PI * progress).cos())
    }

    /// The batch depends only on the seed and the step's number, so that a resumed run sees the same batches.
    fn training_batch(&self, step_number: usize) -> Result<[NdArray; 2]> {
        let Options { batch, context, seed, .. } = *self.options;
        let mut generator = Xoshiro256PlusPlus::seed_from_u64(seed.rotate_left(32) ^ step_number as u64);
        let start_count = self.text.training.len() - context;
        let starts: Vec<usize> = (0..batch).map(|_| generator.random_range(0..start_count)).collect();
        text::batch(&self.text.training, &starts, context, &self.device)
    }

    /// The mean loss of sequences that are spread evenly over the validation text.
    fn validation_loss(&self, validation: &EvalStep) -> Result<f32> {
        let Options { batch, context, .. } = *self.options;
        let start_count = self.text.validation.len() - context;
        let sequence_count = VALIDATION_BATCHES * batch;
        let all_starts: Vec<usize> = (0..sequence_count).map(|row| row * start_count / sequence_count).collect();
        let mut total = 0.0;
        for starts in all_starts.chunks(batch) {
            let batch = text::batch(&self.text.validation, starts, context, &self.device)?;
            total += validation.run(&self.params, batch)?[0].item::<f32>()?;
        }
        Ok(total / VALIDATION_BATCHES as f32)
    }

    /// Writes on from the text's first character, drawing one character at a time.
    fn sample(&self, prediction: &EvalStep) -> Result<String> {
        let context = self.options.context;
        let mut generator = Xoshiro256PlusPlus::seed_from_u64(self.options.seed);
        let mut tokens = vec![self.text.training[0]];
        while tokens.len() < self.options.sample {
            // No token attends to a later one, so whatever pads a short prompt has no effect.
            let recent = &tokens[tokens.len().saturating_sub(context)..];
            let prompt = Array2::from_shape_fn((1, context), |(_, i)| recent.get(i).copied().unwrap_or(0));
            let probabilities = prediction.run(&self.params, [self.device.upload(&prompt)?])?[0].to_ndarray::<f32>()?;
            tokens.push(pick(probabilities.slice(s![0, recent.len() - 1, ..]), generator.random()));
        }
        Ok(tokens.iter().take(self.options.sample).map(|&token| self.text.alphabet[token as usize]).collect())
    }
}

/// The token at which the running sum of the `probabilities` passes `threshold`.
fn pick(probabilities: ArrayView1<'_, f32>, threshold: f32) -> i32 {
    let mut total = 0.0;
    for (token, probability) in probabilities.iter().enumerate() {
        total += probability;
        if total > threshold {
            return token as i32;
        }
    }
    // Rounding may leave the sum a little below 1.
    probabilities.len() as i32 - 1
}
