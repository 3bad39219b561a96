//! Tests programs on several ranks. Each test runs itself again under `mpiexec`.
//! Without the feature `mpi`, a test runs as one rank.

mod collectives;
mod failures;
mod sharding;
mod training;
mod transformer;

use std::process::{Command, Output};

use tenweft::dist::Group;
use tenweft::prelude::*;
use tenweft_tests::{is_required, report, scaled_difference};

const IS_RANK: &str = "TENWEFT_TEST_IS_RANK";

/// Runs the test `ranks::{name}` on so many ranks. The run fails if the ranks hang.
fn launch(name: &str, ranks: usize, variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new("timeout");
    command.args(["600", "mpiexec", "-n", &ranks.to_string()]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("ranks::{name}"), "--nocapture"]).env(IS_RANK, "1").env("RAYON_NUM_THREADS", "1");
    let output = command.envs(variables.iter().copied()).output().unwrap();
    assert_ne!(output.status.code(), Some(124), "{name} hangs on {ranks} ranks");
    output
}

fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

/// The world, if this process is a rank.
fn as_rank() -> Option<Group> {
    std::env::var_os(IS_RANK).map(|_| Group::world().unwrap())
}

fn has_mpi(name: &str) -> bool {
    if !cfg!(feature = "mpi") {
        assert!(!is_required("mpi"), "MPI is required, and the feature is off");
        report(&format!("{name}: skipped on several ranks, without the feature `mpi`"));
    }
    cfg!(feature = "mpi")
}

fn assert_passes(name: &str, ranks: usize, variables: &[(&str, &str)]) {
    let output = launch(name, ranks, variables);
    let passed = printed(&output).matches("1 passed").count();
    assert!(output.status.success() && passed == ranks, "on {ranks} ranks:\n{}", printed(&output));
}

/// Runs `body` on 2 ranks and on 4.
fn on_ranks(name: &str, body: impl FnOnce(&Group) -> Result<()>) {
    match as_rank() {
        Some(world) => body(&world).unwrap(),
        None if has_mpi(name) => {
            for ranks in [2, 4] {
                assert_passes(name, ranks, &[]);
            }
        }
        None => body(&Group::world().unwrap()).unwrap(),
    }
}

fn reference() -> Device {
    Device::open("reference").unwrap()
}

/// Computes the `outputs` on a device. Each input's array may be on any device.
fn run(inputs: &[(Tensor, NdArray)], outputs: &[Tensor], device: &Device) -> Result<Vec<NdArray>> {
    let arrays = inputs.iter().map(|(_, array)| array.to_device(device)).collect::<Result<Vec<_>>>()?;
    compile(inputs.iter().map(|(tensor, _)| tensor), outputs, device)?.run(arrays)
}

#[track_caller]
fn assert_all_close(got: &[NdArray], want: &[NdArray], what: &str) {
    assert_eq!(got.len(), want.len());
    for (position, (got, want)) in got.iter().zip(want).enumerate() {
        let tolerance = if got.dtype().bytes() == 2 { 1e-2 } else { 1e-4 };
        assert_eq!(scaled_difference(got, want, tolerance), None, "result {position} of {what}");
    }
}
