//! Lavapipe ends a thread's loops after 65,535 iterations in all, and says nothing. There kernels set a word if it did.

use std::sync::Mutex;

use tenweft_abi::{Error, Result};

use super::connection::Connection;
use crate::os::lock;

/// The word while no loop has been cut.
const QUIET: [u8; 4] = [0; 4];

/// The word, as the second bind group of every kernel.
pub(super) struct LoopAlarm {
    pub layout: wgpu::BindGroupLayout,
    pub group: wgpu::BindGroup,
    /// The lock is held from a call's first kernel until the word is read, so that the right call is blamed.
    word: Mutex<wgpu::Buffer>,
}

impl LoopAlarm {
    pub fn new(connection: &Connection) -> Self {
        let word = connection.storage_buffer(QUIET.len());
        let layout = connection.layout(&[true]);
        let group = connection.group(&layout, vec![word.as_entire_binding()]);
        Self { layout, group, word: Mutex::new(word) }
    }

    /// Waits for what `work` queues, and fails if its loops were cut.
    pub fn watch(&self, connection: &Connection, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let word = lock(&self.word);
        work()?;
        let mut value = QUIET;
        connection.read(&word, &mut value)?;
        if value == QUIET {
            return Ok(());
        }
        connection.write(&word, &QUIET)?;
        Err(Error::system("lavapipe cut a kernel's loops short: it allows a thread 65,535 iterations")
            .help("on a CPU, use the `cpu` target"))
    }
}
