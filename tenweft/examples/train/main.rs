//! Trains a classifier of handwritten digits. Under `mpiexec`, with the feature `mpi`, the ranks share each batch.

mod mnist;
mod models;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use tenweft::dist::Group;
use tenweft::nn::{Params, TrainStep};
use tenweft::prelude::*;

use crate::mnist::Digits;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// The number of test digits in one call of the classifier.
const TEST_BATCH: usize = 1000;
/// The steps whose losses `--time` prints.
const SHOWN_STEPS: usize = 3;
/// The steps that `--time` measures. The limit is a count and not a time, since all ranks must take as many steps.
const TIMED_STEPS: usize = 200;

/// Trains a classifier of handwritten digits
#[derive(Parser)]
#[command(name = "train")]
struct Options {
    model: models::Model,
    /// A folder with MNIST's four idx files, plain or .gz [default: the repository's 5,000 digits]
    folder: Option<PathBuf>,
    /// The passes over the data, with those of the checkpoint
    #[arg(long, default_value_t = 10)]
    epochs: usize,
    /// The digits in a step, on all ranks together
    #[arg(long, default_value = "64")]
    batch: NonZeroUsize,
    /// Decides the initial weights and the order of the digits
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// cpu, cuda, or another that `tenweft devices` lists
    #[arg(long, default_value = "cpu")]
    device: String,
    /// A .safetensors file to resume from if it exists, and to save to after each epoch
    #[arg(long)]
    checkpoint: Option<PathBuf>,
    /// Only repeats the first batch, and prints its first losses and the median time of a step
    #[arg(long)]
    time: bool,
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
    let world = Group::world()?;
    let device = Device::open(&options.device)?;
    if !options.batch.get().is_multiple_of(world.size()) {
        return Err(format!("a batch of {} does not divide among {} ranks", options.batch, world.size()).into());
    }
    let data = match &options.folder {
        Some(folder) => mnist::full(folder)?,
        None => mnist::subset(&device)?,
    };

    // The last batch of an epoch is smaller, so the batch size is a run-time size.
    let images = te::placeholder("images", (te::var("batch"), 28, 28), DType::F32)?;
    let labels = te::placeholder("labels", te::var("batch"), DType::U8)?;
    let mut params = Params::new(&device, options.seed);
    let logits = options.model.logits(&mut params, &images)?;
    let losses = topi::softmax_cross_entropy(&logits, topi::one_hot(&labels, 10)?)?;
    let loss = topi::mean(losses, .., false)?;
    let is_right = topi::equal(topi::argmax(&logits, 1, false)?, &labels)?;
    let right_count = topi::sum(is_right, .., false)?;

    let optimizer = options.model.optimizer();
    let mut step = TrainStep::data_parallel(&mut params, [&images, &labels], [&loss], optimizer, &world)?;
    if let Some(path) = &options.checkpoint
        && path.exists()
    {
        step.load(&mut params, path)?;
    }

    let mut trainer = Trainer { step, params, digits: &data.training, device: &device, world: &world, options };
    if options.time {
        return trainer.time_steps();
    }
    trainer.train()?;
    if world.rank() == 0 {
        let classifier = trainer.params.compile([&images, &labels], [&right_count])?;
        println!("test accuracy {:.3}", accuracy(&classifier, &data.test, &device)?);
    }
    Ok(())
}

/// The fraction of the digits that are classified correctly. `classifier` counts those of one batch.
fn accuracy(classifier: &Module, digits: &Digits, device: &Device) -> Result<f64> {
    let all_positions: Vec<usize> = (0..digits.count()).collect();
    let mut right_count = 0;
    for positions in all_positions.chunks(TEST_BATCH) {
        let outputs = classifier.run(digits.batch(positions, device)?)?;
        right_count += outputs[0].item::<i64>()?;
    }
    Ok(right_count as f64 / digits.count() as f64)
}

struct Trainer<'a> {
    step: TrainStep,
    params: Params,
    digits: &'a Digits,
    device: &'a Device,
    world: &'a Group,
    options: &'a Options,
}

impl Trainer<'_> {
    /// Trains for the epochs that a checkpoint has not covered yet.
    fn train(&mut self) -> Outcome<()> {
        // A few digits may be left out, so that the last batch divides among the ranks too.
        let digit_count = self.digits.count() / self.world.size() * self.world.size();
        let steps_per_epoch = digit_count.div_ceil(self.options.batch.get()).max(1);
        let first_epoch = self.step.steps()? / steps_per_epoch;
        for epoch in first_epoch..self.options.epochs {
            self.train_epoch(epoch, digit_count)?;
            if let Some(path) = &self.options.checkpoint {
                self.step.save(&self.params, path)?;
            }
        }
        Ok(())
    }

    fn train_epoch(&mut self, epoch: usize, digit_count: usize) -> Outcome<()> {
        // The order depends only on the seed and the epoch, so that a resumed run sees the same order.
        let seed = self.options.seed.rotate_left(32) ^ epoch as u64;
        let mut order: Vec<usize> = (0..digit_count).collect();
        order.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(seed));

        let bar = if self.world.rank() == 0 { ProgressBar::new(digit_count as u64) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("epoch {prefix} {wide_bar} {pos}/{len} {msg}")?;
        let bar = bar.with_style(style).with_prefix((epoch + 1).to_string());
        let mut total_loss = 0.0;
        for positions in order.chunks(self.options.batch.get()) {
            let batch = self.share_of_batch(positions)?;
            let outputs = self.step.run(&mut self.params, batch)?;
            let loss = outputs[0].item::<f32>()?;
            total_loss += loss * positions.len() as f32;
            bar.set_message(format!("loss {loss:.4}"));
            bar.inc(positions.len() as u64);
        }
        bar.finish_and_clear();
        if self.world.rank() == 0 {
            println!("epoch {}: loss {:.4} in {:.2?}", epoch + 1, total_loss / digit_count as f32, bar.elapsed());
        }
        Ok(())
    }

    /// Repeats the first batch, and prints the first losses and the median time of a step.
    fn time_steps(&mut self) -> Outcome<()> {
        let batch_size = self.options.batch.get().min(self.digits.count());
        let positions: Vec<usize> = (0..batch_size).collect();
        let batch = self.share_of_batch(&positions)?;

        let mut losses = Vec::new();
        for _ in 0..SHOWN_STEPS {
            let outputs = self.step.run(&mut self.params, &batch)?;
            losses.push(outputs[0].item::<f32>()?);
        }
        let mut times = Vec::new();
        for _ in 0..TIMED_STEPS {
            let time = self.device.time(|| {
                self.step.run(&mut self.params, &batch)?;
                Ok(())
            })?;
            times.push(time);
        }
        times.sort();

        if self.world.rank() == 0 {
            for loss in losses {
                println!("loss {loss}");
            }
            println!("microseconds {}", times[times.len() / 2].as_micros());
        }
        Ok(())
    }

    /// This rank's images and labels, of the batch with these `positions`. All ranks get equal shares.
    fn share_of_batch(&self, positions: &[usize]) -> Result<[NdArray; 2]> {
        let share = positions.len() / self.world.size();
        let start = self.world.rank() * share;
        self.digits.batch(&positions[start..start + share], self.device)
    }
}
