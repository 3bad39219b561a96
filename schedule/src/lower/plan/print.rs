//! A phase as text, with a line for each launch: `call: kernel 0(input(0)+64, temporary(1))`.

use std::fmt;

use tenweft_abi::list;
use tenweft_abi::plan::{Argument, Phase};

pub(crate) fn print_phase(f: &mut fmt::Formatter<'_>, name: &str, phase: &Phase) -> fmt::Result {
    let mut exchanges = phase.exchanges.iter().peekable();
    for position in 0..=phase.launches.len() {
        while let Some(exchange) = exchanges.next_if(|exchange| exchange.position == position) {
            writeln!(f, "{name}: {}({})", exchange.collective, list(exchange.arguments.iter().map(argument)))?;
        }
        let mut indent = 0;
        for repeated in phase.loops.iter().filter(|repeated| repeated.launches.contains(&position)) {
            if repeated.launches.start == position {
                let manner = if repeated.has_independent_tasks { ", each task by itself" } else { "" };
                writeln!(f, "{name}: {:indent$}in each step{manner}:", "")?;
            }
            indent += 2;
        }
        if let Some(launch) = phase.launches.get(position) {
            writeln!(
                f,
                "{name}: {:indent$}kernel {}({})",
                "",
                launch.kernel,
                list(launch.arguments.iter().map(argument))
            )?;
        }
        if phase.measurements.iter().any(|measurement| measurement.launch == position) {
            writeln!(f, "{name}: read a size")?;
        }
    }
    Ok(())
}

/// An offset that depends on run-time sizes shows as `+sizes`, and one that moves with a loop as `+steps`.
fn argument(argument: &Argument) -> String {
    let mut text = format!("{:?}", argument.storage).to_lowercase();
    if argument.offset != 0 {
        text += &format!("{:+}", argument.offset);
    }
    if argument.sized_offset.is_some() {
        text += "+sizes";
    }
    if !argument.strides.is_empty() {
        text += "+steps";
    }
    text
}
