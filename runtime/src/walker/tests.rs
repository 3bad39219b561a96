//! Walks small phases with a launcher that runs nothing.

use std::sync::{Arc, Mutex};

use tenweft_abi::plan::{Argument, Assertion, Failures, Formula, Kernel, Loop, Stride};

use super::*;
use crate::device::{Batch, SizedLaunch};

/// Describes each batch, and runs nothing.
struct Recorder(Arc<Mutex<Vec<String>>>);

impl Launcher for Recorder {
    fn scratch_bytes(&self, launch: &SizedLaunch) -> usize {
        launch.tasks * launch.task_bytes
    }

    unsafe fn run(&mut self, batch: &Batch<'_>) -> Result<()> {
        let launches = batch.launches.iter().map(|launch| {
            let argument = launch.arguments.start;
            let offset = batch.addresses[argument] - batch.buffer(argument);
            format!("#{} x{} +{offset}", launch.position, launch.tasks)
        });
        self.0.lock().unwrap().push(tenweft_abi::list(launches));
        Ok(())
    }
}

fn kernel(tasks: Formula) -> Kernel {
    Kernel {
        name: "k".into(),
        symbol: "k".into(),
        unit: 0,
        tasks,
        scratch: Formula::Constant(10),
        threads: [1; 3],
        sizes: Vec::new(),
        span: 0..0,
        key: None,
        bindings: Vec::new(),
    }
}

fn launch(kernel: usize, sized_offset: Option<Formula>, assertion: Option<Assertion>) -> Launch {
    let arguments = vec![Argument { storage: Storage::Temporary(0), offset: 0, sized_offset, strides: Vec::new() }];
    Launch { kernel, arguments, assertion, operations: Formula::Constant(0), bytes: Formula::Constant(0) }
}

/// The outcome and the batches of three launches: an assertion that finds `code`, `size` tasks, and an offset of `size`.
fn walk(size: i64, code: i64, is_timed: bool) -> (Result<usize>, Vec<String>) {
    let kernels = [kernel(Formula::Constant(1)), kernel(Formula::Size(0))];
    let assertion = Assertion::Code { argument: 0, failures: Failures(vec!["the index is".into()]) };
    let launches =
        vec![launch(0, None, Some(assertion)), launch(1, None, None), launch(0, Some(Formula::Size(0)), None)];
    let phase = Phase { launches, ..Phase::default() };
    let route = Route { kernels: &kernels, phase: &phase, launches: 0..3, sizes: &[size] };
    let buffers = Buffers { locate: &|_| std::ptr::from_ref(&code).expose_provenance(), scratch: 0 };
    let mut times = [Timing::default(); 3];
    let times = if is_timed { Some(&mut times[..]) } else { None };

    let batches = Arc::new(Mutex::new(Vec::new()));
    let mut walker = Walker::new(Box::new(Recorder(batches.clone())), Location::Host);
    let outcome = walker.lay_out(&route).and_then(|scratch_bytes| {
        // SAFETY: the recorder touches no memory, and the assertion reads `code`.
        unsafe { walker.walk(&route, &buffers, &mut Agenda::empty(), times) }?;
        Ok(scratch_bytes)
    });
    (outcome, batches.lock().unwrap().clone())
}

#[test]
fn launches_go_in_one_batch_with_their_formulas_evaluated() {
    let (scratch_bytes, batches) = walk(8, Failures::NONE, false);
    assert_eq!(scratch_bytes.unwrap(), 80);
    assert_eq!(batches, ["#0 x1 +0, #1 x8 +0, #2 x1 +8"]);
}

#[test]
fn a_launch_without_tasks_is_left_out() {
    assert_eq!(walk(0, Failures::NONE, false).1, ["#0 x1 +0, #2 x1 +0"]);
}

#[test]
fn timed_launches_go_one_by_one() {
    assert_eq!(walk(8, Failures::NONE, true).1, ["#0 x1 +0", "#1 x8 +0", "#2 x1 +8"]);
}

#[test]
fn an_assertion_is_read_after_its_whole_batch() {
    let (outcome, batches) = walk(8, 70, false);
    assert_eq!(outcome.unwrap_err().to_string(), "the index is 70");
    assert_eq!(batches, ["#0 x1 +0, #1 x8 +0, #2 x1 +8"]);
}

#[test]
fn too_many_tasks_are_refused_before_any_launch() {
    let (outcome, batches) = walk(1 << 31, Failures::NONE, false);
    assert!(outcome.unwrap_err().to_string().contains("k needs 2147483648 blocks"));
    assert!(batches.is_empty());
}

/// The batches of a loop of `steps` around one launch, whose argument moves by 8 bytes in each step.
fn walk_loop(steps: i64) -> Vec<String> {
    let kernels = [kernel(Formula::Constant(1))];
    let mut launches = vec![launch(0, None, None); 3];
    launches[1].arguments[0].strides.push(Stride { of_loop: 0, bytes: Formula::Constant(8) });
    let repeated = Loop {
        launches: 1..2,
        steps: Formula::Size(0),
        swaps: Vec::new(),
        running: None,
        has_independent_tasks: false,
    };
    let phase = Phase { launches, loops: vec![repeated], slots: vec![Formula::Constant(0)], ..Phase::default() };
    let route = Route { kernels: &kernels, phase: &phase, launches: 0..3, sizes: &[steps] };
    let batches = Arc::new(Mutex::new(Vec::new()));
    let mut walker = Walker::new(Box::new(Recorder(batches.clone())), Location::Host);
    walker.lay_out(&route).unwrap();
    // SAFETY: the recorder touches no memory.
    unsafe { walker.walk(&route, &Buffers { locate: &|_| 64, scratch: 0 }, &mut Agenda::empty(), None) }.unwrap();
    batches.lock().unwrap().clone()
}

#[test]
fn the_steps_of_a_loop_share_a_batch_with_what_is_around_them() {
    assert_eq!(walk_loop(0), ["#0 x1 +0, #2 x1 +0"]);
    assert_eq!(walk_loop(3), ["#0 x1 +0, #1 x1 +0, #1 x1 +8, #1 x1 +16, #2 x1 +0"]);
}

#[test]
fn a_long_loop_is_cut_into_batches() {
    assert_eq!(walk_loop(2 * MAX_QUEUED_LAUNCHES as i64).len(), 3);
}
