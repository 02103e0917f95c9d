//! Models whose cache does not keep every position: those with recurrent layers, or with sliding windows.

use hanzo_engine::{BlockingModel, RequestBuilder, Speculation, TextMessageRole, TextMessages};

use super::speculation::{always_speculating, outputs};
use super::support::{Recording, Tiny, assert_fails, builder, bytes, logits, reference_tokens, scripted};

const MODELS: [&str; 4] = ["qwen3_5_text", "granitemoehybrid", "gemma3_text", "lfm3"];
/// Like Qwen's, this template opens the reasoning itself, and leaves that out of the turns that have been answered.
const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n";

/// The logits of a scripted answer, and how many of the prompt's tokens were computed.
fn answer(model: &BlockingModel, turns: &[&str]) -> (Vec<Vec<f32>>, usize) {
    let roles = [TextMessageRole::User, TextMessageRole::Assistant].into_iter().cycle();
    let opening = TextMessages::new().add_message(TextMessageRole::System, "Be brief. ".repeat(15));
    let chat = roles.zip(turns).fold(opening, |chat, (role, text)| chat.add_message(role, text));
    let recording = Recording::default();
    let request = scripted(recording.of(RequestBuilder::from(chat)), &bytes(REPLY));
    let usage = model.send_chat_request(request).unwrap().usage;
    (recording.rows(), usage.prompt_tokens - usage.cached_tokens)
}

const REPLY: &str = "Let me think about this for quite a long while.</think>It is on the shelf.";

#[test]
fn a_chat_is_computed_from_its_last_answer_and_an_edit_gives_the_cold_result() {
    let [first, second, edited] =
        ["jar", "tin", "box"].map(|thing| format!("Where is the {thing}? ").repeat(6));
    // All that follows the start of the last answer, and less than two blocks before it.
    let latest = "It is on the shelf.".len() + "<user>\n".len() + 2 + "<assistant>\n<think>\n".len() + 2 * 16;
    for name in MODELS {
        let folder = Tiny::named(name).folder();
        let builder = builder(&folder).with_chat_template(TEMPLATE);
        let warm = builder.clone().build_blocking().unwrap();
        let cold = builder.with_prefix_cache_n(None).build_blocking().unwrap();
        for (turns, most_computed) in [
            (vec![&first[..]], usize::MAX),
            (vec![&first, REPLY, &second], latest + second.len()),
            (vec![&first, REPLY, &second, REPLY, "And?"], latest + 4),
            (vec![&first, REPLY, &edited], latest + edited.len()),
            // Only the system prompt is shared, and all but its last block is found.
            (vec!["Hello."], 16 + 2 + "<user>\nHello.".len() + "<assistant>\n<think>\n".len()),
        ] {
            let (logits, computed) = answer(&warm, &turns);
            assert!(logits == answer(&cold, &turns).0, "{name}, {} turns", turns.len());
            assert!(computed <= most_computed, "{name} computed {computed} tokens of {} turns", turns.len());
        }
    }
}

#[test]
fn draft_tokens_leave_the_output_as_it_is_whichever_model_is_the_hybrid() {
    let plain = Tiny::named("llama").folder();
    for name in MODELS {
        let hybrid = Tiny::named(name).folder();
        for (folder, draft, least_accepted) in
            [(&hybrid, None, 0.01), (&hybrid, Some(&hybrid), 0.5), (&plain, Some(&hybrid), 0.0)]
        {
            let expected =
                outputs(&builder(folder).with_speculation(Speculation::Off).build_blocking().unwrap(), 1);
            let mut speculative = builder(folder);
            if let Some(draft) = draft {
                speculative = speculative.with_draft_model(draft.path().display());
            }
            let model = always_speculating(speculative);
            assert!([1, 6].into_iter().all(|batch_size| outputs(&model, batch_size) == expected), "{name}");
            let stats = model.stats();
            assert!(stats.accepted_guesses < stats.guessed_tokens, "{name}: {stats:?}");
            assert!(
                stats.accepted_guesses as f64 >= least_accepted * stats.generated_tokens as f64,
                "{name}: {stats:?}"
            );
        }
    }
}

#[test]
fn preempted_requests_give_the_same_bits() {
    for (name, cache_bytes) in MODELS
        .into_iter()
        .zip([270_000, 150_000, 150_000, 270_000])
        .chain([("deepseek_v32", 150_000), ("llama", 170_000)])
    {
        let folder = Tiny::named(name).folder();
        let cramped = builder(&folder).with_prefill_chunk(32).with_context_length(320);
        let cramped = cramped.with_max_cache_bytes(cache_bytes).build_blocking().unwrap();
        // The four grow to 800 tokens in all, which is more than the cache holds.
        let tokens = reference_tokens(200);
        let rows = |model: &BlockingModel| {
            let recordings = [(); 4].map(|()| Recording::default());
            let requests = (0..4).map(|index| recordings[index].request(&tokens[index..], 20));
            assert!(model.send_completion_batch(requests).iter().all(Result::is_ok));
            recordings.map(|recording| recording.rows())
        };
        let roomy = builder(&folder).build_blocking().unwrap();
        assert!(rows(&cramped) == rows(&roomy), "{name}");
        assert!(
            cramped.stats().preemptions > 0 && roomy.stats().preemptions == 0,
            "{name}: {:?}",
            cramped.stats()
        );
        assert!(cramped.stats().cache_allocated_bytes <= cache_bytes, "{name}: {:?}", cramped.stats());
        assert_fails(builder(&folder).with_max_cache_bytes(1000).build_blocking(), "holds 0 tokens");
    }
}

#[test]
fn sliding_windows_free_their_old_blocks_and_latent_attention_keeps_only_its_latents() {
    let allocated = |name: &str| {
        let model = builder(&Tiny::named(name).folder()).with_prefill_chunk(32).build_blocking().unwrap();
        model.send_completion_request(Recording::default().request(&reference_tokens(1008), 500)).unwrap();
        model.stats().cache_allocated_bytes
    };
    // Two layers of F16, for 1,008 positions.
    assert_eq!(allocated("llama"), 2 * 2 * 1008 * 2 * 64);
    assert_eq!(allocated("deepseek_v3"), 2 * 2 * 1008 * (32 + 16));
    assert!(allocated("mistral-window") <= allocated("llama") / 8);
}

#[test]
fn a_sequence_that_outgrows_its_rope_goes_on_as_a_long_prompt_would() {
    let folder = Tiny::named("phi3").folder();
    let tokens = reference_tokens(262);
    let model = always_speculating(builder(&folder));
    let recording = Recording::default();
    model.send_completion_request(recording.request(&tokens, 250)).unwrap();
    assert_eq!((model.stats().preemptions, recording.rows().len()), (1, 13));
    let cold = builder(&folder).with_prefix_cache_n(None).build_blocking().unwrap();
    for (len, row) in (250..).zip(recording.rows()) {
        assert!(row == logits(&cold, &tokens[..len]), "after {len} tokens");
    }
}
