//! Computes grammars' token bitmasks off the engine's thread, since one bitmask can take as long as a hundred steps.
//!
//! Each request has its own thread, so that no bitmask queues behind another request's. Bitmasks that are expected to be
//! slow take turns, so that together they use one core.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use flume::{Receiver, Sender};
use hanzo_engine_core::batch::SequenceId;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::machine::spawn_thread;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_text::grammar::GrammarMatcher;

/// After a bitmask that took longer than this, the request's next one is expected to be slow. Most take microseconds.
const SLOW_BITMASK: Duration = Duration::from_millis(20);

/// A sequence's grammar, and the token that it is to accept.
pub(super) struct BitmaskTask {
    pub id: SequenceId,
    pub grammar: GrammarMatcher,
    pub token: u32,
}

/// A sequence's grammar, which has accepted its token and holds the next bitmask.
pub(super) struct BitmaskResult {
    pub id: SequenceId,
    pub grammar: Result<GrammarMatcher>,
}

impl BitmaskTask {
    pub fn run(self) -> BitmaskResult {
        let Self { id, mut grammar, token } = self;
        let accepted = catch_panic(Error::Internal, || grammar.accept_token(token));
        BitmaskResult { id, grammar: accepted.map(|()| grammar) }
    }
}

/// One request's thread, which starts with its first task. Once this is dropped, the thread ends after its current task.
pub(super) struct BitmaskThread {
    /// The thread's queue, or `None` if the thread could not be started.
    tasks: OnceLock<Option<Sender<BitmaskTask>>>,
    /// For tests that need a slow bitmask: each task first waits for a message from here.
    permits: Option<Receiver<()>>,
}

impl BitmaskThread {
    pub fn new(permits: Option<Receiver<()>>) -> Self {
        Self { tasks: OnceLock::new(), permits }
    }
}

/// The engine's end of all the bitmask threads.
pub(super) struct BitmaskWorkers {
    result_sender: Sender<BitmaskResult>,
    results: Receiver<BitmaskResult>,
    /// Held while a slow bitmask is computed.
    slow_lock: Arc<Mutex<()>>,
}

impl BitmaskWorkers {
    pub fn new() -> Self {
        let (result_sender, results) = flume::unbounded();
        Self { result_sender, results, slow_lock: Arc::default() }
    }

    /// Hands a task to its request's thread. If that thread cannot be started, the task runs on this one.
    pub fn submit(&self, thread: &BitmaskThread, task: BitmaskTask) {
        let unsent = match thread.tasks.get_or_init(|| self.spawn(thread.permits.clone())) {
            Some(tasks) => tasks.send(task).err().map(flume::SendError::into_inner),
            None => Some(task),
        };
        if let Some(task) = unsent {
            let _ = self.result_sender.send(task.run());
        }
    }

    /// The next result, if there is one by `deadline`.
    pub fn wait_until(&self, deadline: Instant) -> Option<BitmaskResult> {
        self.results.recv_deadline(deadline).ok()
    }

    pub fn try_take(&self) -> Option<BitmaskResult> {
        self.results.try_recv().ok()
    }

    fn spawn(&self, permits: Option<Receiver<()>>) -> Option<Sender<BitmaskTask>> {
        let (task_sender, tasks) = flume::unbounded();
        let results = self.result_sender.clone();
        let slow_lock = Arc::clone(&self.slow_lock);
        spawn_thread("hanzo-mask", move || run_tasks(&tasks, &results, &slow_lock, permits.as_ref())).ok()?;
        Some(task_sender)
    }
}

/// The body of one request's thread.
fn run_tasks(
    tasks: &Receiver<BitmaskTask>,
    results: &Sender<BitmaskResult>,
    slow_lock: &Mutex<()>,
    permits: Option<&Receiver<()>>,
) {
    let mut is_slow = false;
    for task in tasks {
        if let Some(permits) = permits {
            let _ = permits.recv();
        }
        let _guard = is_slow.then(|| slow_lock.lock().unwrap_or_else(PoisonError::into_inner));
        // The request may have ended while this task waited.
        if tasks.is_disconnected() {
            return;
        }
        let started = Instant::now();
        let _ = results.send(task.run());
        is_slow = started.elapsed() > SLOW_BITMASK;
    }
}
