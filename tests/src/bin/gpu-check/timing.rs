//! Times calls on the GPU, beside a rival's if there is one.

use std::time::Duration;

use tenweft::prelude::*;

/// The sides of a comparison take turns for this many rounds, and each side keeps its best round.
const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_millis(20);
/// This many calls warm a side up, and as many again estimate how many calls fill a round.
const TRIAL_CALLS: usize = 3;

/// Runs the given number of calls, and gives the time that they take on the GPU.
pub type Timer<'a> = Box<dyn FnMut(usize) -> Result<Duration> + 'a>;

/// The other side of a comparison.
pub struct Rival<'a> {
    pub timer: Timer<'a>,
    /// The operations or bytes of one call.
    pub work: usize,
    /// The name for a rate of 10^12 of those in a second.
    pub unit: &'static str,
}

/// A timer for calls of `module`, which keep their arrays.
pub fn timer_of<'a>(
    device: &'a Device,
    module: &'a Module,
    inputs: &'a [NdArray],
    outputs: &'a mut [NdArray],
) -> Timer<'a> {
    Box::new(move |calls| {
        device.time(|| {
            for _ in 0..calls {
                module.run_into(inputs, outputs)?;
            }
            Ok(())
        })
    })
}

/// Warms a timer up, and gives the number of its calls that fill a round.
fn calls_per_round(timer: &mut Timer<'_>) -> Result<usize> {
    timer(TRIAL_CALLS)?;
    let call_time = timer(TRIAL_CALLS)? / TRIAL_CALLS as u32;
    Ok(ROUND_TIME.div_duration_f64(call_time).ceil() as usize)
}

/// Gives the microseconds of one call for each timer.
pub fn race(mut timers: Vec<Timer<'_>>) -> Result<Vec<f64>> {
    let calls = timers.iter_mut().map(calls_per_round).collect::<Result<Vec<_>>>()?;
    let mut best = vec![f64::INFINITY; timers.len()];
    for _ in 0..ROUNDS {
        for (side, timer) in timers.iter_mut().enumerate() {
            let microseconds = timer(calls[side])?.as_secs_f64() * 1e6 / calls[side] as f64;
            best[side] = best[side].min(microseconds);
        }
    }
    Ok(best)
}

/// Times tenweft beside its rival, and gives the figures of a row of the table.
pub fn beside(tenweft_timer: Timer<'_>, rival: Rival<'_>) -> Result<String> {
    let times = race(vec![tenweft_timer, rival.timer])?;
    let tenweft_time = times[0];
    let rival_time = times[1];
    let ratio = rival_time / tenweft_time;
    let rate = rival.work as f64 / tenweft_time / 1e6;
    Ok(format!("{tenweft_time:9.1} {rival_time:9.1} {ratio:6.2} {rate:8.2} {}", rival.unit))
}
