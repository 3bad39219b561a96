//! Where a call's time goes.

use std::fmt;
use std::time::Duration;

use tenweft_abi::Plan;
use tenweft_abi::plan::Formula;

/// The longest name that is printed whole.
const NAME_WIDTH: usize = 40;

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
    pub(crate) fn new(plan: &Plan, sizes: &[i64], calls: &[Vec<Duration>]) -> Self {
        let row = |name: &String| Row { name: name.clone(), ..Row::default() };
        let mut rows: Vec<Row> = plan.kernels.iter().map(|kernel| row(&kernel.name)).collect();
        let value = |formula: &Formula| formula.evaluate(sizes).map_or(f64::NAN, |value| value as f64);
        for (position, launch) in plan.call.launches.iter().enumerate() {
            let mut times: Vec<Duration> = calls.iter().map(|call| call[position]).collect();
            let row = &mut rows[launch.kernel];
            row.launches += 1;
            row.seconds += times.select_nth_unstable(calls.len() / 2).1.as_secs_f64();
            row.operations += value(&launch.operations);
            row.bytes += value(&launch.bytes);
        }
        rows.retain(|row| row.launches > 0);
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Self(rows)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: f64 = self.0.iter().map(|row| row.seconds).sum();
        writeln!(f, "{:NAME_WIDTH$} launches           µs   share   GFLOP/s      GB/s", "kernel")?;
        for Row { name, launches, seconds, operations, bytes } in &self.0 {
            let rate = |amount: &f64| amount / seconds.max(1e-9) / 1e9;
            let (time, share) = (seconds * 1e6, 100.0 * seconds / total.max(1e-9));
            write!(f, "{name:NAME_WIDTH$.NAME_WIDTH$} {launches:8} {time:12.2} {share:6.1}%")?;
            writeln!(f, " {:9.1} {:9.1}", rate(operations), rate(bytes))?;
        }
        Ok(())
    }
}
