//! Loads a model at four bits and asks it one question.
//!
//! `cargo run --release --example chat`

use hanzo_engine::{IsqType, TextMessageRole, TextMessages, TextModelBuilder};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct")
        .with_isq(IsqType::Q4K)
        .with_logging()
        .build()
        .await?;
    let messages = TextMessages::new().add_message(TextMessageRole::User, "Why is the sea salty?");
    let response = model.send_chat_request(messages).await?;
    println!("{}", response.choices[0].message.content.as_deref().unwrap_or_default());
    Ok(())
}
