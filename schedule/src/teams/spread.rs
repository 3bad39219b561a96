//! Which elements of a team's matrix each of its threads holds.
//!
//! Tensor cores fix this for their fragments. Four neighbouring threads share a row, and take its columns in turn, two at a time:
//!
//! ```text
//! row 0:   0  0  1  1  2  2  3  3  0  0  1  1 ...
//! row 1:   4  4  5  5  6  6  7  7  4  4  5  5 ...
//! row 8:   0  0  1  1  2  2  3  3  0  0  1  1 ...
//! ```
//!
//! A team with too few rows for a fragment gives each row to all of its threads, one column at a time.

use tenweft_te::ir::Index;

use crate::gpu_facts::WARP;

/// The rows that a warp has of one fragment.
const FRAGMENT_ROWS: usize = 16;
/// The rows of a warpgroup, which is four warps.
pub(super) const WARPGROUP_ROWS: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct Spread {
    /// The rows of a team.
    pub rows: usize,
    /// The threads of a team.
    pub threads: usize,
    /// How many neighbouring threads share a row.
    pub row_threads: usize,
    /// How many neighbouring columns a thread has. They are a *run*.
    pub run: usize,
}

impl Spread {
    /// The spread of a team with so many `rows`, which is a power of two.
    pub fn of_rows(rows: usize) -> Self {
        match rows {
            WARPGROUP_ROWS => Self { rows, threads: 4 * WARP, row_threads: 4, run: 2 },
            FRAGMENT_ROWS.. => Self { rows, threads: WARP, row_threads: 4, run: 2 },
            _ => Self { rows, threads: WARP, row_threads: WARP, run: 1 },
        }
    }

    /// Whether the team's matrices are fragments.
    pub fn has_fragments(self) -> bool {
        self.rows >= FRAGMENT_ROWS
    }

    pub fn is_warpgroup(self) -> bool {
        self.threads > WARP
    }

    /// The columns of a team's matrix are a multiple of this.
    pub fn column_unit(self) -> usize {
        (self.row_threads * self.run).max(FRAGMENT_ROWS)
    }

    /// The rows that each thread has a part of.
    pub fn rows_per_thread(self) -> usize {
        self.rows * self.row_threads / self.threads
    }

    /// The runs that a thread has in each of its rows, in a matrix of so many `columns`.
    pub fn runs_per_thread(self, columns: usize) -> usize {
        columns.div_ceil(self.row_threads * self.run)
    }

    /// The elements that a thread has of a matrix of so many `columns`.
    pub fn elements_per_thread(self, columns: usize) -> usize {
        self.rows_per_thread() * self.runs_per_thread(columns) * self.run
    }

    /// The team's row that a `thread` holds at the position `row_in_thread` among its rows.
    pub fn row(self, thread: &Index, row_in_thread: &Index) -> Index {
        let warp_rows = self.rows * WARP / self.threads;
        thread.floor_div(WARP) * warp_rows
            + row_in_thread * (WARP / self.row_threads)
            + thread.floor_mod(WARP).floor_div(self.row_threads)
    }

    /// The column at which a run of the `thread` starts.
    pub fn column(self, thread: &Index, run_in_thread: &Index) -> Index {
        (run_in_thread * self.row_threads + thread.floor_mod(self.row_threads)) * self.run
    }

    /// Where a run starts among a thread's elements of a matrix of so many `columns`. A fragment's elements lie side by side.
    pub fn position(self, columns: usize, row_in_thread: &Index, run_in_thread: &Index) -> Index {
        let fragment_rows = if self.has_fragments() { 2 } else { 1 };
        let run_in_fragments = row_in_thread.floor_div(fragment_rows) * self.runs_per_thread(columns) + run_in_thread;
        (run_in_fragments * fragment_rows + row_in_thread.floor_mod(fragment_rows)) * self.run
    }
}
