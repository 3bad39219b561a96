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
    run(&Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: &Options) -> Outcome<()> {
    let (world, device) = (Group::world()?, Device::open(&options.device)?);
    if !options.batch.get().is_multiple_of(world.size()) {
        Err(format!("a batch of {} does not divide among {} ranks", options.batch, world.size()))?;
    }
    let [training, test] = options.folder.as_deref().map_or_else(|| mnist::subset(&device), mnist::full)?;

    // The last batch of an epoch is smaller, so the size is left open.
    let images = te::placeholder("images", (te::var("batch"), 28, 28), DType::F32)?;
    let labels = te::placeholder("labels", te::var("batch"), DType::U8)?;
    let mut params = Params::new(&device, options.seed);
    let logits = options.model.logits(&mut params, &images)?;
    let loss = topi::mean(topi::softmax_cross_entropy(&logits, topi::one_hot(&labels, 10)?)?, .., false)?;
    let right = topi::sum(topi::equal(topi::argmax(&logits, 1, false)?, &labels)?, .., false)?;

    let mut step =
        TrainStep::data_parallel(&mut params, [&images, &labels], [&loss], options.model.optimizer(), &world)?;
    if let Some(path) = options.checkpoint.as_ref().filter(|path| path.exists()) {
        step.load(&mut params, path)?;
    }
    if options.time {
        let first: Vec<usize> = (0..training.count().min(options.batch.get())).collect();
        return time(&mut step, &mut params, &training.batch(share(&first, &world), &device)?, &device, &world);
    }
    train(&mut step, &mut params, &training, &device, &world, options)?;
    if world.rank() > 0 {
        return Ok(());
    }

    let classifier = params.compile([&images, &labels], [&right])?;
    let mut total = 0;
    for positions in Vec::from_iter(0..test.count()).chunks(1000) {
        total += classifier.run(test.batch(positions, &device)?)?[0].item::<i64>()?;
    }
    println!("test accuracy {:.3}", total as f64 / test.count() as f64);
    Ok(())
}

/// This rank's part of a batch. The parts must be equal.
fn share<'a>(positions: &'a [usize], world: &Group) -> &'a [usize] {
    let length = positions.len() / world.size();
    &positions[world.rank() * length..][..length]
}

fn train(
    step: &mut TrainStep,
    params: &mut Params,
    digits: &Digits,
    device: &Device,
    world: &Group,
    options: &Options,
) -> Outcome<()> {
    let (count, size) = (digits.count(), options.batch.get());
    let style = ProgressStyle::with_template("epoch {prefix} {wide_bar} {pos}/{len} {msg}")?;
    // A few digits may be left out, so that the last batch divides too.
    let count = count / world.size() * world.size();
    for epoch in step.steps()? / count.div_ceil(size).max(1)..options.epochs {
        // Seeded by the epoch, so that a resumed run sees the same order.
        let mut order = Vec::from_iter(0..count);
        order.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(options.seed.rotate_left(32) ^ epoch as u64));
        let bar = if world.rank() == 0 { ProgressBar::new(count as u64) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.clone()).with_prefix((epoch + 1).to_string());
        let mut total = 0.0;
        for positions in order.chunks(size) {
            let loss = step.run(params, digits.batch(share(positions, world), device)?)?[0].item::<f32>()?;
            total += loss * positions.len() as f32;
            bar.set_message(format!("loss {loss:.4}"));
            bar.inc(positions.len() as u64);
        }
        bar.finish_and_clear();
        if world.rank() == 0 {
            println!("epoch {}: loss {:.4} in {:.2?}", epoch + 1, total / count as f32, bar.elapsed());
        }
        if let Some(path) = &options.checkpoint {
            step.save(params, path)?;
        }
    }
    Ok(())
}

fn time(
    step: &mut TrainStep,
    params: &mut Params,
    batch: &[NdArray; 2],
    device: &Device,
    world: &Group,
) -> Outcome<()> {
    let mut lines = Vec::new();
    for _ in 0..3 {
        lines.push(format!("loss {}", step.run(params, batch)?[0].item::<f32>()?));
    }
    // A number, and not a time, since all ranks must take as many steps.
    let mut times = (0..200).map(|_| device.time(|| step.run(params, batch).map(drop))).collect::<Result<Vec<_>>>()?;
    times.sort();
    if world.rank() == 0 {
        println!("{}\nmicroseconds {}", lines.join("\n"), times[times.len() / 2].as_micros());
    }
    Ok(())
}
