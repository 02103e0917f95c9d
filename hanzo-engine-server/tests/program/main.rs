//! The `hanzo-engine` program, run as a user runs it, on SmolLM2-135M-Instruct.

mod commands;

use std::io::Write;
use std::process::{Command, Stdio};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

fn program(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hanzo-engine"));
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn finish(command: &mut Command, input: &str) -> Outcome {
    let mut child = command.spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[track_caller]
fn output_of(arguments: &[&str], input: &str) -> String {
    let outcome = finish(&mut program(arguments), input);
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    outcome.stdout
}

#[track_caller]
fn assert_fails(arguments: &[&str], input: &str, words: &str) {
    let Outcome { status, stdout, stderr } = finish(&mut program(arguments), input);
    assert!(status == Some(1) && stdout.is_empty() && stderr.contains(words), "{status:?}: {stdout}{stderr}");
}
