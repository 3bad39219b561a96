//! Where a call's time goes.

use std::fmt;
use std::time::Duration;

use tenweft_abi::Plan;
use tenweft_abi::plan::Formula;

use crate::walker::Timing;

/// The bounds on the width of the column of names. The nodes of a model have long names, which differ at their ends.
const MIN_NAME_WIDTH: usize = 40;
const MAX_NAME_WIDTH: usize = 72;
/// A shorter time counts as this much, so that nothing is divided by 0.
const LEAST_SECONDS: f64 = 1e-9;

/// The time of each kernel in a call. It prints as a table, slowest first.
#[derive(Clone, Debug)]
pub struct Profile(Vec<Row>);

/// All launches of one kernel.
#[derive(Clone, Debug, Default)]
struct Row {
    name: String,
    launches: usize,
    seconds: f64,
    operations: f64,
    bytes: f64,
}

impl Profile {
    /// `calls` has, for each of one or more calls, the time of each launch. A launch's median counts.
    pub(super) fn new(plan: &Plan, sizes: &[i64], calls: &[Vec<Timing>]) -> Self {
        let mut rows: Vec<Row> =
            plan.kernels.iter().map(|kernel| Row { name: kernel.name.clone(), ..Row::default() }).collect();
        for (position, launch) in plan.call.launches.iter().enumerate() {
            let row = &mut rows[launch.kernel];
            let runs = calls[0][position].runs;
            row.launches += runs;
            row.seconds += median(calls.iter().map(|times| times[position].time).collect()).as_secs_f64();
            row.operations += amount(&launch.operations, sizes) * runs as f64;
            row.bytes += amount(&launch.bytes, sizes) * runs as f64;
        }
        rows.retain(|row| row.launches > 0);
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Self(rows)
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    let middle = times.len() / 2;
    let (_, median, _) = times.select_nth_unstable(middle);
    *median
}

/// NaN if the formula overflows.
fn amount(formula: &Formula, sizes: &[i64]) -> f64 {
    formula.evaluate(sizes).map_or(f64::NAN, |value| value as f64)
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: f64 = self.0.iter().map(|row| row.seconds).sum();
        let longest = self.0.iter().map(|row| row.name.chars().count()).max().unwrap_or(0);
        let width = longest.clamp(MIN_NAME_WIDTH, MAX_NAME_WIDTH);
        writeln!(f, "{:width$} launches           µs   share   GFLOP/s      GB/s", "kernel")?;
        for Row { name, launches, seconds, operations, bytes } in &self.0 {
            let microseconds = seconds * 1e6;
            let percent = 100.0 * seconds / total.max(LEAST_SECONDS);
            let gigaflops = operations / seconds.max(LEAST_SECONDS) / 1e9;
            let gigabytes = bytes / seconds.max(LEAST_SECONDS) / 1e9;
            write!(f, "{name:width$.width$} {launches:8} {microseconds:12.2} {percent:6.1}%")?;
            writeln!(f, " {gigaflops:9.1} {gigabytes:9.1}")?;
        }
        Ok(())
    }
}
