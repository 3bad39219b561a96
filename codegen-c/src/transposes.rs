//! Prints a run of a CPU's vector blocks. Four accesses whose lanes lie apart, but which lie side by side in each lane,
//! become one transpose in registers.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use tenweft_schedule::ir::{Access, Block, BufferId};
use tenweft_te::ir::{Index, Int, Kind};

use crate::block::Held;
use crate::kernel::Printer;
use crate::mask::Mask;
use crate::types::Type;

/// The accesses in a transpose: the elements in 128 bits.
const COLUMNS: usize = 4;

/// What the accesses of a transpose have in common.
#[derive(PartialEq, Eq, Hash)]
struct Rows {
    buffer: BufferId,
    is_store: bool,
    lanes: usize,
    /// The offset of lane 0, without its constant.
    start: Index,
    stride: Index,
    mask: Mask,
}

/// For each constant in an offset, the accesses that have it, each with the number of its block.
type Columns<'a> = BTreeMap<Int, Vec<(usize, &'a Access)>>;

impl Printer<'_> {
    pub fn blocks(&mut self, run: &[&Block]) {
        let mut held: Vec<Vec<Held>> = run.iter().map(|_| Vec::new()).collect();
        // What is printed before each block, and after the last.
        let mut lines = vec![Vec::new(); run.len() + 1];
        for (rows, columns) in self.strided(run) {
            let own = Type::stored(self.kernel.buffers[rows.buffer.0].dtype, Some(rows.lanes));
            let mut variables: BTreeMap<Int, String> = BTreeMap::new();
            for first in first_columns(&columns) {
                let members = || (first..).take(COLUMNS);
                let blocks = members().flat_map(|column| &columns[&column]).map(|(block, _)| *block);
                let before = blocks.min().unwrap_or(0);
                let names: Vec<String> = members()
                    .map(|column| match variables.get(&column).filter(|_| rows.is_store) {
                        Some(name) => name.clone(),
                        None => {
                            let name = self.temporary();
                            lines[before].push(format!("{own} {name};"));
                            variables.entry(column).or_insert_with(|| name.clone());
                            name
                        }
                    })
                    .collect();
                let [start, stride, from, to] =
                    [&(&rows.start + first), &rows.stride, &rows.mask.first, &rows.mask.end].map(|it| self.index(it));
                let arguments = format!("{}, {start}, {stride}, {from}, {to}", self.buffers[rows.buffer.0]);
                if rows.is_store {
                    let function = if self.is_rare { "store_columns_rarely" } else { "store_columns" };
                    lines[run.len()].push(format!("{function}_{own}({arguments}, {});", names.join(", ")));
                } else {
                    lines[before].push(format!("load_columns_{own}({arguments}, &{});", names.join(", &")));
                }
            }
            for (column, variable) in variables {
                for &(block, access) in &columns[&column] {
                    held[block].push(Held {
                        access: access.clone(),
                        is_store: rows.is_store,
                        variable: variable.clone(),
                    });
                }
            }
        }
        self.fences(run).into_iter().for_each(|(block, fence)| lines[block].insert(0, fence.to_owned()));
        for (number, lines) in lines.iter().enumerate() {
            lines.iter().for_each(|line| self.line(line));
            run.get(number).into_iter().for_each(|block| self.block(block, &held[number]));
        }
    }

    /// The accesses whose lanes lie evenly apart, in buffers that the run only reads or only writes.
    fn strided<'a>(&self, run: &[&'a Block]) -> IndexMap<Rows, Columns<'a>> {
        let mut groups: IndexMap<Rows, Columns<'a>> = IndexMap::new();
        for (number, block) in run.iter().enumerate() {
            let Some((lane, lanes)) = block.lanes else { continue };
            let loads = block.code.nodes.iter().filter_map(|node| match &node.kind {
                Kind::Read(load) => Some((load, false)),
                _ => None,
            });
            for (access, is_store) in loads.chain(block.stores.iter().map(|store| (store, true))) {
                let (buffer, start) = (access.buffer, access.offset().with(lane, 0));
                let Some(stride) = access.offset().stride(lane).filter(|it| !it.is(0) && !it.is(1)) else { continue };
                let own = Type::stored(self.kernel.buffers[buffer.0].dtype, Some(lanes));
                let mask = Mask::of(&access.checks, lane, lanes).filter(|mask| mask.uniform.is_empty());
                if let Some(mask) = mask.filter(|_| self.support.has("load_columns", own)) {
                    let rows = Rows { buffer, is_store, lanes, start: &start - start.constant(), stride, mask };
                    groups.entry(rows).or_default().entry(start.constant()).or_default().push((number, access));
                }
            }
        }
        groups.retain(|rows, _| {
            let is_read = run.iter().any(|block| block.code.reads().any(|load| load.buffer == rows.buffer));
            !is_read || run.iter().flat_map(|block| &block.stores).all(|store| store.buffer != rows.buffer)
        });
        groups
    }
}

/// The first column of each transpose. The last of a stretch overlaps the one before, if it must.
fn first_columns(columns: &Columns<'_>) -> Vec<Int> {
    let all: Vec<Int> = columns.keys().copied().collect();
    let stretches = all.chunk_by(|a, b| a + 1 == *b).filter(|stretch| stretch.len() >= COLUMNS);
    stretches
        .flat_map(|stretch| (0..stretch.len()).step_by(COLUMNS).map(|at| stretch[at.min(stretch.len() - COLUMNS)]))
        .collect()
}
