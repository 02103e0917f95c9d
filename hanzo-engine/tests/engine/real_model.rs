//! SmolLM2-135M-Instruct, which is downloaded on first use.

use hanzo_engine::{IsqType, ModelDType, RequestBuilder, TextMessageRole, TextModelBuilder};
use serde_json::Value;

use super::support::{REAL_MODEL, builder, expected, items, typed};

fn ask(message: &str) -> RequestBuilder {
    RequestBuilder::new()
        .add_message(TextMessageRole::User, message)
        .set_deterministic_sampler()
        .set_sampler_max_len(12)
}

fn assert_logprobs_match_transformers(builder: TextModelBuilder, longest_prompt: usize) {
    let model = builder.with_dtype(ModelDType::F32).build_blocking().unwrap();
    let expected = expected("smollm2");
    assert!(items(&expected["chats"]).iter().any(|chat| typed::<usize>(&chat["prompt_tokens"]) > 1000));
    let fits = |chat: &&Value| typed::<usize>(&chat["prompt_tokens"]) <= longest_prompt;
    for chat in items(&expected["chats"]).iter().filter(fits) {
        let mut response = model
            .send_chat_request(ask(chat["message"].as_str().unwrap()).set_sampler_topn_logprobs(3))
            .unwrap();
        let choice = response.choices.remove(0);
        assert_eq!(response.usage.prompt_tokens, chat["prompt_tokens"]);
        assert_eq!(choice.message.content.unwrap(), chat["answer"]);
        let ours: Vec<_> = choice.logprobs.unwrap().into_iter().flat_map(|entry| entry.top).collect();
        let (tokens, logprobs) =
            (typed::<Vec<Vec<u32>>>(&chat["tokens"]), typed::<Vec<Vec<f32>>>(&chat["logprobs"]));
        assert_eq!(ours.iter().map(|top| top.token).collect::<Vec<_>>(), tokens.concat());
        let errors = ours.iter().zip(logprobs.concat()).map(|(top, theirs)| (top.logprob - theirs).abs());
        let error = errors.max_by(f32::total_cmp).unwrap();
        assert!(error < 1e-3, "off by {error}");
    }
}

#[test]
fn logprobs_match_transformers_in_short_and_long_chats() {
    assert_logprobs_match_transformers(builder(REAL_MODEL), usize::MAX);
}

#[cfg(feature = "gpu")]
#[test]
fn logprobs_match_transformers_on_a_gpu_whole_or_half() {
    let working = super::support::gpus();
    for gpu in hanzo_engine::SystemInfo::gpus().into_iter().filter(|gpu| working.contains(&gpu.device)) {
        // lavapipe reads two tokens a second.
        let longest_prompt = if gpu.is_software { 100 } else { usize::MAX };
        for layers in [-1, 15] {
            let builder = builder(REAL_MODEL).with_device(gpu.device).with_n_gpu_layers(layers);
            assert_logprobs_match_transformers(builder, longest_prompt);
        }
    }
}

#[test]
fn the_quantized_model_still_knows_the_answer() {
    let model = builder(REAL_MODEL).with_isq(IsqType::Q4K).build_blocking().unwrap();
    let response = model.send_chat_request(ask("What is the capital of France?")).unwrap();
    assert!(response.choices[0].message.content.as_ref().unwrap().contains("Paris"), "{response:?}");
}
