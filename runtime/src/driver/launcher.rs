//! Turns a batch into a driver's commands.
//!
//! These kernels get whole buffers, so their numbers come in a *table* on the device. Each launch has a row of it:
//!
//! ```text
//! tasks | each argument's byte offset in its binding | each run-time size
//! ```
//!
//! A device allows only so many buffers. If a kernel has more arguments, several of them share a binding, and are copied
//! into one *pack* before the launch.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tenweft_abi::Result;
use tenweft_abi::plan::Kernel;

use super::interface::{Command, Dispatch, Driver};
use super::memory::{Allocation, Pool};
use crate::compile::side_by_side;
use crate::device::{Batch, Code, Kernels, Launcher, SizedLaunch};

/// A row starts on a multiple of this many words, since wgpu binds a buffer from a multiple of 256 bytes on.
const ROW_ALIGNMENT: usize = 256 / size_of::<i64>();

/// A plan's kernels.
pub(super) struct DriverKernels<D: Driver> {
    pool: &'static Pool<D>,
    kernels: Vec<D::Kernel>,
}

impl<D: Driver> DriverKernels<D> {
    /// Loads the units side by side, since a driver may compile as it loads.
    pub fn load(pool: &'static Pool<D>, kernels: &[Kernel], units: &[Code<'_>]) -> Result<Self> {
        let mut kernels_by_unit: Vec<Vec<&Kernel>> = vec![Vec::new(); units.len()];
        for kernel in kernels {
            kernels_by_unit[kernel.unit].push(kernel);
        }
        let mut loaded_by_unit =
            side_by_side(units.len(), &|unit| Ok(pool.driver.load(units[unit], &kernels_by_unit[unit])?.into_iter()))?;
        let kernels = kernels.iter().filter_map(|kernel| loaded_by_unit[kernel.unit].next()).collect();
        Ok(Self { pool, kernels })
    }
}

impl<D: Driver> Kernels for DriverKernels<D> {
    fn launcher(self: Arc<Self>) -> Box<dyn Launcher> {
        Box::new(DriverLauncher { loaded: self, tables: HashMap::new() })
    }
}

struct DriverLauncher<D: Driver> {
    loaded: Arc<DriverKernels<D>>,
    /// The last table of each batch, by [`Batch::key`]. A table changes only with the sizes.
    tables: HashMap<usize, Table<D>>,
}

struct Table<D: Driver> {
    words: Vec<i64>,
    on_device: Allocation<D>,
}

/// A launch with its buffers.
struct BoundLaunch<'a, D: Driver> {
    launch: &'a SizedLaunch,
    /// The launch's words of the table.
    row: Range<usize>,
    bindings: Vec<BoundBuffer<'a, D>>,
}

enum BoundBuffer<'a, D: Driver> {
    Array(&'a Allocation<D>),
    /// The arrays are copied into the pack, one after another.
    Packed {
        arrays: Vec<&'a Allocation<D>>,
        pack: Allocation<D>,
    },
}

impl<D: Driver> Launcher for DriverLauncher<D> {
    unsafe fn run(&mut self, batch: &Batch<'_>) -> Result<()> {
        let mut words = Vec::new();
        let mut launches = Vec::new();
        for launch in batch.launches {
            // SAFETY: the caller's promise.
            launches.push(unsafe { self.bind(batch, launch, &mut words) }?);
            words.resize(words.len().next_multiple_of(ROW_ALIGNMENT), 0);
        }
        self.update_table(batch.key(), words)?;
        let table = self.tables[&batch.key()].on_device.buffer();
        let mut commands = Vec::new();
        for launch in &launches {
            self.add_commands(batch, launch, table, &mut commands);
        }
        // SAFETY: the compiler proved the kernels' accesses in bounds for these sizes, and a pack has room for its arrays.
        unsafe { self.loaded.pool.driver.submit(&commands) }
    }
}

impl<D: Driver> DriverLauncher<D> {
    /// Finds the launch's buffers, and appends its row to `words`.
    ///
    /// # Safety
    /// The batch's buffers must be on this device, and outlive `'a`.
    unsafe fn bind<'a>(
        &self,
        batch: &Batch<'_>,
        launch: &'a SizedLaunch,
        words: &mut Vec<i64>,
    ) -> Result<BoundLaunch<'a, D>> {
        let kernel = &batch.kernels[launch.kernel];
        let row_start = words.len();
        words.push(launch.tasks as i64);
        let offsets_start = words.len();
        words.extend_from_slice(&batch.offsets[launch.arguments.clone()]);
        words.extend(batch.sizes_of(launch));

        let mut bindings = Vec::new();
        for binding in &kernel.bindings {
            let mut arrays = Vec::new();
            let mut bytes = 0;
            for &argument in &binding.arguments {
                // SAFETY: on this device a buffer's address is that of an allocation.
                let array = unsafe { Allocation::<D>::at(batch.buffer(launch.arguments.start + argument)) };
                let offset = &mut words[offsets_start + argument];
                *offset = offset.wrapping_add(bytes as i64);
                bytes += array.bytes;
                arrays.push(array);
            }
            bindings.push(match arrays[..] {
                [array] => BoundBuffer::Array(array),
                _ => BoundBuffer::Packed { arrays, pack: self.allocate_pack(kernel, bytes)? },
            });
        }
        Ok(BoundLaunch { launch, row: row_start..words.len(), bindings })
    }

    fn allocate_pack(&self, kernel: &Kernel, bytes: usize) -> Result<Allocation<D>> {
        let pack = self.loaded.pool.allocate(bytes);
        pack.map_err(|error| error.context(format!("the arrays of `{}` that share a buffer", kernel.name)))
    }

    /// Uploads a batch's table, unless the device has these words already.
    fn update_table(&mut self, key: usize, words: Vec<i64>) -> Result<()> {
        if self.tables.get(&key).is_some_and(|table| table.words == words) {
            return Ok(());
        }
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let on_device = self.loaded.pool.allocate(bytes.len())?;
        self.loaded.pool.driver.write(on_device.buffer(), &bytes)?;
        self.tables.insert(key, Table { words, on_device });
        Ok(())
    }

    /// Adds the copies into the launch's packs, and then the launch.
    fn add_commands<'a>(
        &'a self,
        batch: &Batch<'_>,
        bound: &'a BoundLaunch<'_, D>,
        table: &'a D::Buffer,
        commands: &mut Vec<Command<'a, D>>,
    ) {
        let mut buffers = Vec::new();
        for binding in &bound.bindings {
            match binding {
                BoundBuffer::Array(array) => buffers.push(array.buffer()),
                BoundBuffer::Packed { arrays, pack } => {
                    let mut offset = 0;
                    for array in arrays {
                        commands.push(Command::Copy {
                            from: array.buffer(),
                            to: pack.buffer(),
                            offset,
                            bytes: array.bytes,
                        });
                        offset += array.bytes;
                    }
                    buffers.push(pack.buffer());
                }
            }
        }
        let launch = bound.launch;
        commands.push(Command::Dispatch(Dispatch {
            kernel: &self.loaded.kernels[launch.kernel],
            tasks: launch.tasks,
            threads: batch.kernels[launch.kernel].threads,
            shared_bytes: launch.task_bytes,
            table,
            row: bound.row.clone(),
            buffers,
        }));
    }
}
