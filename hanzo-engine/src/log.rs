//! Progress messages, without ever installing a global logger.

use std::fmt::{Arguments, Display};
use std::io::Write;

use tracing::subscriber::NoSubscriber;

/// Sends messages to the host's `tracing` subscriber. If it has none, they are printed only when asked for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Log {
    pub print: bool,
}

impl Log {
    pub fn info(self, message: Arguments) {
        tracing::info!(target: "hanzo_engine", "{message}");
        self.print("", message);
    }

    pub fn warn(self, message: Arguments) {
        tracing::warn!(target: "hanzo_engine", "{message}");
        self.print("warning: ", message);
    }

    fn print(self, prefix: &str, message: Arguments) {
        if self.print && tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
            let _ = writeln!(std::io::stderr(), "hanzo-engine: {prefix}{message}");
        }
    }
}

/// A number of bytes, for people to read.
pub(crate) struct Size(pub u64);

impl Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            bytes @ ..0x10_0000 => write!(f, "{bytes} bytes"),
            bytes @ ..0x4000_0000 => write!(f, "{} MiB", bytes >> 20),
            bytes => write!(f, "{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
        }
    }
}
