//! A fork-join pool for jobs that last microseconds. Workers spin briefly between jobs, then sleep.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::buffer::SharedSlice;

/// Long enough to bridge the sampling between two decode steps.
const SPIN_TIME: Duration = Duration::from_millis(1);
/// Unoptimized builds give the inlined kernels very large frames.
const STACK_BYTES: usize = 16 << 20;

// `Shared::state` holds a job's serial number, whether it can be joined, and how many workers are in it.
const OPEN: u64 = 1 << 16;
const WORKERS_INSIDE: u64 = OPEN - 1;
const STOP: u64 = 1 << 17;
const SERIAL: u64 = 1 << 18;

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    one_job_at_a_time: Mutex<()>,
}

struct Shared {
    state: AtomicU64,
    job: AtomicPtr<Job<'static>>,
    /// The next task of each thread's share. Shares are contiguous, so that each thread reads one stream.
    cursors: Vec<Cursor>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

struct Job<'a> {
    tasks: usize,
    task: &'a (dyn Fn(usize) + Sync),
}

impl Pool {
    pub(crate) fn new(threads: usize) -> std::io::Result<Self> {
        assert!((1..=WORKERS_INSIDE as usize).contains(&threads));
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: AtomicPtr::default(),
            cursors: (0..threads).map(|_| Cursor::default()).collect(),
            panic: Mutex::new(None),
        });
        let mut pool = Self { shared, workers: Vec::new(), one_job_at_a_time: Mutex::new(()) };
        for thread in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("hanzo-cpu-{thread}")).stack_size(STACK_BYTES);
            pool.workers.push(builder.spawn(move || shared.serve(thread))?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Calls `task` once for each index below `tasks`. It must not use the pool itself.
    pub(crate) fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(task);
        }
        let _turn = self.one_job_at_a_time.lock().unwrap_or_else(PoisonError::into_inner);
        let (shared, job) = (&*self.shared, Job { tasks, task });
        for (thread, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(tasks * thread / self.threads(), Relaxed);
        }
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.state.fetch_add(SERIAL + OPEN, Release);
        self.wake_workers();
        shared.work(&job, 0);

        // Only workers that joined are waited for, so one that the system has not scheduled costs nothing.
        shared.state.fetch_and(!OPEN, AcqRel);
        let mut waits = 0;
        while shared.state.load(Acquire) & WORKERS_INSIDE != 0 {
            relax(&mut waits);
        }
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    /// Calls `task` with the index and the contents of each chunk of `data`. The last may be short.
    pub(crate) fn for_chunks<T: Send>(
        &self,
        data: &mut [T],
        chunk: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = data.len();
        let data = SharedSlice::new(data);
        self.run(len.div_ceil(chunk), &|index| {
            let start = index * chunk;
            // SAFETY: each index is run once, and chunks do not overlap.
            task(index, unsafe { data.part(start, chunk.min(len - start)) });
        });
    }

    fn wake_workers(&self) {
        for worker in &self.workers {
            worker.thread().unpark();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.state.fetch_or(STOP, Release);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let (mut last_serial, mut waits, mut idle_since) = (0, 0, Instant::now());
        loop {
            let state = self.state.load(Acquire);
            if state & STOP != 0 {
                return;
            }
            if state & OPEN == 0 || state / SERIAL == last_serial {
                if relax(&mut waits) && idle_since.elapsed() > SPIN_TIME {
                    thread::park();
                    idle_since = Instant::now();
                }
            } else if self.state.compare_exchange_weak(state, state + 1, AcqRel, Relaxed).is_ok() {
                // SAFETY: the job was open when this worker was counted in, and `run` keeps it alive
                // until the count is back to zero.
                self.work(unsafe { &*self.job.load(Relaxed) }, thread);
                self.state.fetch_sub(1, Release);
                (last_serial, idle_since) = (state / SERIAL, Instant::now());
            }
        }
    }

    /// Runs this thread's share of the job, then helps with the others'. Never unwinds.
    fn work(&self, job: &Job, thread: usize) {
        let threads = self.cursors.len();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (thread..threads).chain(0..thread) {
                let (cursor, end) = (&self.cursors[owner].0, job.tasks * (owner + 1) / threads);
                while cursor.load(Relaxed) < end {
                    let index = cursor.fetch_add(1, Relaxed);
                    if index < end {
                        (job.task)(index);
                    }
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

/// Waits a moment. Now and then it yields, in case cores are scarce, and returns true.
fn relax(waits: &mut u32) -> bool {
    *waits = waits.wrapping_add(1);
    let yields = waits.is_multiple_of(256);
    if yields {
        thread::yield_now();
    } else {
        std::hint::spin_loop();
    }
    yields
}
