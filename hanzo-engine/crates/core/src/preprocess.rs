//! The process's one pool for the work that comes before a model's: tokenizing, compiling grammars and decoding media.
//!
//! Each such task can take far more memory than its request's size, so only a few run at once and the rest queue in
//! order. The pool's threads end when its queue is empty, so an idle process has none.
//!
//! A thread needs one of a few permits to run tasks. A task that has to wait for the network or for memory gives
//! its permit up meanwhile, through [`block_in_place`].

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::error::catch_panic;
use crate::machine::spawn_thread;
use crate::{Error, Result, cancel};

/// More than a small machine has cores, so that a short task need not wait for a long one to end.
const MAX_WORKERS: usize = 4;

static POOL: Pool = Pool::new();

thread_local! {
    /// The pool that this thread works for.
    static CURRENT_POOL: Cell<Option<&'static Pool>> = const { Cell::new(None) };
}

/// Runs `work` on the bounded pool that prepares all requests, so that any executor can wait for it without stalling.
///
/// A server should make its calls of `Model::tokenize` and the like through this, so that the
/// memory they take stays bounded however many clients there are. `work` must not wait for a model's answer.
///
/// Dropping the future takes `work` out of the queue, or stops any tokenizing or decoding that it has begun.
///
/// # Errors
/// If `work` panics, or no thread can be started.
pub async fn preprocess<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    POOL.run(work).await
}

/// Runs `wait`, which waits for the network or for memory, while another task has this thread's permit.
pub fn block_in_place<T>(wait: impl FnOnce() -> T) -> T {
    let _reacquire = CURRENT_POOL.get().map(Pool::release_permit);
    wait()
}

struct Pool {
    state: Mutex<State>,
    permit_freed: Condvar,
}

struct State {
    queue: VecDeque<Task>,
    next_id: u64,
    /// The threads that have a permit, of which there are at most [`MAX_WORKERS`].
    running: usize,
    /// The threads that gave their permits up and want one back. They go before the queue.
    resuming: usize,
}

struct Task {
    id: u64,
    run: Box<dyn FnOnce() + Send>,
}

impl Pool {
    const fn new() -> Self {
        let state = State { queue: VecDeque::new(), next_id: 0, running: 0, resuming: 0 };
        Self { state: Mutex::new(state), permit_freed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn run<T: Send + 'static>(&'static self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let (sender, result) = flume::bounded(1);
        let (_caller_is_waiting, caller) = flume::bounded(0);
        let _queued = self.enqueue(Box::new(move || {
            let outcome = cancel::on_behalf_of(Some(caller), || catch_panic(Error::Internal, || Ok(work())));
            let _ = sender.send(outcome);
        }))?;
        result.into_recv_async().await.unwrap_or_else(|_| Err(Error::Internal("a task stopped".into())))
    }

    fn enqueue(&'static self, run: Box<dyn FnOnce() + Send>) -> Result<DequeueOnDrop> {
        let mut state = self.lock();
        if state.running + state.resuming < MAX_WORKERS {
            self.start_worker(&mut state)?;
        }
        let id = state.next_id;
        state.next_id += 1;
        state.queue.push_back(Task { id, run });
        Ok(DequeueOnDrop { pool: self, id })
    }

    fn start_worker(&'static self, state: &mut State) -> Result<()> {
        spawn_thread("hanzo-input", move || {
            CURRENT_POOL.set(Some(self));
            while let Some(task) = self.next_task() {
                (task.run)();
            }
        })?;
        state.running += 1;
        Ok(())
    }

    /// The next task for a worker. With `None` the worker has lost its permit, and must end.
    fn next_task(&self) -> Option<Task> {
        let mut state = self.lock();
        let is_permit_wanted = state.running + state.resuming > MAX_WORKERS;
        let task = if is_permit_wanted { None } else { state.queue.pop_front() };
        if task.is_none() {
            state.running -= 1;
            self.permit_freed.notify_all();
        }
        task
    }

    fn release_permit(&'static self) -> ReacquireOnDrop {
        let mut state = self.lock();
        state.running -= 1;
        self.permit_freed.notify_all();
        if !state.queue.is_empty() && state.running + state.resuming < MAX_WORKERS {
            // If no thread can start, this one serves the queue when it is back.
            let _ = self.start_worker(&mut state);
        }
        ReacquireOnDrop(self)
    }
}

/// Takes a task that has not started out of the queue when dropped, which frees its request.
struct DequeueOnDrop {
    pool: &'static Pool,
    id: u64,
}

impl Drop for DequeueOnDrop {
    fn drop(&mut self) {
        let mut state = self.pool.lock();
        let position = state.queue.binary_search_by_key(&self.id, |task| task.id);
        let task = position.ok().and_then(|position| state.queue.remove(position));
        // The task may hold the last handle on a model, which takes a while to stop.
        drop(state);
        drop(task);
    }
}

/// Waits for a permit again when dropped.
struct ReacquireOnDrop(&'static Pool);

impl Drop for ReacquireOnDrop {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.resuming += 1;
        let waited = self.0.permit_freed.wait_while(state, |state| state.running >= MAX_WORKERS);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.resuming -= 1;
        state.running += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use flume::{Receiver, Sender};
    use futures_util::FutureExt;
    use futures_util::future::BoxFuture;
    use pollster::block_on;

    use super::*;

    /// A pool whose tasks report that they have started, and then wait to be released.
    struct TestPool {
        pool: &'static Pool,
        started: (Sender<usize>, Receiver<usize>),
        released: (Sender<()>, Receiver<()>),
    }

    impl TestPool {
        fn new() -> Self {
            Self {
                pool: Box::leak(Box::new(Pool::new())),
                started: flume::unbounded(),
                released: flume::unbounded(),
            }
        }

        fn submit<T: Send + 'static>(
            &self,
            work: impl FnOnce() -> T + Send + 'static,
        ) -> BoxFuture<'static, Result<T>> {
            let mut task = self.pool.run(work).boxed();
            assert!((&mut task).now_or_never().is_none(), "the task must wait to be released");
            task
        }

        fn blocking_task(&self, number: usize) -> impl FnOnce() -> usize + Send + use<> {
            let (started, released) = (self.started.0.clone(), self.released.1.clone());
            move || {
                started.send(number).unwrap();
                let _ = released.recv();
                number
            }
        }

        fn wait_for_starts(&self, count: usize) -> Vec<usize> {
            self.started.1.iter().take(count).collect()
        }
    }

    #[test]
    fn a_few_tasks_run_and_the_rest_follow_in_order() {
        let fixture = TestPool::new();
        let tasks: Vec<_> = (0..20).map(|number| fixture.submit(fixture.blocking_task(number))).collect();
        fixture.wait_for_starts(MAX_WORKERS);
        for next in MAX_WORKERS..20 {
            assert_eq!(fixture.pool.lock().queue.len(), 20 - next);
            fixture.released.0.send(()).unwrap();
            assert_eq!(fixture.wait_for_starts(1), [next]);
        }
        drop(fixture);
        assert!(tasks.into_iter().map(|task| block_on(task).unwrap()).eq(0..20));
    }

    #[test]
    fn a_queued_task_is_freed_when_its_caller_leaves() {
        let fixture = TestPool::new();
        let _running: Vec<_> =
            (0..MAX_WORKERS).map(|number| fixture.submit(fixture.blocking_task(number))).collect();
        fixture.wait_for_starts(MAX_WORKERS);
        let request = Arc::new(());
        let owned = Arc::clone(&request);
        let queued = fixture.submit(move || owned);
        assert_eq!(Arc::strong_count(&request), 2);
        drop(queued);
        assert_eq!(Arc::strong_count(&request), 1);
    }

    #[test]
    fn a_running_task_sees_that_its_caller_has_left() {
        let fixture = TestPool::new();
        let hold = fixture.blocking_task(0);
        let (report, seen) = flume::unbounded();
        let task = fixture.submit(move || {
            let before = cancel::check().is_ok();
            hold();
            report.send([before, cancel::check().is_ok()])
        });
        fixture.wait_for_starts(1);
        drop(task);
        drop(fixture);
        assert_eq!(seen.recv().unwrap(), [true, false]);
    }

    #[test]
    fn tasks_that_wait_for_the_network_hold_up_no_other() {
        let fixture = TestPool::new();
        let waiting = |hold| fixture.submit(move || block_in_place(hold));
        let slow: Vec<_> =
            (0..3 * MAX_WORKERS).map(|number| waiting(fixture.blocking_task(number))).collect();
        fixture.wait_for_starts(3 * MAX_WORKERS);
        assert_eq!(block_on(fixture.pool.run(|| "quick")).unwrap(), "quick");
        drop(fixture);
        assert!(slow.into_iter().all(|task| block_on(task).is_ok()));
    }

    #[test]
    fn a_panic_is_an_error_and_costs_no_worker() {
        let fixture = TestPool::new();
        for _ in 0..2 * MAX_WORKERS {
            let outcome: Result<()> = block_on(fixture.pool.run(|| panic!("no such token")));
            assert!(outcome.unwrap_err().to_string().contains("no such token"));
        }
    }
}
