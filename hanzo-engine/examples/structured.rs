//! Gets an answer as a Rust value.
//!
//! `cargo run --release --example structured`

use hanzo_engine::{RequestBuilder, TextMessageRole, TextModelBuilder};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Animal {
    name: String,
    legs: u8,
}

fn main() -> anyhow::Result<()> {
    let model =
        TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct").with_logging().build_blocking()?;
    let request = RequestBuilder::new().add_message(
        TextMessageRole::User,
        "Describe a horse as JSON, with its name and its number of legs.",
    );
    let animal: Animal = model.generate_structured(request.set_sampler_max_len(100))?;
    println!("{} has {} legs", animal.name, animal.legs);
    Ok(())
}
