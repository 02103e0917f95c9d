//! In-situ quantization, topologies and importance matrices, and the perplexity measurements that compare them.

use std::collections::BTreeMap;

use hanzo_engine::{Device, IsqType, ModelDType, PerplexityRequest, TextModelBuilder, Topology};
use hanzo_engine_cpu::DType;

use super::architectures::{FULL_PRECISION, assert_matches, relative_error};
use super::support::{Tiny, assert_fails, builder, expected, expected_folder, gpus, typed};

/// How many of the model's parameters each type has once it is quantized.
fn parameters_by_dtype(source: TextModelBuilder) -> BTreeMap<String, u64> {
    let scratch = tempfile::tempdir().unwrap();
    source.write_uqff(scratch.path().join("tiny.uqff")).build_blocking().unwrap().info().parameters.clone()
}

fn calibration_text() -> std::path::PathBuf {
    expected_folder().join("importance/text.txt")
}

#[test]
fn every_isq_type_runs_and_more_bits_are_closer() {
    let tiny = Tiny::named("qwen3");
    let folder = tiny.folder();
    let error = |name: &str| relative_error(&tiny, builder(&folder).with_isq(name.parse().unwrap()));
    let ladder = ["AFQ2", "AFQ3", "AFQ4", "AFQ6", "AFQ8"].map(error);
    assert!(ladder.is_sorted_by(|a, b| a > b) && ladder[0] < 1.0 && ladder[4] < 0.04, "{ladder:?}");
    for (name, limit) in
        [("HQQ4", ladder[1]), ("HQQ8", ladder[3]), ("F8Q8", ladder[3]), ("F8E4M3", ladder[2])]
    {
        assert!(error(name) < limit, "{name} is off by {}", error(name));
    }
    // llama.cpp's MXFP4 is off by 0.509.
    for (name, limit) in [("MXFP4", 0.55), ("IQ4_NL", 0.25)] {
        assert!((ladder[3]..limit).contains(&error(name)), "{name} is off by {}", error(name));
    }
}

#[test]
fn an_isq_name_gives_the_type_that_it_names() {
    let folder = Tiny::of("stored", "model").folder();
    for name in ["AFQ8", "HQQ4", "HQQ8", "F8E4M3", "F8Q8"] {
        let source = builder(&folder).with_isq(name.parse().unwrap());
        let types = parameters_by_dtype(source);
        // Two of the layer's seven matrices are half as high.
        assert!(types[name] >= 6 * 64 * 64, "{name}: {types:?}");
    }
}

#[test]
fn hqq_and_fp8_give_the_values_of_their_references() {
    let reference = expected("isq");
    let weights: Vec<f32> = typed(&reference["weights"]);
    let rounded = |dtype: DType| {
        let mut values = vec![0.0; weights.len()];
        dtype.decode(&dtype.test_weights(&weights), &mut values);
        values
    };
    let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>();
    // HQQ's scales and offsets are rounded to F16 here.
    for (dtype, tolerance) in [(DType::F8E4M3, 1e-4), (DType::HQQ4, 0.03), (DType::HQQ8, 0.2)] {
        let ours = rounded(dtype);
        let theirs: Vec<f32> = typed(&reference[dtype.to_string()]);
        for ((ours, theirs), weights) in ours.chunks(64).zip(theirs.chunks(64)).zip(weights.chunks(64)) {
            let difference = distance(ours, theirs);
            let error = distance(theirs, weights);
            assert!(
                difference < tolerance * error,
                "{dtype} is {difference} from a reference that is off by {error}"
            );
        }
    }
    // AFQ8 has 256 even levels over each group's range, and the scales of F8Q8 are FP8 values over 448.
    for (ours, weights) in rounded(DType::AFQ8).chunks(64).zip(weights.chunks(64)) {
        let range = weights.iter().copied().fold(0.0, f32::max) - weights.iter().copied().fold(0.0, f32::min);
        assert!(ours.iter().zip(weights).all(|(ours, weight)| (ours - weight).abs() < 0.51 * range / 255.0));
    }
    DType::F8Q8.read_blocks(&DType::F8Q8.test_weights(&weights), |_, block| {
        let is_scale = |byte| half::f16::from_f32(hanzo_engine_cpu::widen_e4m3(byte) / 448.0) == block.scale;
        assert!((1..127).any(is_scale), "{}", block.scale);
    });
}

#[test]
fn a_topology_sets_types_by_range_and_by_name_in_either_form() {
    const LAYER: u64 = 96 * (2 * 128 + 2 * 64 + 3 * 160);
    const DOWN: u64 = 96 * 160;
    let folder = Tiny::named("llama").folder();
    for name in ["topology-version-1.toml", "topology.yml"] {
        let source = builder(&folder)
            .with_isq(IsqType::Q8_0)
            .with_topology_from_path(expected_folder().join("stored").join(name));
        let types = parameters_by_dtype(source.unwrap());
        assert_eq!(
            [types["Q4_0"], types["Q5_1"], types["Q8_0"]],
            [LAYER - DOWN, 2 * DOWN, LAYER - DOWN + 2 * 263 * 96],
            "{name}"
        );
    }
    let one_layer_exempt = "isq = 8\n[[layers]]\nrange = 1\nisq = 'none'".parse().unwrap();
    assert_eq!(
        parameters_by_dtype(builder(&folder).with_topology(one_layer_exempt))["Q8_0"],
        LAYER + 2 * 263 * 96
    );
}

#[test]
fn a_topology_places_layers_and_matrices() {
    let tiny = Tiny::named("qwen3_moe");
    let folder = tiny.folder();
    for gpu in gpus().into_iter().chain([Device::Cpu]) {
        let text = format!(
            "[[layers]]\nrange = 1\ndevice = '{gpu}'\n[[layers]]\npattern = 'experts|k_proj'\ndevice = 'cpu'"
        );
        let placed = builder(&folder).with_topology(text.parse().unwrap()).with_dtype(ModelDType::F32);
        assert_eq!(placed.clone().build_blocking().unwrap().layer_devices(), [Device::Cpu, gpu]);
        assert_matches(&tiny, placed, FULL_PRECISION);
    }
}

#[test]
fn a_wrong_topology_is_refused() {
    for (text, message) in [
        ("", "sets no `isq`"),
        ("version = 2\nisq = 4", "version 2"),
        ("[[layers]]\nisq = 4", "either a `range` or a `pattern`"),
        ("[[layers]]\nrange = '3-1'\nisq = 4", "`3-1` is not a layer"),
        ("[[layers]]\npattern = '('\nisq = 4", "not a regular expression"),
        ("0-1:\n  isq: Q9K", "`Q9K` is not one of"),
        ("0-1:\n  quant: Q4K", "unknown field `quant`"),
        ("0-1:\n  device: auto", "must be named"),
        (&format!("0-1: {}", "[".repeat(100_000)), "brackets"),
    ] {
        assert_fails(text.parse::<Topology>(), message);
    }
    let folder = Tiny::named("llama").folder();
    for (text, message) in [("2-4: {isq: Q4K}", "names layer 2"), ("/w1/: {isq: Q4K}", "matches no tensor")] {
        assert_fails(builder(&folder).with_topology(text.parse().unwrap()).build_blocking(), message);
    }
}

#[test]
fn a_proposed_topology_fits_its_budget_and_uses_it() {
    let folder = Tiny::named("llama").folder();
    let bytes = |budget: u64| {
        let topology = builder(&folder).propose_topology_blocking(budget).unwrap().parse().unwrap();
        let size = |(name, count): (String, u64)| {
            DType::ALL.into_iter().find(|dtype| dtype.to_string() == name).unwrap().bytes_for(count as usize)
                as u64
        };
        let bytes: u64 =
            parameters_by_dtype(builder(&folder).with_topology(topology)).into_iter().map(size).sum();
        assert!(bytes <= budget, "{bytes} is over {budget}");
        bytes
    };
    assert!([160_000, 185_000, 215_000, 300_000].map(bytes).is_sorted_by(|a, b| a < b));
    assert_fails(builder(&folder).propose_topology_blocking(1000), "even at two bits");
}

#[test]
fn perplexity_and_divergence_match_llama_perplexity() {
    let theirs = expected("importance/perplexity");
    let folder = Tiny::named("llama").folder();
    let [base, other] =
        [Tiny::named("llama").folder(), Tiny::named("llama").with("rope_theta", 100.0).folder()]
            .map(|folder| builder(&folder).with_dtype(ModelDType::F32).build_blocking().unwrap());
    let request =
        PerplexityRequest::new(std::fs::read_to_string(calibration_text()).unwrap()).with_chunk_tokens(128);
    let ours = other.perplexity(request.clone().with_base(&base)).unwrap();
    let divergence = ours.divergence.unwrap();
    for (key, value) in [
        ("perplexity", ours.perplexity),
        ("standard_error", ours.standard_error),
        ("base_perplexity", divergence.base_perplexity),
        ("kl_divergence", divergence.kl_divergence),
        ("same_top_token", divergence.same_top_token),
    ] {
        assert!(
            (value / typed::<f64>(&theirs[key]) - 1.0).abs() < 0.005,
            "{key} is {value}, and not {}",
            theirs[key]
        );
    }
    let model = builder(&folder).build_blocking().unwrap();
    assert_eq!(model.perplexity(request.clone().with_max_chunks(2)).unwrap().tokens, 2 * 63);
    assert_fails(model.perplexity(request.with_chunk_tokens(5000)), "4 to 1023 tokens");
    assert_fails(model.perplexity(PerplexityRequest::new("Too short")), "give more text");
}

#[test]
fn importance_from_llama_imatrix_or_from_its_text_lowers_the_divergence() {
    let tiny = Tiny::named("llama");
    let scratch = tempfile::tempdir().unwrap();
    let folder = tiny.folder();
    let gguf = tiny.gguf(DType::F32).unwrap().save(&scratch, "tiny.gguf");
    let request =
        PerplexityRequest::new(std::fs::read_to_string(calibration_text()).unwrap()).with_chunk_tokens(128);
    let request = request.with_base(&builder(&folder).build_blocking().unwrap());
    let kl_divergence = |builder: TextModelBuilder| {
        builder
            .with_isq(IsqType::Q4_1)
            .build_blocking()
            .unwrap()
            .perplexity(request.clone())
            .unwrap()
            .divergence
            .unwrap()
            .kl_divergence
    };
    for source in [folder.path(), &gguf] {
        let [newer, older] = ["imatrix.gguf", "imatrix.dat"].map(|name| {
            kl_divergence(builder(source).with_imatrix(expected_folder().join("importance").join(name)))
        });
        let unguided = kl_divergence(builder(source));
        let calibrated = kl_divergence(builder(source).with_calibration_file(calibration_text()));
        // Random weights use their inputs almost evenly, so there is little to gain.
        assert!(
            [newer, older, calibrated].iter().all(|&guided| guided < 0.97 * unguided),
            "{newer}, {older} and {calibrated}, against {unguided}"
        );
    }
}

#[test]
fn importance_that_cannot_be_used_is_refused() {
    let folder = Tiny::named("llama").folder();
    let imatrix = expected_folder().join("importance/imatrix.gguf");
    let quantized = || builder(&folder).with_isq(IsqType::Q4_0);
    assert_fails(builder(&folder).with_imatrix(imatrix.clone()).build_blocking(), "only guides quantization");
    assert_fails(quantized().with_imatrix(calibration_text()).build_blocking(), "not an importance matrix");
    assert_fails(
        quantized().with_imatrix(imatrix.clone()).with_calibration_file(calibration_text()).build_blocking(),
        "cannot be given with",
    );
    let other = Tiny::of("stored", "model").folder();
    assert_fails(
        builder(&other).with_isq(IsqType::Q4_0).with_imatrix(imatrix).build_blocking(),
        "made for another model",
    );
}

#[test]
fn experts_and_hybrids_can_be_calibrated() {
    for name in ["qwen3_moe", "qwen3_next", "deepseek_v3", "gpt_oss"] {
        let tiny = Tiny::named(name).steady();
        let error = relative_error(
            &tiny,
            builder(&tiny.folder()).with_isq(IsqType::Q5_1).with_calibration_file(calibration_text()),
        );
        // Without importance, llama.cpp is off by 0.169 on DeepSeek.
        assert!(error < 0.169, "{name} is off by {error}");
    }
}
