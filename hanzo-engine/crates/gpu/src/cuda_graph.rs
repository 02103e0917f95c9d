//! Captures a step's kernels as a CUDA graph, which can then be replayed without the cost of launching each
//! one.

use cubecl::client::{Client, Graph};

use crate::stream::stream_users;
use crate::{Error, Gpu};

impl Gpu {
    /// Captures the kernels that `work` launches, and returns the graph with the output of the captured run.
    ///
    /// `work` first runs twice for real, so it must be safe to repeat. Returns `None` if another call of
    /// [`with_stream`](crate::with_stream) is in progress, since its kernels would be captured too.
    pub fn capture_cuda_graph<T>(&self, mut work: impl FnMut() -> T) -> Result<Option<(Graph, T)>, Error> {
        /// Ends the capture even if `work` panics.
        struct CaptureGuard<'a>(&'a Client);
        impl Drop for CaptureGuard<'_> {
            fn drop(&mut self) {
                if self.0.is_capturing() {
                    let _ = self.0.stop_capture();
                }
            }
        }
        // The lock is held to the end, which keeps other threads off the stream during the capture.
        let users = stream_users();
        if *users > 1 {
            return Ok(None);
        }
        let _guard = CaptureGuard(&self.client);
        self.client.graph_prepare()?;
        // Two warm-up runs, so that the second finds the memory pool as the captured run will.
        for _ in 0..2 {
            drop(work());
        }
        cubecl::future::block_on(self.client.sync())?;
        self.client.start_capture()?;
        let output = work();
        Ok(Some((self.client.stop_capture()?, output)))
    }
}
