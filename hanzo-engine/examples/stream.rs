//! Prints an answer as it is generated, with no async runtime.
//!
//! `cargo run --release --example stream`

use std::io::Write;

use hanzo_engine::{RequestBuilder, TextMessageRole, TextModelBuilder};

fn main() -> anyhow::Result<()> {
    let model =
        TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct").with_logging().build_blocking()?;
    let request = RequestBuilder::new()
        .add_message(TextMessageRole::System, "You answer in verse.")
        .add_message(TextMessageRole::User, "Describe a lighthouse.")
        .set_sampler_seed(7)
        .set_sampler_max_len(100);
    for piece in model.stream_chat_request(request)? {
        print!("{}", piece.text()?);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
