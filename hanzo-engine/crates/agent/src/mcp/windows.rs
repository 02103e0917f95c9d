//! What it takes on Windows for a server's process to start and end as it does on Linux.

use std::path::{Path, PathBuf};

use rmcp::transport::child_process::process_wrap::tokio::{CommandWrap, CreationFlags, KillOnDrop};
use tokio::process::Command;

use super::config::ServerProcess;

const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;

/// Finds the server's program as a shell would. `Command` tries only `.exe`, and `npx` is `npx.cmd`.
///
/// A name that is not found is kept, so that starting it gives the system's own error.
pub(super) fn find_program(process: &ServerProcess) -> PathBuf {
    let search_path = match process.env.iter().find(|(name, _)| name.eq_ignore_ascii_case("PATH")) {
        Some((_, configured)) => Some(configured.into()),
        None => std::env::var_os("PATH"),
    };
    let folder = std::path::absolute(process.cwd.as_deref().unwrap_or(Path::new("."))).unwrap_or_default();
    which::which_in(&process.command, search_path, folder).unwrap_or_else(|_| (&process.command).into())
}

/// Has the server and its children end when this process does, even if it is killed. The server gets a process group
/// of its own, or else the Ctrl-C that stops an answer would stop it too.
pub(super) fn tie_to_this_process(command: Command) -> CommandWrap {
    let mut wrapped = CommandWrap::from(command);
    wrapped.wrap(KillOnDrop).wrap(CreationFlags(CREATE_NEW_PROCESS_GROUP));
    wrapped
}
