//! Computes grammars' masks away from the engine's thread, since one mask can take as long as a hundred steps.
//!
//! Each request has its own thread, so that no mask queues behind another request's. Masks that are known to be slow
//! take turns, so that together they use one core.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use flume::{Receiver, Sender};
use hanzo_engine_core::batch::SequenceId;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::machine::STACK_BYTES;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_text::grammar::GrammarMatcher;

/// After a mask that took longer than this, the request's next one is expected to be slow. Most take microseconds.
const SLOW_MASK: Duration = Duration::from_millis(20);

/// A guide, and the token to advance it by.
pub(super) struct Task {
    pub id: SequenceId,
    pub guide: GrammarMatcher,
    pub token: u32,
}

/// A guide that has its next mask.
pub(super) type Mask = (SequenceId, Result<GrammarMatcher>);

/// One request's thread, which starts with its first task. Once this is dropped, it ends after any mask that it has begun.
pub(super) struct MaskThread {
    /// It holds `None` if the thread could not be started.
    pub tasks: OnceLock<Option<Sender<Task>>>,
    pub permits: Option<Receiver<()>>,
}

/// The engine's end of all the mask threads.
pub(super) struct Masks {
    sender: Sender<Mask>,
    finished: Receiver<Mask>,
    slow_turn: Arc<Mutex<()>>,
}

impl Task {
    pub fn run(self) -> Result<GrammarMatcher> {
        let Self { mut guide, token, .. } = self;
        catch_panic(Error::Internal, || guide.accept_token(token)).map(|()| guide)
    }
}

impl Masks {
    pub fn new() -> Self {
        let (sender, finished) = flume::unbounded();
        Self { sender, finished, slow_turn: Arc::default() }
    }

    /// Hands a task to its request's thread. If no thread can be had, it is done here.
    pub fn start(&self, thread: &MaskThread, task: Task) {
        let unsent = match thread.tasks.get_or_init(|| self.spawn(thread)) {
            Some(tasks) => tasks.send(task).err().map(flume::SendError::into_inner),
            None => Some(task),
        };
        if let Some(task) = unsent {
            let _ = self.sender.send((task.id, task.run()));
        }
    }

    /// A mask that is finished, or that is finished by `deadline`.
    pub fn wait_until(&self, deadline: Instant) -> Option<Mask> {
        self.finished.recv_deadline(deadline).ok()
    }

    pub fn try_take(&self) -> Option<Mask> {
        self.finished.try_recv().ok()
    }

    fn spawn(&self, owner: &MaskThread) -> Option<Sender<Task>> {
        let (sender, tasks) = flume::unbounded::<Task>();
        let (finished, slow_turn) = (self.sender.clone(), Arc::clone(&self.slow_turn));
        let permits = owner.permits.clone();
        let serve = move || {
            let mut is_slow = false;
            for task in &tasks {
                let _ = permits.as_ref().map(Receiver::recv);
                let _turn = is_slow.then(|| slow_turn.lock().unwrap_or_else(PoisonError::into_inner));
                if tasks.is_disconnected() {
                    return;
                }
                let started = Instant::now();
                let _ = finished.send((task.id, task.run()));
                is_slow = started.elapsed() > SLOW_MASK;
            }
        };
        let builder = thread::Builder::new().name("hanzo-mask".into()).stack_size(STACK_BYTES);
        builder.spawn(serve).ok().map(|_| sender)
    }
}
