//! Runs a test in a process of its own, so that it can have its own environment and global state.

use std::process::Command;

const MARKER: &str = "HANZO_TEST_IN_OWN_PROCESS";

/// Runs `body` in a new process that has `variables` and none of the Hub's other ones.
///
/// That process runs the calling test from its start, and the test ends there with `body`, so a test can
/// call this only once.
pub fn in_own_process(variables: &[(&str, &str)], body: impl FnOnce()) {
    printed_by(variables, body);
}

/// Like [`in_own_process`], and returns what `body` wrote to standard output and standard error.
pub fn printed_by(variables: &[(&str, &str)], body: impl FnOnce()) -> String {
    const START: &str = "<body starts>";
    let test = std::thread::current();
    if std::env::var_os(MARKER).is_some() {
        println!("{START}");
        body();
        std::process::exit(0);
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test.name().unwrap(), "--nocapture", "--test-threads=2"]);
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("HF_") || name.starts_with("HUGGING"))
    {
        command.env_remove(name);
    }
    let output = command.envs(variables.iter().copied()).env(MARKER, "1").output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{stdout}{stderr}");
    format!("{}{stderr}", stdout.split_once(START).expect("the body ran").1.trim_start())
}
