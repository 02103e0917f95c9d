//! Whisper against transformers, and recordings as people save them.

mod decoding;
// It shares its recordings with the tests of chat models that hear.
#[cfg(feature = "vision")]
mod parakeet;

use std::collections::BTreeMap;
use std::f64::consts::TAU;
use std::path::Path;
use std::sync::LazyLock;

use hanzo_engine::{
    AudioInput, BlockingModel, IsqType, ModelDType, Segment, SpeechModelBuilder, Transcription,
    TranscriptionRequest,
};
use hanzo_engine_media::sound::{AudioReader, SAMPLE_RATE, decode_audio, resample};
use hanzo_engine_models::audio::whisper::encoder::FeatureExtractor;
use serde_json::{Value, json};

use super::support::{
    Random, Tiny, assert_fails, expected, expected_folder, items, largest_difference, on, targets, typed,
};

const REAL_WHISPER: &str = "openai/whisper-tiny";

/// The samples of each of the recordings.
static DECODED: LazyLock<BTreeMap<String, Vec<f32>>> = LazyLock::new(|| {
    let decode = |name: String| (name.clone(), decode_audio(&AudioInput::from_path(path_of(&name))).unwrap());
    items(&expected("speech/recordings")["files"]).iter().map(|file| decode(typed(&file["name"]))).collect()
});

fn path_of(name: &str) -> std::path::PathBuf {
    expected_folder().join("speech").join(name)
}

fn builder(path: &(impl AsRef<Path> + ?Sized)) -> SpeechModelBuilder {
    SpeechModelBuilder::new(path.as_ref().display()).with_threads(1).with_force_cpu()
}

fn tiny_whisper() -> BlockingModel {
    builder(&Tiny::of("speech", "whisper").folder()).build_blocking().unwrap()
}

fn audio(samples: impl Into<Vec<f32>>) -> AudioInput {
    AudioInput::from_samples(samples, SAMPLE_RATE as u32)
}

/// A rising tone in noise, which fades. The reference script makes the same.
fn whistle(hertz: f64, len: usize) -> Vec<f32> {
    let mut random = Random::new("noise");
    let sample = |at: usize| {
        let time = at as f64 / SAMPLE_RATE as f64;
        let noise = random.below(256) as f64 / 1280.0 - 0.1;
        ((0.5 * (TAU * hertz * time * (1.0 + time)).sin() + noise) * (-9.0 * time).exp()) as f32
    };
    (0..len).map(sample).collect()
}

/// `format` is 1 for integers and 3 for floats.
fn wav(format: u32, channels: u32, rate: u32, bits: u32, data: &[u8]) -> Vec<u8> {
    let frame = channels * bits / 8;
    let len = data.len() as u32;
    let fields = [16, channels << 16 | format, rate, rate * frame, bits << 16 | frame].map(u32::to_le_bytes);
    let [file_len, data_len] = [len + 36, len].map(u32::to_le_bytes);
    [b"RIFF", &file_len[..], b"WAVEfmt ", fields.as_flattened(), b"data", &data_len, data].concat()
}

fn root_mean_square(samples: &[f32]) -> f32 {
    (samples.iter().map(|sample| sample * sample).sum::<f32>() / samples.len() as f32).sqrt()
}

fn request_for(case: &Value) -> TranscriptionRequest {
    let part = |part: &Value| match part.as_str() {
        Some(name) => DECODED[name].clone(),
        None => vec![0.0; typed::<usize>(part) * SAMPLE_RATE],
    };
    let request =
        TranscriptionRequest::new(audio(Vec::from_iter(items(&case["parts"]).iter().flat_map(part))))
            .with_timestamps(case["timestamps"] == true)
            .with_translation(case["translates"] == true)
            .with_prompt(case["prompt"].as_str().unwrap_or(""));
    match case["language"].as_str() {
        Some(language) => request.with_language(language),
        None => request,
    }
}

fn real_whisper() -> BlockingModel {
    builder(REAL_WHISPER).with_dtype(ModelDType::F32).build_blocking().unwrap()
}

/// A sum of white noises, each of which changes half as often as the last. The reference script makes the same.
fn pink_noise(volume: f64, seconds: usize) -> Vec<f32> {
    const OCTAVES: usize = 10;
    let mut sums = vec![0.0; seconds * SAMPLE_RATE];
    for octave in 0..OCTAVES {
        let mut random = Random::new(&format!("octave {octave}"));
        for run in sums.chunks_mut(1 << octave) {
            let level = random.below(256) as f64 / 127.5 - 1.0;
            for sum in run {
                *sum += level;
            }
        }
    }
    sums.into_iter().map(|sum| (volume * sum / OCTAVES as f64) as f32).collect()
}

#[test]
fn noise_has_no_words_as_in_faster_whisper() {
    let model = real_whisper();
    for case in items(&expected("speech/decoding")["noises"]) {
        let request =
            TranscriptionRequest::new(audio(pink_noise(typed(&case["volume"]), typed(&case["seconds"]))));
        let ours = model.transcribe(request.with_timestamps(case["seconds"] == 30)).unwrap();
        assert_eq!((json!(ours.text), ours.language), (case["text"].clone(), None), "{case}");
    }
}

#[test]
fn noise_decides_no_language() {
    let samples = [pink_noise(0.03, 30), DECODED["spanish.mp3"].clone()].concat();
    let ours = real_whisper().transcribe(audio(samples)).unwrap();
    assert_eq!(ours.language.as_deref(), Some("es"));
    assert_eq!(ours.text, expected("speech/recordings")["transcripts"][4]["text"]);
}

#[test]
fn a_loop_is_decoded_again_and_always_gives_the_same_text() {
    let theirs = &expected("speech/decoding")["refusal"];
    assert!(typed::<usize>(&theirs["greedy_words"]) > 100, "this recording no longer makes Whisper loop");
    let model = real_whisper();
    let [ours, again] =
        [(); 2].map(|()| model.transcribe(AudioInput::from_path(path_of("refusal.ogg"))).unwrap());
    assert_eq!(ours, again);
    // The draws differ from faster-whisper's, so only the start and the length of the text can be compared.
    for text in [&ours.text, theirs["with_fallback"].as_str().unwrap()] {
        let words = Vec::from_iter(text.split_whitespace());
        assert!(text.starts_with("No") && (6..25).contains(&words.len()), "{text}");
    }
}

#[test]
fn the_speech_after_a_loop_is_kept() {
    // The recording has a second sentence, of which whisper-tiny gets the sounds but seldom the words.
    let has_second_sentence = |text: &str| {
        let words = text.split(|letter: char| !letter.is_alphabetic());
        words.filter(|word| !word.is_empty() && !word.eq_ignore_ascii_case("no")).count() >= 3
    };
    assert!(has_second_sentence(expected("speech/decoding")["refusal"]["with_fallback"].as_str().unwrap()));
    let model = real_whisper();
    for seed in 0..4 {
        let request =
            TranscriptionRequest::new(AudioInput::from_path(path_of("refusal.ogg"))).with_seed(seed);
        let text = model.transcribe(request).unwrap().text;
        assert!(has_second_sentence(&text), "seed {seed}: {text}");
    }
}

#[test]
fn a_fine_tune_is_decoded_in_the_language_of_its_generation_config() {
    let tone = || TranscriptionRequest::new(audio(whistle(300.0, 12_000)));
    let [english, german] =
        ["en", "de"].map(|code| tiny_whisper().transcribe(tone().with_language(code)).unwrap());
    assert_ne!(english.language, german.language);
    for (key, value, stated) in [
        ("language", json!("German"), &german),
        ("language", json!("<|de|>"), &german),
        ("language", json!("en"), &english),
        ("forced_decoder_ids", json!([[1, 261], [2, 263]]), &german),
        ("forced_decoder_ids", json!([[1, 260], [2, 263]]), &english),
    ] {
        let mut tiny = Tiny::of("speech", "whisper");
        tiny.files["generation_config.json"][key] = value;
        let model = builder(&tiny.folder()).build_blocking().unwrap();
        assert_eq!(model.transcribe(tone()).unwrap(), *stated);
        assert_eq!(model.transcribe(tone().with_language("en")).unwrap(), english);
    }
}

#[test]
fn a_setting_that_would_be_dropped_is_refused_by_name() {
    for (file, key, value, name) in [
        ("config.json", "tie_word_embeddings", json!(false), "`tie_word_embeddings`"),
        ("config.json", "encoder_sliding_window", json!(64), "`encoder_sliding_window`"),
        (
            "generation_config.json",
            "repetition_penalty",
            json!(1.2),
            "`generation_config.repetition_penalty`",
        ),
        (
            "generation_config.json",
            "condition_on_prev_tokens",
            json!(true),
            "`generation_config.condition_on",
        ),
        ("generation_config.json", "language", json!("french"), "`language` = french"),
        ("preprocessor_config.json", "dither", json!(0.1), "`feature_extractor.dither`"),
        ("preprocessor_config.json", "chunk_length", json!(30), "`feature_extractor.chunk_length`"),
    ] {
        let mut tiny = Tiny::of("speech", "whisper");
        let config = if file == "config.json" { &mut tiny.config } else { &mut tiny.files[file] };
        config[key] = value;
        assert_fails(builder(&tiny.folder()).build_blocking(), name);
    }
}

#[test]
fn words_are_timed_as_transformers_times_them() {
    let model = real_whisper();
    for case in items(&expected("speech/decoding")["timed"]) {
        let ours = model.transcribe(request_for(case).with_word_timestamps(true)).unwrap();
        let theirs: Vec<(f64, f64, String)> = typed(&case["words"]);
        assert!(ours.words.iter().map(|word| &word.text).eq(theirs.iter().map(|word| &word.2)), "{ours:?}");
        for (word, (start, end, _)) in ours.words.iter().zip(theirs) {
            // Our decoder and resampler are not FFmpeg's and soxr's, which may move a boundary by one frame.
            let error = (word.start - start).abs().max((word.end - end).abs());
            assert!(error < 0.021, "{word:?} should be from {start} to {end} in {}", case["parts"]);
        }
    }
}

#[test]
fn the_real_model_writes_what_transformers_writes() {
    let model = real_whisper();
    let mut faults = Vec::new();
    for case in items(&expected("speech/recordings")["transcripts"]) {
        let ours = model.transcribe(request_for(case)).unwrap();
        let hundredths = |seconds: f64| (seconds * 100.0).round() / 100.0;
        let timed = |part: &Segment| json!([hundredths(part.start), hundredths(part.end), part.text]);
        let segments = Value::from_iter(ours.segments.iter().map(timed));
        if ours.text != case["text"]
            || json!(ours.language) != case["spoken"]
            || case.get("segments").is_some_and(|theirs| *theirs != segments)
        {
            faults.push(format!("{case}\n{:?} {segments}", ours.language));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_real_model_still_hears_when_it_is_quantized() {
    let case = &expected("speech/recordings")["transcripts"][0];
    // A full stop and a comma are almost equally likely in it.
    let letters = |text: &str| text.to_lowercase().replace(['.', ','], "");
    for isq in [IsqType::Q8_0, IsqType::Q4K] {
        let model = builder(REAL_WHISPER).with_isq(isq).build_blocking().unwrap();
        let ours = model.transcribe(request_for(case)).unwrap().text;
        assert_eq!(letters(&ours), letters(case["text"].as_str().unwrap()), "{isq:?}");
    }
}

#[test]
fn a_tiny_model_writes_what_transformers_writes_on_every_target() {
    let tiny = Tiny::of("speech", "whisper");
    let mut faults = Vec::new();
    let folder = tiny.folder();
    for target in targets() {
        let model = on(target, builder(&folder)).with_dtype(ModelDType::F32).build_blocking().unwrap();
        for case in items(&tiny.expected["cases"]) {
            let ours = model.transcribe(audio(whistle(typed(&case["hertz"]), 12_000))).unwrap().text;
            faults.extend((ours != case["text"]).then(|| format!("{target:?} writes {ours} for {case}")));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_seed_decides_the_draws() {
    let model = tiny_whisper();
    let tone = TranscriptionRequest::new(audio(whistle(300.0, 12_000)));
    let [first, again, other] =
        [1, 1, 2].map(|seed| model.transcribe(tone.clone().with_temperature(2.0).with_seed(seed)).unwrap());
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn spectrograms_match_transformers() {
    for case in items(&expected("speech/recordings")["spectrograms"]) {
        let mel = FeatureExtractor::new(&Value::Null, typed(&case["bands"])).unwrap();
        let frames = mel.log_mel(&whistle(700.0, typed(&case["len"])), SAMPLE_RATE);
        let error = largest_difference(frames.iter().step_by(53), &typed::<Vec<f32>>(&case["values"]));
        assert!(error < 1e-4, "{} bands are off by {error}", case["bands"]);
    }
}

#[test]
fn each_format_is_as_long_and_as_loud_as_ffmpeg_and_soxr_make_it() {
    let mut faults = Vec::new();
    for file in items(&expected("speech/recordings")["files"]) {
        let name = typed::<String>(&file["name"]);
        let theirs = typed::<Vec<f32>>(&file["loudness"]);
        let samples = &DECODED[&name];
        let ours = Vec::from_iter(samples.chunks_exact(SAMPLE_RATE / 4).map(root_mean_square));
        let error = largest_difference(&ours, &theirs);
        let excess = samples.len().abs_diff(typed(&file["len"]));
        if error > 1e-3 || excess > 1 {
            faults.push(format!("{name} is off by {error}, and by {excess} samples"));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn resampling_keeps_the_tones_that_fit_and_removes_the_others() {
    let mut faults = Vec::new();
    let pairs = [8000, 11_025, 22_050, 44_100, 48_000, 192_000, 768_000].map(|from| [from, SAMPLE_RATE]);
    for [from, to] in pairs.into_iter().chain([[44_100, 24_000], [1000, SAMPLE_RATE]]) {
        let len = from * 400 / from.min(to);
        let highest = from.min(to) as f64 / 2.0;
        for hertz in [0.05, 0.8, 1.1]
            .map(|share| share * highest)
            .into_iter()
            .filter(|hertz| 2.0 * hertz < from as f64)
        {
            let angle = |at: usize, rate: usize| TAU * hertz * at as f64 / rate as f64;
            let tone = Vec::from_iter((0..len).map(|at| angle(at, from).sin() as f32));
            let ours = resample(&tone, from, to).unwrap();
            assert_eq!(ours.len(), (len * to).div_ceil(from));
            // The middle half holds a whole number of cycles of each tone that fits.
            let middle = ours.len() / 4..ours.len() / 4 * 3;
            let [sine, cosine] = [f64::sin, f64::cos].map(|wave| {
                let sum: f64 = middle.clone().map(|at| f64::from(ours[at]) * wave(angle(at, to))).sum();
                2.0 * sum / middle.len() as f64
            });
            let (height, lead) = if hertz < highest { (1.0, cosine.atan2(sine)) } else { (0.0, 0.0) };
            let ideal =
                Vec::from_iter(middle.clone().map(|at| (height * (angle(at, to) + lead).sin()) as f32));
            let error = largest_difference(&ours[middle], &ideal);
            let shift = lead / angle(1, from.min(to));
            if error > 1e-2 || shift.abs() > 1.0 {
                faults.push(format!(
                    "{hertz} Hz from {from} to {to} is off by {error}, and {shift} samples early"
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn wav_files_of_any_depth_have_their_channels_averaged() {
    let theirs = whistle(300.0, 500);
    for (format, channels, bits) in [(1, 1, 8), (1, 2, 16), (1, 6, 24), (1, 1, 32), (3, 2, 32)] {
        let encode = |sample: f32| match (format, bits) {
            (3, _) => sample.to_le_bytes().to_vec(),
            (_, 8) => vec![(sample * 128.0 + 128.0) as u8],
            _ => ((sample * 2_f32.powi(31)) as i32).to_le_bytes()[4 - bits as usize / 8..].to_vec(),
        };
        let gains: &[f32] = if channels == 1 { &[1.0] } else { &[0.5, 1.5].repeat(channels as usize / 2) };
        let data = Vec::from_iter(
            theirs.iter().flat_map(|sample| gains.iter().flat_map(move |gain| encode(sample * gain))),
        );
        let ours = decode_audio(&AudioInput::from_bytes(wav(format, channels, 16_000, bits, &data))).unwrap();
        let error = largest_difference(&ours, &theirs);
        assert!(error <= 2_f32.powi(1 - bits.min(22) as i32), "{bits} bits are off by {error}");
    }
}

#[test]
fn a_recording_with_nothing_in_it_has_no_words() {
    let model = tiny_whisper();
    for (recording, duration) in [
        (audio([]), 0.0),
        (AudioInput::from_bytes(wav(1, 1, 8000, 16, &[])), 0.0),
        (AudioInput::from_bytes(wav(1, 2, 8000, 16, &[0; 8000])), 0.25),
        (audio(vec![1e-5; 40_000]), 2.5),
        (audio(vec![f32::NAN; 8000]), 0.5),
    ] {
        let mut silence = Transcription::default();
        silence.duration = duration;
        assert_eq!(model.transcribe(recording).unwrap(), silence);
    }
    let wild = model.transcribe(audio([f32::INFINITY, -1e30, f32::NAN, 1.0])).unwrap();
    assert_eq!(wild.duration, 4.0 / SAMPLE_RATE as f64);
}

#[test]
fn what_cannot_be_heard_is_refused_with_a_reason() {
    let model = tiny_whisper();
    let file = AudioInput::from_bytes;
    let tone = TranscriptionRequest::new(audio(whistle(300.0, 800)));
    let cases: [(TranscriptionRequest, _); _] = [
        (file(Vec::new()).into(), "the file is empty"),
        (file(b"This is no recording. ".repeat(99)).into(), "WAV, MP3, FLAC"),
        (file(wav(1, 1, 8000, 16, &[])[..30].to_vec()).into(), "cut short"),
        (file(wav(1, 0, 8000, 16, &[1; 64])).into(), "audio"),
        (file(wav(1, 1, 0, 16, &[1; 64])).into(), "audio"),
        (file(wav(1, 1, 1, 16, &[1; 64])).into(), "its rate is 1 Hz"),
        (AudioInput::from_samples([0.5], 0).into(), "its rate is 0 Hz"),
        (AudioInput::from_path(path_of("absent.wav")).into(), "absent.wav"),
        (tone.clone().with_language("fr"), "knows only: de, en"),
        (tone.clone().with_language("English"), "a code such as"),
        (tone.clone().with_word_timestamps(true), "no `alignment_heads`"),
        (tone.with_temperature(f64::NAN), "between 0 and 2"),
    ];
    let faults =
        Vec::from_iter(cases.into_iter().filter_map(|(request, words)| match model.transcribe(request) {
            Err(error @ hanzo_engine::Error::InvalidArgument { .. }) if error.to_string().contains(words) => {
                None
            }
            outcome => Some(format!("{outcome:?} does not say `{words}`")),
        }));
    assert!(faults.is_empty(), "{faults:#?}");
    assert_fails(model.generate_speech("Hello"), "speak");
    assert_fails(Tiny::model().transcribe(audio([0.5])), "transcribe");
}

#[test]
fn a_file_that_is_cut_short_or_damaged_gives_what_it_still_has() {
    let mut faults = Vec::new();
    for name in ["spanish.mp3", "sentence.flac", "sentence.ogg"] {
        let whole = &DECODED[name];
        let bytes = std::fs::read(path_of(name)).unwrap();
        let half = bytes.len() / 2;
        let mut damaged = bytes.clone();
        damaged[half..half + 300].fill(0x55);
        for (harm, bytes, least) in [("cut", bytes[..half].to_vec(), 0.2), ("damaged", damaged, 0.7)] {
            let start = ..SAMPLE_RATE / 2;
            match decode_audio(&AudioInput::from_bytes(bytes)) {
                Ok(ours) if ours.len() as f64 > least * whole.len() as f64 && ours[start] == whole[start] => {
                }
                outcome => faults.push(format!("{name}, {harm}: {:?}", outcome.map(|ours| ours.len()))),
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    // Its index is at its end.
    let bytes = std::fs::read(path_of("sentence.m4a")).unwrap();
    assert_fails(decode_audio(&AudioInput::from_bytes(&bytes[..bytes.len() / 2])), "audio");
}

#[test]
fn a_long_recording_is_read_only_as_far_as_is_needed_and_only_up_to_the_limit() {
    let mut recording = AudioReader::open(&audio(vec![0.0; 100 * SAMPLE_RATE]), 1).unwrap();
    assert_eq!(recording.peek(40 * SAMPLE_RATE).unwrap().len(), 40 * SAMPLE_RATE);
    recording.skip(40 * SAMPLE_RATE);
    assert_fails(recording.peek(40 * SAMPLE_RATE).map(<[f32]>::len), "over the limit");
}

#[test]
fn subtitles_have_the_times_and_keep_their_shape_whatever_is_said() {
    let segments = [(0.0, 1.9996, "Fish & <chips>"), (59.5, 3723.04, "one\n\ntwo --> three")]
        .map(|(start, end, text)| Segment::new(start, end, text.into()));
    let mut transcription = Transcription::default();
    transcription.segments = segments.into();
    assert_eq!(
        transcription.to_srt(),
        "1\n00:00:00,000 --> 00:00:02,000\nFish & <chips>\n\n\
         2\n00:00:59,500 --> 01:02:03,040\none two -- > three\n\n"
    );
    assert_eq!(
        transcription.to_vtt(),
        "WEBVTT\n\n00:00:00.000 --> 00:00:02.000\nFish &amp; &lt;chips&gt;\n\n\
         00:00:59.500 --> 01:02:03.040\none two --&gt; three\n\n"
    );
    assert_eq!(Transcription::default().to_vtt(), "WEBVTT\n\n");
}
