//! Has the model call a tool, and gives it the result.
//!
//! `cargo run --release --example tools`

use hanzo_engine::{RequestBuilder, TextMessageRole, TextModelBuilder, Tool, ToolChoice};
use serde_json::json;

fn main() -> anyhow::Result<()> {
    let model =
        TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct").with_logging().build_blocking()?;
    let tides = Tool::new("high_tide")
        .with_description("Gives the time of the next high tide at a port")
        .with_parameters(
            json!({"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}),
        );
    let mut chat = RequestBuilder::new()
        .add_message(TextMessageRole::User, "When is high tide in Brest?")
        .set_tools(vec![tides])
        .set_tool_choice(ToolChoice::Named("high_tide".into()))
        .set_deterministic_sampler()
        .set_sampler_max_len(100);

    let message = model.send_chat_request(chat.clone())?.choices.remove(0).message;
    chat = chat.push(message.clone());
    for call in message.tool_calls.unwrap_or_default() {
        println!("{}({})", call.function.name, call.function.arguments);
        chat = chat.add_tool_message("The next high tide is at 16:40.", call.id);
    }
    let answer = model.send_chat_request(chat.set_tool_choice(ToolChoice::None))?;
    println!("{}", answer.choices[0].message.content.as_deref().unwrap_or_default());
    Ok(())
}
