//! AnyMoE: a gate that routes each request to one of a model's adapters.

use hanzo_engine::{AnyMoeGate, GateExamples, TextModelBuilder};

use super::support::{
    Adapted, Recording, Tiny, assert_fails, builder, bytes, expected_folder, logits, reference_tokens,
};

const EXAMPLES: &str = "prompt,expert
12 + 7 = ?,sums
304 * 29 = ?,sums
88 - 41 + 6,sums
(5 + 90) / 13 = ?,sums
\"Dear friend, thank you for the letter\",letters
we miss you and hope to see you soon,letters
with love from all of us at home,letters
please write when you have the time,letters
STOP THE MACHINE NOW,base
DO NOT OPEN THIS DOOR,base
KEEP LEFT AND SLOW DOWN,base
WET PAINT ON THE WALL,base
";
const HELD_OUT: [(&str, &str); 6] = [
    ("61 + 250 = ?", "sums"),
    ("(7 - 3) * 148", "sums"),
    ("give our love to the little ones", "letters"),
    ("the house is so quiet without you", "letters"),
    ("NO ENTRY AT THIS POINT", "base"),
    ("MIND THE LOW STEP", "base"),
];

fn with_experts() -> (TextModelBuilder, [Adapted; 2]) {
    let experts = ["lora", "rslora"].map(Adapted::named);
    let [sums, letters] = &experts;
    let source =
        builder(&sums.base).with_adapter("sums", &sums.source).with_adapter("letters", &letters.source);
    (source, experts)
}

fn read_examples(text: &str) -> hanzo_engine::Result<GateExamples> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    GateExamples::from_path(&file)
}

#[test]
fn held_out_prompts_go_to_the_right_expert() {
    let (source, experts) = with_experts();
    let model = source.clone().build_blocking().unwrap();
    let path = experts[0].base.path().join("gate.json");
    let gate = model.train_gate(read_examples(EXAMPLES).unwrap()).unwrap();
    gate.save(&path).unwrap();
    assert_eq!(AnyMoeGate::from_path(&path).unwrap(), gate);

    let stored = AnyMoeGate::from_path(expected_folder().join("stored/gate-version-1.json")).unwrap();
    for model in [model, source.with_gate(stored).build_blocking().unwrap()] {
        for (prompt, expert) in HELD_OUT {
            assert_eq!(model.route(prompt).unwrap(), expert, "{prompt}");
            let named = Recording::default();
            let tokens = bytes(prompt);
            model
                .send_completion_request(
                    named.request(&tokens, tokens.len()).set_adapters(vec![expert.into()]),
                )
                .unwrap();
            assert!(logits(&model, &tokens) == named.rows()[0], "{prompt}");
        }
        assert_fails(model.unload_adapter("sums"), "one of the gate's experts");
    }
}

#[cfg(feature = "vision")]
#[test]
fn a_chat_with_an_image_goes_to_its_expert() {
    use hanzo_engine::{ModelDType, TextMessageRole, VisionMessages};

    use super::support::{largest_difference, vision_lora};
    use super::vision::{FULL_PRECISION, check_each, noise, run, vision_builder};

    let loras = ["sums", "letters"].map(vision_lora);
    let [sums, letters] = loras.each_ref().map(|lora| lora.path().display().to_string());
    let names = ["gemma3", "idefics3", "llava", "llava_next", "mistral3"];
    check_each(names.into_iter().map(|name| Tiny::of("vision", name)), |tiny| {
        let folder = tiny.folder();
        let base = || vision_builder(&folder).with_dtype(ModelDType::F32);
        let model =
            base().with_adapter("sums", &sums).with_adapter("letters", &letters).build_blocking().unwrap();
        model.train_gate(read_examples(EXAMPLES).unwrap()).unwrap();
        let chat =
            VisionMessages::new().add_image_message(TextMessageRole::User, "12 + 7 = ?", [noise(40, 30)]);
        let routed = run(&model, chat.clone(), &[1]).0.concat();
        let [from_sums, from_letters] = [&sums, &letters].map(|lora| {
            let merged = base().with_merged_lora(lora).build_blocking().unwrap();
            largest_difference(&routed, &run(&merged, chat.clone(), &[1]).0.concat())
        });
        assert!(
            from_sums < FULL_PRECISION && from_letters > 20.0 * FULL_PRECISION,
            "{from_sums} and {from_letters}"
        );
    });
}

#[test]
fn a_fine_tune_is_an_expert_too() {
    let Adapted { tiny, base, source, .. } = &Adapted::named("feed-forward");
    let path = base.path().join("tuned.uqff");
    builder(base)
        .with_dtype(hanzo_engine::ModelDType::F32)
        .with_merged_lora(source)
        .quantize_blocking(&path)
        .unwrap();
    let model = builder(base).with_adapter("tuned", path.display()).build_blocking().unwrap();
    let recordings = [(); 2].map(|()| Recording::default());
    let tokens = reference_tokens(41);
    let requests = recordings
        .iter()
        .zip(["tuned", "base"])
        .map(|(recording, name)| recording.request(&tokens, 41).set_adapters(vec![name.into()]));
    assert!(model.send_completion_batch(requests).iter().all(Result::is_ok));
    for (recording, tiny) in recordings.iter().zip([tiny, &Tiny::named("llama")]) {
        assert!(tiny.rows[3].largest_error(&recording.rows()[0]) < 0.02);
    }
}

#[test]
fn examples_are_read_as_people_save_them() {
    let wanted = format!("{:?}", GateExamples::new().add_example("a, b", "sums").add_example("c", 0));
    for text in [
        "\u{feff}Expert;Prompt\r\nsums;a, b\r\n0;c\r\n;\r\n",
        "prompt,expert\n\"a, b\",sums\nc,0",
        "{\"prompt\": \"a, b\", \"expert\": \"sums\"}\n\n{\"prompt\": \"c\", \"expert\": 0}\n",
        r#"{"rows": [{"prompt": "a, b", "expert": "sums"}, {"prompt": "c", "expert": 0}]}"#,
    ] {
        assert_eq!(format!("{:?}", read_examples(text).unwrap()), wanted);
    }
    assert_fails(read_examples("text,label\na,b"), "`prompt` and `expert`");
    assert_fails(read_examples(r#"[{"prompt": "a"}]"#), "in record 1");
}

#[test]
fn a_gate_that_does_not_fit_is_refused() {
    let (source, experts) = with_experts();
    let stored = expected_folder().join("stored/gate-version-1.json");
    let model = source.build_blocking().unwrap();
    assert_fails(
        model.train_gate(GateExamples::new().add_example("a", "sums").add_example("b", "poems")),
        "`poems` is not one of",
    );
    assert_fails(model.train_gate(GateExamples::new().add_example("a", "sums")), "at least two experts");
    assert_fails(
        builder(&experts[0].base).with_gate(AnyMoeGate::from_path(stored).unwrap()).build_blocking(),
        "`sums` is not loaded",
    );
    let path = experts[0].base.path().join("gate.json");
    for (text, message) in [(r#"{"anymoe_gate_version": 2}"#, "version 2"), ("{}", "not an AnyMoE gate")] {
        std::fs::write(&path, text).unwrap();
        assert_fails(AnyMoeGate::from_path(&path), message);
    }
}
