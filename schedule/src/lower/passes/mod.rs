//! The passes that rewrite one flat kernel, and the loop that runs them. `KERNEL_PASSES` in the parent module lists them.
//!
//! A pass sees only its kernel and the target, so kernels go through the passes in parallel.

pub(super) mod check_matrices;
pub(super) mod cpu;
pub(super) mod shared_memory;
pub(super) mod specialize;

use tenweft_abi::{Result, Target};

use super::ir::{Kernel, Maturity, assert_valid};
use crate::parallel;

pub(super) struct Pass {
    /// The name that `--after` takes.
    pub name: &'static str,
    pub on: Targets,
    /// An error means that the schedule does not suit the target.
    pub run: fn(&mut Kernel, &Target) -> Result<()>,
    /// What the verifier demands of the result.
    pub leaves: Maturity,
}

/// The targets whose kernels a pass runs on.
pub(super) enum Targets {
    All,
    Cpus,
    Gpus,
}

/// Takes each kernel through `passes`. If several kernels are refused, the error is that of the first.
pub(super) fn run(passes: &[Pass], kernels: &[Kernel], target: &Target) -> Result<Vec<Kernel>> {
    let results = parallel::map(kernels.len(), target, &|number| run_on(kernels[number].clone(), passes, target));
    results.into_iter().collect()
}

fn run_on(mut kernel: Kernel, passes: &[Pass], target: &Target) -> Result<Kernel> {
    for pass in passes {
        let applies = match pass.on {
            Targets::All => true,
            Targets::Cpus => !target.is_gpu(),
            Targets::Gpus => target.is_gpu(),
        };
        if applies {
            (pass.run)(&mut kernel, target)?;
            assert_valid(&kernel, pass.leaves, pass.name);
        }
    }
    Ok(kernel)
}
