//! Continues several prompts in one batch, and shows how sure the model was of each first token.
//!
//! `cargo run --release --example batch`

use hanzo_engine::{CompletionRequest, TextModelBuilder};

fn main() -> anyhow::Result<()> {
    let model =
        TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct").with_logging().build_blocking()?;
    let prompts = ["The capital of Peru is", "Water freezes at", "A baby goat is called a"];
    let requests = prompts.map(|prompt| {
        CompletionRequest::new(prompt)
            .set_deterministic_sampler()
            .set_sampler_max_len(4)
            .return_logprobs(true)
    });
    for (prompt, response) in prompts.iter().zip(model.send_completion_batch(requests)) {
        let choice = response?.choices.remove(0);
        let probability = choice.logprobs.unwrap_or_default()[0].chosen.logprob.exp();
        println!("{prompt}: {:?} ({:.0}%)", choice.text, 100.0 * probability);
    }
    Ok(())
}
