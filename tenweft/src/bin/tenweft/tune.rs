//! `tenweft tune`, which runs the tuner with a progress bar.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tenweft::prelude::*;

use crate::arguments::Job;

/// Tunes the job's program, and gives a line that says what was gained.
pub fn run(job: &Job, trials: usize, time_limit: Option<Duration>) -> Result<String> {
    let (graph, mut inputs) = job.read()?;
    let device = job.device()?;
    let mut tuning = Tuning::new().trials(trials).time(time_limit.unwrap_or(Duration::MAX));
    let arguments = [graph.inputs(), graph.params()].concat();
    for (name, array) in inputs.take(&arguments)? {
        tuning = tuning.array(name, array.held_on(&device)?);
    }

    let style = ProgressStyle::with_template("{bar:30} {elapsed:>4} {msg}").expect("the template is well formed");
    let bar = ProgressBar::new(trials as u64).with_style(style);
    let observed_bar = bar.clone();
    tuning = tuning.on_trial(move |progress| {
        observed_bar.set_position(progress.trials() as u64);
        observed_bar.set_message(progress.to_string());
    });

    let start = Instant::now();
    let outcome = tune(graph.inputs(), graph.outputs(), &device, &tuning);
    // Finishing the bar moves it to the end, so the position is read first.
    let trials_made = bar.position();
    bar.finish_and_clear();
    outcome?;

    let summary = if trials_made == 0 { "nothing was tried".to_owned() } else { bar.message() };
    let ending = if trials_made == trials as u64 {
        ""
    } else if time_limit.is_some_and(|limit| start.elapsed() >= limit) {
        ": the time is up"
    } else {
        ": no option is left"
    };
    Ok(format!("{summary}{ending}\n"))
}
