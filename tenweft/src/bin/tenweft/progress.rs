//! A progress bar for a long compile. It is drawn only on a terminal.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tenweft_runtime::{Progress, observe_compilers};

/// Work that ends sooner than this shows no bar.
const QUIET_TIME: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(200);

/// Runs `compile`, and shows how far it has come if it takes long.
pub fn while_compiling<T>(compile: impl FnOnce() -> T) -> T {
    let style = ProgressStyle::with_template("{bar:30} {elapsed:>4} {msg}").expect("the template is well formed");
    let bar =
        ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden()).with_style(style).with_message("scheduling");
    let observed_bar = bar.clone();
    observe_compilers(move |progress| match progress {
        Progress::Queued(units) => {
            observed_bar.set_length(observed_bar.length().unwrap_or(0) + units as u64);
            observed_bar.set_message("compiling kernels");
        }
        Progress::Finished => observed_bar.inc(1),
    });
    let painter = start_painter(bar);
    let result = compile();
    if let Some((is_done, thread)) = painter {
        drop(is_done);
        let _ = thread.join();
    }
    result
}

/// Draws the bar until the sender is dropped. Without a thread to spare, there is no bar.
fn start_painter(bar: ProgressBar) -> Option<(Sender<()>, JoinHandle<()>)> {
    let (sender, receiver) = mpsc::channel();
    let paint = move || {
        let is_busy_after = |time| receiver.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        if is_busy_after(QUIET_TIME) {
            bar.set_draw_target(ProgressDrawTarget::stderr());
            while is_busy_after(TICK) {
                bar.tick();
            }
            bar.finish_and_clear();
        }
    };
    Some((sender, thread::Builder::new().spawn(paint).ok()?))
}
