//! Finds a binary for each of a plan's kernels, and compiles only the kernels that no cached binary has.
//!
//! Starting a compiler takes as long as a small kernel does, so kernels are compiled many to a binary. The cache's index
//! has an entry for each kernel, under the kernel's key, which names a binary that has the kernel, and its symbol there.
//! That binary may have been compiled for any other program.

use std::collections::HashMap;
use std::env;

use serde::{Deserialize, Serialize};
use tenweft_abi::plan::{Kernel, Unit};
use tenweft_abi::{Plan, Result};

use crate::cache::{Entry, INDEX};
use crate::compile::{Binary, Compiler, compile_afresh, compile_all};

/// A plan's kernels, and the binaries that have them.
pub struct Linked {
    /// Each kernel's `unit` is a position in `binaries`, and its `symbol` is its name in that binary.
    pub kernels: Vec<Kernel>,
    pub binaries: Vec<Binary>,
}

/// An entry of the index.
#[derive(Serialize, Deserialize)]
struct Whereabouts {
    /// The binary's key in the cache.
    binary: String,
    symbol: String,
}

impl Linked {
    /// Takes what it can from the cache, and compiles the rest.
    pub(crate) fn new(compiler: &dyn Compiler, plan: &Plan) -> Result<Self> {
        let index = Index::new(compiler);
        let mut linked = Self { kernels: plan.kernels.clone(), binaries: Vec::new() };
        let missing = linked.find_cached(&index, compiler.extension());
        tracing::debug!(kernels = plan.kernels.len() - missing.len(), "found in the cache");
        if !missing.is_empty() {
            tracing::info!(kernels = missing.len(), "compiling");
            let units = linked.move_to_new_units(plan, &missing);
            linked.binaries.extend(compile_all(compiler, &units)?);
            index.add(&linked, &missing);
        }
        Ok(linked)
    }

    /// Compiles every kernel, and replaces what the cache has for them.
    pub(crate) fn afresh(compiler: &dyn Compiler, plan: &Plan) -> Result<Self> {
        let linked = Self { kernels: plan.kernels.clone(), binaries: compile_afresh(compiler, &plan.units)? };
        Index::new(compiler).add(&linked, &Vec::from_iter(0..plan.kernels.len()));
        Ok(linked)
    }

    /// Points each kernel that the cache has at its binary, and gives the positions of the other kernels.
    fn find_cached(&mut self, index: &Index, extension: &str) -> Vec<usize> {
        // For each binary that has been looked for: its position, or `None` if it is gone or damaged.
        let mut positions: HashMap<String, Option<usize>> = HashMap::new();
        let mut missing = Vec::new();
        for (number, kernel) in self.kernels.iter_mut().enumerate() {
            let Some(Whereabouts { binary, symbol }) = index.find(kernel) else {
                missing.push(number);
                continue;
            };
            let position = positions.entry(binary).or_insert_with_key(|key| {
                self.binaries.push(Binary::cached(key, extension)?);
                Some(self.binaries.len() - 1)
            });
            match *position {
                Some(position) => {
                    kernel.unit = position;
                    kernel.symbol = symbol;
                }
                None => missing.push(number),
            }
        }
        missing
    }

    /// The plan's units without the kernels that were found. The `missing` kernels are pointed at where the binaries of
    /// those units will be.
    fn move_to_new_units(&mut self, plan: &Plan, missing: &[usize]) -> Vec<Unit> {
        let mut units = Vec::new();
        for (position, unit) in plan.units.iter().enumerate() {
            let mut wanted = Vec::new();
            for &number in missing.iter().filter(|&&number| plan.kernels[number].unit == position) {
                self.kernels[number].unit = self.binaries.len() + units.len();
                wanted.push(&plan.kernels[number]);
            }
            if !wanted.is_empty() {
                let all: Vec<&Kernel> = plan.kernels.iter().filter(|kernel| kernel.unit == position).collect();
                units.push(part_of(unit, &all, wanted));
            }
        }
        units
    }
}

/// A unit with only the `wanted` ones of `all` its kernels.
fn part_of(unit: &Unit, all: &[&Kernel], mut wanted: Vec<&Kernel>) -> Unit {
    if wanted.len() == all.len() {
        return unit.clone();
    }
    // The types and routines that kernels call come before the first kernel.
    let support_end = all.iter().map(|kernel| kernel.span.start).min().unwrap_or(0);
    let mut source = unit.source[..support_end].to_owned();
    wanted.sort_by_key(|kernel| kernel.span.start);
    for kernel in wanted {
        source += &unit.source[kernel.span.clone()];
    }
    Unit { source, flags: unit.flags.clone() }
}

/// The entries of the index that are for one compiler.
struct Index {
    compiler: String,
}

impl Index {
    fn new(compiler: &dyn Compiler) -> Self {
        Self { compiler: format!("{} {} {}", env::consts::ARCH, compiler.extension(), compiler.identity()) }
    }

    fn entry(&self, kernel: &Kernel) -> Option<Entry> {
        let key = format!("{} {}", self.compiler, kernel.key.as_ref()?);
        Some(Entry::new(INDEX, key.as_bytes(), "kernel"))
    }

    fn find(&self, kernel: &Kernel) -> Option<Whereabouts> {
        serde_json::from_slice(&self.entry(kernel)?.read()?).ok()
    }

    /// Notes where these kernels are. If the cache cannot be written, they are compiled again the next time.
    fn add(&self, linked: &Linked, numbers: &[usize]) {
        for kernel in numbers.iter().map(|&number| &linked.kernels[number]) {
            let binary = &linked.binaries[kernel.unit];
            let whereabouts = Whereabouts { binary: binary.key.clone(), symbol: kernel.symbol.clone() };
            if binary.path.is_some()
                && let Some(entry) = self.entry(kernel)
                && let Ok(bytes) = serde_json::to_vec(&whereabouts)
            {
                entry.store(&bytes);
            }
        }
    }
}
