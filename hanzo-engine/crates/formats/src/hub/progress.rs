//! Shows how far a download has come, on the terminal and to the caller's hook.

use hanzo_engine_core::reporter::{DownloadHook, Reporter};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub(super) struct Progress {
    bar: ProgressBar,
    hook: Option<DownloadHook>,
}

impl Progress {
    pub fn new(reporter: &Reporter, file: &str, size: Option<u64>) -> Self {
        let target = if reporter.print { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let bar = ProgressBar::with_draw_target(size, target)
            .with_message(file.to_owned())
            .with_style(ProgressStyle::with_template(TEMPLATE).expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        Self { bar, hook: reporter.on_download.clone() }
    }

    /// Reports that this many bytes of the file have arrived.
    pub fn set(&self, bytes: u64) {
        self.bar.set_position(bytes);
        if let Some(hook) = &self.hook {
            hook(&self.bar.message(), bytes, self.bar.length().unwrap_or(0));
        }
    }
}
