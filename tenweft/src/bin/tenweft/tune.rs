//! Runs the tuner, with a progress bar.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tenweft::Graph;
use tenweft::prelude::*;

use crate::inputs::Inputs;

/// Gives the line that says what was gained.
pub fn run(
    graph: &Graph,
    mut inputs: Inputs,
    device: &Device,
    trials: usize,
    time: Option<Duration>,
) -> Result<String> {
    let given = [graph.inputs(), graph.params()].concat();
    let mut tuning = Tuning::new();
    for (name, array) in inputs.take(&given)? {
        tuning = tuning.array(name, array.held_on(device)?);
    }
    let style = ProgressStyle::with_template("{bar:30} {elapsed:>4} {msg}").expect("the template is well formed");
    let bar = ProgressBar::new(trials as u64).with_style(style);
    let (start, tried) = (Instant::now(), Arc::new(AtomicUsize::new(0)));
    let (shown, counted) = (bar.clone(), tried.clone());
    let tuning = tuning.trials(trials).time(time.unwrap_or(Duration::MAX)).on_trial(move |progress| {
        counted.store(progress.trials(), Relaxed);
        shown.set_position(progress.trials() as u64);
        shown.set_message(progress.to_string());
    });
    let outcome = tune(graph.inputs(), graph.outputs(), device, &tuning);
    bar.finish_and_clear();
    outcome?;
    let ending = match tried.load(Relaxed) {
        count if count == trials => "",
        _ if time.is_some_and(|time| start.elapsed() >= time) => ": the time is up",
        _ => ": no option is left",
    };
    Ok(if bar.message().is_empty() { "nothing was tried".to_owned() } else { bar.message() } + ending + "\n")
}
