//! A fork-join thread pool for jobs that last microseconds.
//!
//! A decode step runs hundreds of small jobs, so waking sleeping threads for each would cost more than the
//! work. Workers therefore spin between jobs, and park only once they have been idle for [`SPIN_TIME`].
//!
//! A *job* is a number of *tasks* and a closure that runs one. [`ThreadPool::run`] publishes the job, opens
//! it, and works on it too. Each thread starts on its own contiguous share of the tasks, so that it streams
//! one stretch of the weights, and then steals from the other shares. When no task is left, the caller closes
//! the job and waits only for the workers that joined it. There is no barrier, so a worker that the system
//! has descheduled delays nothing.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytemuck::Pod;

use crate::buffer::SharedSlice;

/// How long an idle worker spins before it parks: long enough to bridge the sampling between two decode
/// steps.
const SPIN_TIME: Duration = Duration::from_millis(1);
/// The stack of a worker. Unoptimized builds give the inlined kernels very large frames.
const STACK_BYTES: usize = 16 << 20;

// The fields of `Shared::state`. They are in one word so that a worker checks and joins a job in one atomic
// step.
/// The mask of the number of workers that have joined the current job and not yet left it.
const WORKERS_INSIDE: u64 = OPEN - 1;
/// Set while workers may join the current job.
const OPEN: u64 = 1 << 16;
/// Set when the pool is dropped.
const STOP: u64 = 1 << 17;
/// The unit of the job's serial number, which keeps a worker from joining the same job twice.
const SERIAL: u64 = 1 << 18;

pub(crate) struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    one_job_at_a_time: Mutex<()>,
    usage: Mutex<PoolUsage>,
}

/// A thread pool's jobs of more than one task so far. All other work would be no faster with more threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolUsage {
    /// The number of those jobs.
    pub jobs: u64,
    /// Their wall time.
    pub time: Duration,
}

struct Shared {
    state: AtomicU64,
    /// The current job, on the stack of the thread in `run`. It is valid only for a worker that has joined
    /// the job.
    job: AtomicPtr<Job<'static>>,
    /// The next task of each thread's share.
    cursors: Vec<Cursor>,
    /// Holds the panic of a task, until `run` resumes it on the calling thread.
    outcome: Mutex<thread::Result<()>>,
}

/// A counter on a cache line of its own, so that threads do not contend for each other's.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

struct Job<'a> {
    tasks: usize,
    task: &'a (dyn Fn(usize) + Sync),
}

impl ThreadPool {
    pub(crate) fn new(threads: usize) -> std::io::Result<Self> {
        assert!((1..=WORKERS_INSIDE as usize).contains(&threads));
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: AtomicPtr::default(),
            cursors: (0..threads).map(|_| Cursor::default()).collect(),
            outcome: Mutex::new(Ok(())),
        });
        let mut pool =
            Self { shared, workers: Vec::new(), one_job_at_a_time: Mutex::new(()), usage: Mutex::default() };
        for thread in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("hanzo-cpu-{thread}")).stack_size(STACK_BYTES);
            pool.workers.push(builder.spawn(move || shared.worker_loop(thread))?);
        }
        Ok(pool)
    }

    /// The number of threads that work on a job, the caller included.
    pub(crate) fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Calls `task` exactly once for each index below `tasks`, and returns when all calls have returned.
    ///
    /// If a task panics, the panic is resumed here. A task must not use the pool itself, which would
    /// deadlock.
    pub(crate) fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        if tasks <= 1 {
            return (0..tasks).for_each(task);
        }
        let started = Instant::now();
        if self.workers.is_empty() {
            (0..tasks).for_each(task);
        } else {
            self.run_with_workers(tasks, task);
        }
        let mut usage = self.usage.lock().unwrap_or_else(PoisonError::into_inner);
        usage.jobs += 1;
        usage.time += started.elapsed();
    }

    pub(crate) fn usage(&self) -> PoolUsage {
        *self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_with_workers(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let _turn = self.one_job_at_a_time.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*self.shared;
        let job = Job { tasks, task };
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
            spin_once(&mut waits);
        }
        let outcome =
            std::mem::replace(&mut *shared.outcome.lock().unwrap_or_else(PoisonError::into_inner), Ok(()));
        if let Err(panic) = outcome {
            resume_unwind(panic);
        }
    }

    /// Calls `task` with the index and the contents of each chunk of `data`. The last chunk may be short.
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
            // SAFETY: `run` calls this closure once for each index, and the chunks of different indices do
            // not overlap, so no other part of `data` that overlaps this one is ever made.
            task(index, unsafe { data.part(start, chunk.min(len - start)) });
        });
    }

    /// [`for_chunks`](Self::for_chunks) on a new vector of `len` zeros. Each chunk is zeroed by the thread that
    /// is about to fill it, rather than all of them by the caller.
    pub(crate) fn collect_chunks<T: Pod + Send>(
        &self,
        len: usize,
        chunk: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) -> Vec<T> {
        let mut data = Vec::with_capacity(len);
        self.for_chunks(&mut data.spare_capacity_mut()[..len], chunk, |index, part| {
            task(index, zeroed(part))
        });
        // SAFETY: `len` is within the capacity. `for_chunks` returned rather than panicked, so every chunk of
        // those elements has been through `zeroed`.
        unsafe { data.set_len(len) };
        data
    }

    /// Calls `task` on each item, as a task of its own.
    pub(crate) fn for_each<T: Send>(&self, items: &mut [T], task: impl Fn(&mut T) + Sync) {
        self.for_chunks(items, 1, |_, chunk| task(&mut chunk[0]));
    }

    fn wake_workers(&self) {
        for worker in &self.workers {
            worker.thread().unpark();
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.state.fetch_or(STOP, Release);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl Shared {
    /// A worker's loop: joins each job that it finds open, until the pool is dropped.
    fn worker_loop(&self, thread: usize) {
        let mut last_serial = 0;
        let mut waits = 0;
        let mut idle_since = Instant::now();
        loop {
            let state = self.state.load(Acquire);
            if state & STOP != 0 {
                return;
            }
            if state & OPEN == 0 || state / SERIAL == last_serial {
                if spin_once(&mut waits) && idle_since.elapsed() > SPIN_TIME {
                    thread::park();
                    idle_since = Instant::now();
                }
            } else if self.state.compare_exchange_weak(state, state + 1, AcqRel, Relaxed).is_ok() {
                // SAFETY: the exchange counted this worker into a job that was still open. `run` stored the
                // pointer before it opened the job with release ordering, and the exchange acquired that, so
                // the pointer is this job's. `run` neither returns nor unwinds until it has closed the job
                // and the count is back to zero, so the job and its closure outlive this reference, whose
                // last use is before the `fetch_sub` below.
                self.work(unsafe { &*self.job.load(Relaxed) }, thread);
                self.state.fetch_sub(1, Release);
                (last_serial, idle_since) = (state / SERIAL, Instant::now());
            }
        }
    }

    /// Runs this thread's share of the job, then steals from the other shares. It never unwinds, because the
    /// job must not be dropped while other threads use it.
    fn work(&self, job: &Job, thread: usize) {
        let threads = self.cursors.len();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (thread..threads).chain(0..thread) {
                let cursor = &self.cursors[owner].0;
                let end = job.tasks * (owner + 1) / threads;
                while cursor.load(Relaxed) < end {
                    let index = cursor.fetch_add(1, Relaxed);
                    if index < end {
                        (job.task)(index);
                    }
                }
            }
        }));
        if outcome.is_err() {
            *self.outcome.lock().unwrap_or_else(PoisonError::into_inner) = outcome;
        }
    }
}

/// Initializes a task's part of an output with zeros.
pub(crate) fn zeroed<T: Pod>(part: &mut [MaybeUninit<T>]) -> &mut [T] {
    part.fill(MaybeUninit::new(T::zeroed()));
    // SAFETY: every element has just been written.
    unsafe { part.assume_init_mut() }
}

/// One iteration of a spin-wait. Every 256th yields the core, in case cores are scarce, and returns true.
fn spin_once(waits: &mut u32) -> bool {
    *waits = waits.wrapping_add(1);
    let yields = waits.is_multiple_of(256);
    if yields {
        thread::yield_now();
    } else {
        std::hint::spin_loop();
    }
    yields
}
