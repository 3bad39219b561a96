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
        let mut nodes_by_kernel: BTreeMap<StageId, Vec<String>> = BTreeMap::new();
        let mut outside_kernels = Vec::new();
        for id in self.ids_in_order() {
            match self.only_kernel_of(id) {
                Some(root) => nodes_by_kernel.entry(root).or_default().push(self.dot_node(id)),
                None => outside_kernels.push(self.dot_node(id)),
            }
            for input in &self[id].stage().inputs {
                let producer = self.id_of(self.redirected(self.leader(id), input));
                outside_kernels.push(format!("s{} -> s{};", producer.0, id.0));
            }
        }
        let mut statements = Vec::new();
        for (root, nodes) in nodes_by_kernel {
            let label = format!("label=\"kernel {}\";", self[root].name);
            statements.push(format!("subgraph cluster_{} {{\n    {label}\n    {}\n  }}", root.0, nodes.join("\n    ")));
        }
        statements.extend(outside_kernels);
        format!("digraph tenweft {{\n  {}\n}}\n", statements.join("\n  "))
    }

    fn dot_node(&self, id: StageId) -> String {
        let stage = &self[id];
        let style = match stage.placement {
            Placement::Inline => ", style=dashed",
            _ if stage.is_output => ", peripheries=2",
            _ => "",
        };
        let shape = if stage.stage().has_loops() { "box" } else { "ellipse" };
        let declaration = stage.tensor.declaration().replace(['"', '\\'], "_");
        format!("s{} [label=\"{}\\n{declaration}\", shape={shape}{style}];", id.0, stage.name)
    }

    /// The root of the kernel that computes a stage. `None` if no kernel does, or if the stage is inlined into several.
    fn only_kernel_of(&self, id: StageId) -> Option<StageId> {
        if !self[id].stage().has_loops() {
            return None;
        }
        if self[id].placement != Placement::Inline {
            return Some(self.root_of(id));
        }
        let roots: BTreeSet<StageId> = self.readers(id).into_iter().map(|reader| self.root_of(reader)).collect();
        if roots.len() == 1 { roots.first().copied() } else { None }
    }

    fn write_outline(&self, f: &mut fmt::Formatter<'_>, id: StageId, mut indent: usize) -> fmt::Result {
        let stage = &self[id];
        let names = list(self.members(id).map(|member| &self[member].name));
        write!(f, "{:indent$}compute {names}: {}", "", stage.tensor.declaration())?;
        match self.within(id) {
            Some(recurrence) if indent == 0 => {
                writeln!(f, " in each step of {}", self.tensor_name(self.owner(recurrence)))?
            }
            _ => writeln!(f)?,
        }
        if let Some(teams) = stage.teams {
            writeln!(f, "{:indent$}  {teams}", "")?;
        }
        for (position, &loop_id) in stage.nest.order.iter().enumerate() {
            let info = &stage.nest[loop_id];
            if position > 0 {
                let keyword = if info.reduces { "reduce" } else { "for" };
                let mode = if info.mode == Mode::Serial { String::new() } else { format!(" ({})", info.mode) };
                writeln!(f, "{:indent$}{keyword} {}{mode}", "", info.name)?;
            }
            indent += 2;
            for producer in self.attached_at(id, loop_id) {
                self.write_outline(f, producer, indent)?;
            }
            if let Some(accumulator) = stage.accumulator_at(loop_id) {
                writeln!(f, "{:indent$}gather in {}", "", accumulator.name)?;
            }
        }
        Ok(())
    }
}

/// An outline of each kernel's loops.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for id in self.ids_in_order() {
            if self[id].placement == Placement::Root && self[id].stage().has_loops() {
                self.write_outline(f, id, 0)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
