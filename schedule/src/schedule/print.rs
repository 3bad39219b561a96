//! Schedules and traces as text.

use std::fmt;

use tenweft_abi::list;

use super::{Mode, Placement, Schedule, StageId};

/// The primitives that made a schedule. It prints one a line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub(super) steps: Vec<String>,
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps.iter().try_for_each(|step| writeln!(f, "{step}"))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Serial => "serial",
            Self::Unrolled => "unrolled",
            Self::Vectorized => "vectorized",
            Self::Parallel => "parallel",
        })
    }
}

impl Schedule {
    fn outline(&self, f: &mut fmt::Formatter<'_>, id: StageId, mut depth: usize) -> fmt::Result {
        let stage = &self[id];
        let names = list(self.members(id).map(|member| &self[member].name));
        writeln!(f, "{:depth$}compute {names}: {}", "", stage.tensor.declaration())?;
        for (position, &own) in stage.nest.order.iter().enumerate() {
            let info = &stage.nest[own];
            if position > 0 {
                let mode = if info.mode == Mode::Serial { String::new() } else { format!(" ({})", info.mode) };
                writeln!(f, "{:depth$}{} {}{mode}", "", if info.reduces { "reduce" } else { "for" }, info.name)?;
            }
            depth += 2;
            self.attached_at(id, own).into_iter().try_for_each(|producer| self.outline(f, producer, depth))?;
            if stage.accumulators.contains(&own) {
                writeln!(f, "{:depth$}gather {names} locally", "")?;
            }
        }
        Ok(())
    }
}

/// An outline of each kernel's loops.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut roots = self.ids().filter(|&id| self[id].placement == Placement::Root && !self[id].stage().is_given());
        roots.try_for_each(|root| self.outline(f, root, 0))
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
