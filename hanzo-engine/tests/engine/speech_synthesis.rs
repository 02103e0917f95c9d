//! Dia and its codec against transformers.

use std::sync::{Arc, Mutex};

use futures::FutureExt;
use hanzo_engine::{
    AudioInput, BlockingModel, FinishReason, IsqType, Model, ModelDType, ModelKind, Result, Speech,
    SpeechModelBuilder, SpeechRequest,
};
use hanzo_engine_media::sound::AudioReader;
use hanzo_engine_models::pipeline::Pipeline;
use serde_json::{Value, json};

use super::support::{Target, Tiny, assert_fails, items, largest_difference, on, targets, typed};

/// One sample in this many is kept in the expected values.
const KEPT_SAMPLES: usize = 13;
const FRAMES_A_SECOND: f64 = 250.0;

fn load(
    [dia, dac]: [Tiny; 2],
    options: impl FnOnce(SpeechModelBuilder) -> SpeechModelBuilder,
) -> Result<BlockingModel> {
    let [dia, dac] = [dia, dac].map(|tiny| tiny.folder());
    let builder = SpeechModelBuilder::new(dia.path().display()).with_dac_model_id(dac.path().display());
    options(builder.with_threads(1).with_force_cpu().with_dtype(ModelDType::F32)).build_blocking()
}

fn tiny_dia_and_dac() -> [Tiny; 2] {
    ["dia", "dac"].map(|name| Tiny::of("speech", name))
}

fn model() -> BlockingModel {
    load(tiny_dia_and_dac(), |builder| builder).unwrap()
}

fn cases() -> Vec<Value> {
    items(&Tiny::of("speech", "dia").expected["cases"]).to_vec()
}

fn brief(text: &str, frames: usize) -> SpeechRequest {
    SpeechRequest::new(text).with_max_seconds((frames as f64 - 0.5) / FRAMES_A_SECOND)
}

fn request_for(case: &Value) -> SpeechRequest {
    brief(case["text"].as_str().unwrap(), typed(&case["most"]))
        .with_temperature(0.0)
        .with_guidance(typed(&case["guidance"]))
        .with_top_k(typed(&case["top_k"]))
}

fn frames(model: &Model, request: SpeechRequest) -> Vec<Vec<u32>> {
    let worker = model.pipeline(ModelKind::Speech, "speak").unwrap();
    let job = worker.run(move |pipeline, backend, check_cancelled| {
        let Pipeline::Speech(dia) = pipeline else { unreachable!() };
        dia.generate_codes(&request, backend, check_cancelled)
    });
    pollster::block_on(job).unwrap().0
}

fn fault_in(model: &BlockingModel, case: &Value) -> Option<String> {
    let ours = json!(frames(model, request_for(case)));
    if ours != case["frames"] {
        return Some(format!("{} has the codes {ours}, and not {}", case["text"], case["frames"]));
    }
    let speech = model.generate_speech(request_for(case)).unwrap();
    let reason = if case["stops"] == true { FinishReason::Stop } else { FinishReason::Length };
    assert_eq!(
        (speech.samples.len(), speech.sample_rate, speech.finish_reason),
        (typed(&case["len"]), 8000, reason)
    );
    let theirs = typed::<Vec<f32>>(&case["samples"]);
    let error = largest_difference(speech.samples.iter().step_by(KEPT_SAMPLES), &theirs);
    (error > 1e-4).then(|| format!("{} is off by {error}", case["text"]))
}

#[test]
fn codes_and_samples_match_transformers_on_every_target() {
    let mut faults = Vec::new();
    for target in targets() {
        let model = load(tiny_dia_and_dac(), |builder| on(target, builder)).unwrap();
        // The long one takes too long on a software GPU.
        let count = if matches!(target, Target::Gpu(_)) { 3 } else { 4 };
        let found = Vec::from_iter(cases()[..count].iter().filter_map(|case| fault_in(&model, case)));
        faults.extend(found.into_iter().map(|fault| format!("{target:?}: {fault}")));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn quantizing_changes_few_of_the_first_codes() {
    let whole = model();
    let quantized = load(tiny_dia_and_dac(), |builder| builder.with_isq(IsqType::Q8_0)).unwrap();
    // One other code changes all that follow, so each text says only a frame.
    let said = |model: &BlockingModel| {
        let request = |number| brief(&format!("{number} of them"), 1).with_guidance(1.0).with_seed(number);
        Vec::from_iter((0..40).map(|number| frames(model, request(number))))
    };
    let same = said(&whole).into_iter().zip(said(&quantized)).filter(|(a, b)| a == b).count();
    assert!((28..40).contains(&same), "{same} of 40 are the same");
}

#[test]
fn the_same_seed_gives_the_same_samples() {
    let one = model();
    let two = load(tiny_dia_and_dac(), |builder| builder.with_threads(2)).unwrap();
    let say =
        |model: &BlockingModel, text, seed| model.generate_speech(brief(text, 10).with_seed(seed)).unwrap();
    let first = say(&one, "[S1] Hello.", 1);
    assert_ne!(first, say(&one, "[S1] Hello.", 2));
    assert_eq!(first, say(&one, " Hello.\n", 1));
    assert_eq!(first, say(&two, "[S1] Hello.", 1));
}

#[test]
fn a_wav_file_holds_the_pcm_and_reads_back_as_the_samples() {
    let samples = vec![0.0, 1.0, -1.0, 0.25, 3.0];
    let plain = Speech::new(samples, 8000, FinishReason::Stop);
    assert_eq!(plain.to_pcm(), [0, 0, 0xff, 0x7f, 1, 0x80, 0, 0x20, 0xff, 0x7f]);
    assert_fails(plain.resampled(999), "between 1000 and 768000");

    let speech = model().generate_speech(request_for(&cases()[0])).unwrap().resampled(16_000).unwrap();
    assert_eq!(speech.samples.len(), 2 * typed::<usize>(&cases()[0]["len"]));
    assert_eq!(speech.to_wav()[44..], speech.to_pcm());
    let mut recording = AudioReader::open(&AudioInput::from_bytes(speech.to_wav()), 1).unwrap();
    let clipped = Vec::from_iter(speech.samples.iter().map(|sample| sample.clamp(-1.0, 1.0)));
    assert!(largest_difference(recording.peek(usize::MAX).unwrap(), &clipped) < 1e-4);
}

#[test]
fn each_step_is_reported_and_dropping_the_future_stops_the_next() {
    let model = model();
    let cases = cases();
    let steps = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&steps);
    let note = move |done, total| noted.lock().unwrap().push((done, total));
    model.generate_speech(request_for(&cases[0]).with_progress(note)).unwrap();
    assert_eq!(*steps.lock().unwrap(), Vec::from_iter((1..=15).map(|done| (done, 15))));

    let ((report, reports), (hold, held)) = (flume::unbounded(), flume::unbounded::<()>());
    let request = request_for(&cases[3]).with_progress(move |done, _| {
        report.send(done).unwrap();
        held.recv().unwrap_err();
    });
    let mut speech = Box::pin(Model::generate_speech(&model, request));
    assert!(speech.as_mut().now_or_never().is_none());
    assert_eq!(reports.recv(), Ok(1));
    drop(speech);
    drop(hold);
    assert_eq!(reports.iter().count(), 0);
    assert_eq!(fault_in(&model, &cases[0]), None);
}

#[test]
fn what_cannot_be_spoken_is_refused_with_a_reason() {
    let model = model();
    // The first speaker's tag and a space come before it.
    assert!(model.generate_speech(brief(&"é".repeat(63), 1)).is_ok());
    for (request, words) in [
        (brief(" \n", 1), "no text"),
        (brief(&"é".repeat(64), 1), "at most 128 bytes"),
        (brief(&"a".repeat(1 << 20), 1), "at most 128 bytes"),
        (brief("Hi", 1).with_guidance(0.5), "guidance_scale"),
        (brief("Hi", 1).with_temperature(f64::NAN), "temperature"),
        (brief("Hi", 1).with_top_p(1.5), "top_p"),
        (brief("Hi", 0), "max_seconds"),
    ] {
        assert_fails(model.generate_speech(request), words);
    }
    assert_fails(model.transcribe(AudioInput::from_samples([0.5], 8000)), "transcribe");
}

#[test]
fn a_codec_that_does_not_fit_is_refused() {
    for (key, value, words) in [
        ("n_codebooks", json!(2), "do not fit"),
        ("downsampling_ratios", json!([3, 8]), "must be even"),
        ("model_type", json!("llama"), "must be a DAC"),
    ] {
        let [dia, dac] = tiny_dia_and_dac();
        assert_fails(load([dia, dac.with(key, value)], |builder| builder).map(drop), words);
    }
}

#[test]
fn a_setting_that_would_be_dropped_is_refused_by_name() {
    let refused = |change: fn(&mut Tiny, &mut Tiny), name| {
        let [mut dia, mut dac] = tiny_dia_and_dac();
        change(&mut dia, &mut dac);
        assert_fails(load([dia, dac], |builder| builder).map(drop), name);
    };
    refused(
        |dia, _| dia.config["decoder_config"]["rope_parameters"]["rope_type"] = json!("linear"),
        "`decoder_config.rope_parameters.rope_type`",
    );
    refused(
        |dia, _| dia.config["encoder_config"]["sliding_window"] = json!(8),
        "`encoder_config.sliding_window`",
    );
    refused(|dia, _| dia.files["generation_config.json"]["min_p"] = json!(0.1), "`generation_config.min_p`");
    refused(|_, dac| dac.config["use_causal_conv"] = json!(true), "`codec.use_causal_conv`");
}
