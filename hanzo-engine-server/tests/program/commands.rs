//! The commands that load a model and exit.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::{MODEL, assert_fails, finish, output_of, program};

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[test]
fn run_answers_and_saves_the_chat_in_format_1() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my chat.json");
    let script = format!(
        "\u{feff}/temp 1\nHi\r/system Be brief.\r\n/temp 0\r/clear\nWhat is the capital of France?\n/save {}\n/quit\nunread",
        path.display()
    );
    let answers = output_of(&["chat", MODEL, "--system", "Ramble.", "--max-tokens", "9"], &script);
    assert!(answers.ends_with("\nThe capital of France is Paris.\n"), "{answers}");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), include_str!("../../../tests/samples/chat-v1.json"));

    std::fs::write(&path, "a diary").unwrap();
    assert_fails(&["run", MODEL], &format!("/save {}", path.display()), "is not a saved chat");
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "a diary");
}

#[test]
fn a_document_that_is_piped_to_a_prompt_gets_one_answer_and_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("chat.json");
    let document = format!("a\n/save {}\n/quit\nc\n", path.display());
    // The template's refusal shows exactly what the model was given.
    let template = "{% if 'Summarize' in messages[-1].content %}\
        {{ raise_exception('<' ~ messages[-1].content | replace('\\n', '|') ~ '>') }}\
        {% endif %}{{ messages[-1].content }}";
    let arguments = ["run", MODEL, "--chat-template", template, "-p", "Summarize:"];
    assert_fails(&arguments, &document, &format!("<Summarize:||{}>", document.replace('\n', "|")));
    assert_fails(&arguments, "", "<Summarize:>");

    let outcome = finish(
        &mut program(&["run", MODEL, "--max-tokens=1", "--temperature=0", "-p", "Summarize:"]),
        &document,
    );
    assert_eq!((outcome.status, outcome.stdout.lines().count()), (Some(0), 1), "{}", outcome.stdout);
    assert!(!path.exists());
}

#[test]
fn embed_takes_lines_that_end_in_a_carriage_return() {
    let embed = |input| output_of(&["embed", "sentence-transformers/all-MiniLM-L6-v2"], input);
    let vectors = embed("one\rtwo\rthree\r");
    assert_eq!(vectors.lines().count(), 3);
    assert_eq!(vectors, embed("one\ntwo\r\nthree"));
}

#[cfg(unix)]
#[test]
fn an_interrupt_stops_the_answer_and_not_the_chat() {
    let mut child = program(&["run", MODEL, "--temperature=0", "--max-tokens=4000"]).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(b"Count from 1 to 1000.\n").unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let interrupt = format!("kill -INT {}", child.id());
    assert!(std::process::Command::new("sh").args(["-c", &interrupt]).status().unwrap().success());
    child.stdin.take().unwrap().write_all(b"/clear\nWhat is the capital of France?\n").unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("Paris"));
    assert!(!String::from_utf8_lossy(&output.stderr).contains("--max-tokens"));
}

#[test]
fn complete_prints_only_the_text() {
    let arguments =
        ["complete", "-m", MODEL, "-p", "one, two, three,", "--max-tokens", "4", "--temperature", "0"];
    assert_eq!(output_of(&arguments, ""), " four, five,");
    assert_eq!(
        output_of(&["infer", MODEL, "--temperature=0", "--stop=,", "--isq=8"], "one, two, three,"),
        " four"
    );
}

#[test]
fn tokenize_gives_the_ids_of_the_tokenizers_package() {
    let (expected, file) =
        (parse(include_str!("../../../tests/expected/tokens.json")), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, expected["texts"][1].as_str().unwrap()).unwrap();
    assert_eq!(
        parse(&output_of(&["tokenize", "-m", MODEL, "--file", file.path().to_str().unwrap()], "")),
        expected["real"][1]
    );
}

#[test]
fn info_describes_the_model() {
    let info = parse(&output_of(&["info", MODEL, "--json"], ""));
    assert_eq!(
        [&info["architecture"], &info["num_layers"], &info["context_length"]],
        [&json!("llama"), &json!(30), &json!(8192)]
    );
    assert!(output_of(&["info", "-m", MODEL], "").contains("49152"));
}

#[test]
fn a_pulled_model_runs_offline() {
    let pulled = finish(&mut program(&["pull", MODEL]), "");
    assert!(pulled.status == Some(0) && pulled.stderr.contains("llama in BF16"), "{}", pulled.stderr);
    let offline = finish(program(&["complete", MODEL, "--max-tokens=2"]).env("HF_HUB_OFFLINE", "1"), "One");
    assert!(offline.status == Some(0) && !offline.stdout.is_empty(), "{}", offline.stderr);
}

#[test]
fn bench_reports_each_test() {
    let arguments = [
        "bench",
        MODEL,
        "--prefill=8",
        "--decode=2",
        "--depth=0,20",
        "--concurrency=1,2",
        "--repetitions=1",
        "--json",
    ];
    let report = parse(&output_of(&arguments, ""));
    let rows = report["results"].as_array().unwrap();
    let tests: Value =
        rows.iter().map(|row| json!([row["test"], row["depth"], row["concurrency"]])).collect();
    assert_eq!(
        tests,
        json!([["prefill", 0, 1], ["decode", 0, 1], ["decode", 0, 2], ["decode", 20, 1], ["decode", 20, 2]])
    );
    assert!(rows.iter().all(|row| row["tokens_per_second"].as_f64().unwrap() > 0.0));
}

#[test]
fn bad_input_exits_with_status_1_and_names_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let file = path.to_str().unwrap();
    assert_fails(&["run", "--format", "gguf", "-f", file], "", "no such file");
    for (bytes, words) in
        [(&b"<html>"[..], "HTML page"), (b"GGUF\x03\0\0\0\x01", "cut short"), (b"", "empty")]
    {
        std::fs::write(&path, bytes).unwrap();
        for command in ["run", "complete", "pull", "info", "tokenize", "bench"] {
            assert_fails(&[command, "-m", file], "text", words);
        }
    }
    assert_fails(&["run"], "", "name a model");
    assert_fails(&["serve", MODEL, "--port=0", "--max-seqs=0"], "", "invalid `--max-seqs`");
    assert_fails(&["run", MODEL, "--prefix-cache-dir-size=1GiB"], "", "it needs `--prefix-cache-dir`");
    assert_fails(&["complete", MODEL, "--top-p", "7"], "text", "`top_p`");
    assert_fails(&["run", MODEL], "/temp hot", "/temp takes a number");
}
