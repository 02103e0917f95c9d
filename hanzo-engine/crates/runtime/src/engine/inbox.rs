//! A model's own thread, and the queue of its work.

use std::thread::{self, JoinHandle};

use flume::{Receiver, Sender};
use hanzo_engine_core::Result;
use hanzo_engine_core::machine::spawn_thread;

/// Dropping this closes the queue, and waits for the thread.
pub(super) struct Inbox<Work> {
    sender: Option<Sender<Work>>,
    thread: Option<JoinHandle<()>>,
}

impl<Work: Send + 'static> Inbox<Work> {
    pub fn start(run: impl FnOnce(Receiver<Work>) + Send + 'static) -> Result<Self> {
        let (sender, receiver) = flume::unbounded();
        let thread = spawn_thread("hanzo-engine", move || run(receiver))?;
        Ok(Self { sender: Some(sender), thread: Some(thread) })
    }

    /// If the thread is gone, `work` is dropped. That closes its output channel, so its caller does not hang.
    pub fn send(&self, work: Work) {
        if let Some(sender) = &self.sender {
            let _ = sender.send(work);
        }
    }
}

impl<Work> Drop for Inbox<Work> {
    fn drop(&mut self) {
        self.sender = None;
        // A callback may hold the last handle, and a thread cannot wait for itself.
        if let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
        {
            let _ = thread.join();
        }
    }
}
