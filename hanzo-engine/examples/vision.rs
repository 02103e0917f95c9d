//! Describes an image file.

use anyhow::Context;
use hanzo_engine::{Image, IsqType, TextMessageRole, VisionMessages, VisionModelBuilder};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let image = Image::from_path(std::env::args().nth(1).context("name an image file")?);
    let model = VisionModelBuilder::new("HuggingFaceTB/SmolVLM-256M-Instruct")
        .with_isq(IsqType::Q8_0)
        .build()
        .await?;
    let messages =
        VisionMessages::new().add_image_message(TextMessageRole::User, "Describe this image.", [image]);
    let response = model.send_chat_request(messages).await?;
    println!("{}", response.choices[0].message.content.as_deref().unwrap_or_default());
    Ok(())
}
