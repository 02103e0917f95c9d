//! An agent that looks things up in a folder. The engine runs its tools until it has an answer.
//!
//! `cargo run --release --example agent -- "How many lines does Cargo.toml have?"`

use hanzo_engine::{IsqBits, RequestBuilder, TextMessageRole, TextModelBuilder, Tool, ToolError, Toolbox};
use serde_json::json;

#[derive(serde::Deserialize)]
struct File {
    name: String,
}

fn count_lines(File { name }: File) -> Result<String, ToolError> {
    let is_here = std::fs::read_dir(".")?.flatten().any(|entry| entry.file_name() == *name);
    if !is_here {
        return Err(format!("there is no file {name} in this folder").into());
    }
    Ok(format!("{name} has {} lines.", std::fs::read_to_string(&name)?.lines().count()))
}

fn main() -> anyhow::Result<()> {
    let question = std::env::args().nth(1).unwrap_or("How many lines does Cargo.toml have?".into());
    let tool = Tool::new("count_lines").with_description("Counts the lines of a file").with_parameters(
        json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}),
    );
    let toolbox = Toolbox::new().with_callback(tool, count_lines).with_max_rounds(3).with_approval(|call| {
        println!("-> {}({})", call.function.name, call.function.arguments);
        Ok(())
    });
    let model = TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct")
        .with_auto_isq(IsqBits::Eight)
        .with_toolbox(toolbox)
        .with_logging()
        .build_blocking()?;

    let chat = RequestBuilder::new().add_message(TextMessageRole::User, question).set_deterministic_sampler();
    let response = model.send_chat_request(chat.set_sampler_max_len(300))?;
    println!("{}", response.choices[0].message.content.as_deref().unwrap_or_default());
    Ok(())
}
