//! Runs the tuner, with a progress bar.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use tenweft::Graph;
use tenweft::prelude::*;

use crate::inputs::Inputs;

/// Gives the line that says what was gained.
pub fn run(graph: &Graph, inputs: Inputs, device: &Device, trials: usize, time: Option<Duration>) -> Result<String> {
    let given = [graph.inputs(), graph.params()].concat();
    let arrays = given.iter().zip(inputs.into_arguments(&given, device)?);
    let tuning = arrays.fold(Tuning::new(), |tuning, (tensor, array)| tuning.array(tensor.name(), array));
    let style = ProgressStyle::with_template("{bar:30} {elapsed:>4} {msg}").expect("the template is well formed");
    let bar = ProgressBar::new(trials as u64).with_style(style);
    let shown = bar.clone();
    let tuning = tuning.trials(trials).time(time.unwrap_or(Duration::MAX)).on_trial(move |progress| {
        shown.set_position(progress.trials() as u64);
        shown.set_message(progress.to_string());
    });
    let outcome = tune(graph.inputs(), graph.outputs(), device, &tuning);
    bar.finish_and_clear();
    outcome?;
    Ok(if bar.message().is_empty() { "nothing was tried".to_owned() } else { bar.message() } + "\n")
}
