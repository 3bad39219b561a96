//! Threads that are started before the pool that they join, so that the pool's size is one that the system has granted.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

/// Threads that wait to become a pool's workers. They run on the cores of the thread that started them.
pub(super) struct Recruits(Vec<Recruit>);

struct Recruit {
    orders: Sender<ThreadBuilder>,
    thread: JoinHandle<()>,
}

impl Recruit {
    fn start() -> io::Result<Self> {
        let (orders, inbox) = mpsc::channel::<ThreadBuilder>();
        let thread = thread::Builder::new().spawn(move || {
            if let Ok(worker) = inbox.recv() {
                worker.run();
            }
        })?;
        Ok(Self { orders, thread })
    }
}

impl Recruits {
    /// If the system refuses a thread, half of the others end too: the C compiler's processes count against the same limit.
    pub fn start(wanted: usize) -> Self {
        let mut recruits = Self((0..wanted).map_while(|_| Recruit::start().ok()).collect());
        if recruits.count() < wanted {
            recruits.keep(recruits.count() / 2);
        }
        recruits
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Makes the threads rayon's global pool, and says whether that worked: the program may have made the pool already.
    pub fn form_global_pool(mut self) -> bool {
        let builder = ThreadPoolBuilder::new().num_threads(self.count());
        let is_formed = self.count() > 0 && builder.spawn_handler(|worker| self.assign(worker)).build_global().is_ok();
        if !is_formed {
            self.keep(0);
        }
        is_formed
    }

    /// `None` if there are no threads.
    pub fn form_pool(self) -> Option<ThreadPool> {
        if self.count() == 0 {
            return None;
        }
        ThreadPoolBuilder::new().num_threads(self.count()).spawn_handler(|worker| self.assign(worker)).build().ok()
    }

    fn assign(&self, worker: ThreadBuilder) -> io::Result<()> {
        self.0[worker.index()].orders.send(worker).map_err(|_| io::Error::other("a thread ended before its pool began"))
    }

    /// Ends all but the first `count`, and waits for them, so that they no longer count against a limit.
    fn keep(&mut self, count: usize) {
        for Recruit { orders, thread } in self.0.drain(count..) {
            drop(orders);
            let _ = thread.join();
        }
    }
}
