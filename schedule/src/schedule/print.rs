//! Schedules as outlines and as drawings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use tenweft_abi::list;

use super::{Mode, Placement, Schedule, StageId};

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Serial => f.write_str("serial"),
            Self::Unrolled => f.write_str("unrolled"),
            Self::Vectorized => f.write_str("vectorized"),
            Self::Parallel => f.write_str("parallel"),
            Self::Tensorized => f.write_str("tensorized"),
            Self::Bound(binding) => write!(f, "bound to {binding}"),
        }
    }
}

impl Schedule {
    /// The graph in Graphviz's language, with a box around the stages of each kernel. Inlined stages are dashed.
    pub fn dot(&self) -> String {
        let (mut kernels, mut lines) = (BTreeMap::<StageId, Vec<String>>::new(), Vec::new());
        for id in self.ids_in_order() {
            let stage = &self[id];
            let is_inline = stage.placement == Placement::Inline;
            let style = if is_inline {
                ", style=dashed"
            } else if stage.is_output {
                ", peripheries=2"
            } else {
                ""
            };
            let shape = if stage.stage().has_loops() { "box" } else { "ellipse" };
            let declaration = stage.tensor.declaration().replace(['"', '\\'], "_");
            let node = format!("s{} [label=\"{}\\n{declaration}\", shape={shape}{style}];", id.0, stage.name);
            // A stage that is inlined into several kernels is drawn outside them all.
            let homes: BTreeSet<StageId> =
                if is_inline { self.readers(id) } else { vec![id] }.into_iter().map(|it| self.root_of(it)).collect();
            match homes.first().filter(|_| homes.len() == 1 && stage.stage().has_loops()) {
                Some(&root) => kernels.entry(root).or_default().push(node),
                None => lines.push(node),
            }
            let producers =
                stage.stage().inputs.iter().map(|input| self.id_of(self.redirected(self.leader(id), input)));
            lines.extend(producers.map(|producer| format!("s{} -> s{};", producer.0, id.0)));
        }
        let boxes = kernels.into_iter().map(|(root, nodes)| {
            format!(
                "subgraph cluster_{} {{\n    label=\"kernel {}\";\n    {}\n  }}",
                root.0,
                self[root].name,
                nodes.join("\n    ")
            )
        });
        format!("digraph tenweft {{\n  {}\n}}\n", boxes.chain(lines).collect::<Vec<_>>().join("\n  "))
    }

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
            if let Some(accumulator) = stage.accumulator_at(own) {
                writeln!(f, "{:depth$}gather in {}", "", accumulator.name)?;
            }
        }
        Ok(())
    }
}

/// An outline of each kernel's loops.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut roots = self
            .ids_in_order()
            .into_iter()
            .filter(|&id| self[id].placement == Placement::Root && self[id].stage().has_loops());
        roots.try_for_each(|root| self.outline(f, root, 0))
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
