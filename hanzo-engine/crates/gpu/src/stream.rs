//! The one stream that all GPU work goes on.
//!
//! CubeCL gives each thread its own stream by default. Here every thread uses the same one, so kernels run in
//! the order in which they were launched and nothing waits on another stream.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cubecl_environment::stream::StreamId;

const STREAM: StreamId = StreamId { value: 1 << 40 };

/// The number of calls of [`with_stream`] that are in progress, on all threads.
static STREAM_USERS: Mutex<usize> = Mutex::new(0);

/// Runs `work` on the shared stream. Everything that touches a GPU must be inside a call of this.
pub fn with_stream<T>(work: impl FnOnce() -> T) -> T {
    struct User;
    impl Drop for User {
        fn drop(&mut self) {
            *stream_users() -= 1;
        }
    }
    *stream_users() += 1;
    let _user = User;
    STREAM.executes(work)
}

/// Locks the count of the stream's users. While the guard lives, no call of [`with_stream`] can start or end.
pub(crate) fn stream_users() -> MutexGuard<'static, usize> {
    STREAM_USERS.lock().unwrap_or_else(PoisonError::into_inner)
}
