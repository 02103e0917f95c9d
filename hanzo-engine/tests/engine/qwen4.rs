//! What Qwen 4 has that other families lack: block-sparse attention, and an n-gram table that stays on disk.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use hanzo_engine::{BlockingModel, ModelDType, Speculation};
use hanzo_engine_cpu::DType;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::architectures::FULL_PRECISION;
use super::speculation::{always_speculating, outputs};
use super::support::{
    Random, Recording, Tiny, assert_fails, builder, largest_difference, logits, reference_tokens,
};

const FLASH_NEXT: &str = "qwen4_exp_text";
const TABLE: &str = "model.layers.1.ple.ple_embedding.ngram_embedding";
const TABLE_FILE: &str = "table.safetensors";
const GGUF_TABLE: &str = "per_layer_token_embd.weight";
const TABLE_COLUMNS: usize = 32;

/// A tensor's name, type, shape and number of bytes.
type Entry = (String, &'static str, [usize; 2], usize);

/// Writes a safetensors file whose data is a hole, and returns it at the start of that.
fn create_safetensors(path: &Path, entries: &[Entry]) -> File {
    let mut header = json!({});
    let mut data_len = 0;
    for (name, dtype, shape, len) in entries {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data_len, data_len + len]});
        data_len += len;
    }
    let header = header.to_string();
    let mut file = File::create(path).unwrap();
    file.set_len((8 + header.len() + data_len) as u64).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file
}

/// The folder of `tiny` with these tensors in the place of its table, and their file, to which their data is to be written.
fn folder_with_table(mut tiny: Tiny, entries: &[Entry]) -> (TempDir, File) {
    tiny.tensors.retain(|tensor| !tensor.name.starts_with(TABLE));
    let folder = tiny.folder_in(DType::BF16, 2);
    let index_path = folder.path().join("model.safetensors.index.json");
    let mut index: Value = serde_json::from_slice(&std::fs::read(&index_path).unwrap()).unwrap();
    for (name, ..) in entries {
        index["weight_map"][name] = json!(TABLE_FILE);
    }
    std::fs::write(index_path, index.to_string()).unwrap();
    let file = create_safetensors(&folder.path().join(TABLE_FILE), entries);
    (folder, file)
}

/// The tiny model's whole table in this type.
fn table_bytes(dtype: DType) -> Vec<u8> {
    let tensors = Tiny::named(FLASH_NEXT).gguf(dtype).unwrap().tensors;
    tensors.into_iter().find(|tensor| tensor.name == GGUF_TABLE).unwrap().bytes
}

/// Changes one of the hash's constants, given each one's index and value.
fn with_constants(mut tiny: Tiny, name: &str, change: impl Fn(i64, i64) -> i64) -> Tiny {
    let tensor = tiny.tensors.iter_mut().find(|tensor| tensor.name.ends_with(name)).unwrap();
    for (index, value) in (0..).zip(tensor.integers.as_mut().unwrap()) {
        *value = change(index, *value);
    }
    tiny
}

fn prompt_logits(builder: hanzo_engine::TextModelBuilder) -> Vec<f32> {
    logits(&builder.build_blocking().unwrap(), &reference_tokens(41))
}

#[cfg(target_os = "linux")]
mod full_size {
    use std::io::{Seek, SeekFrom};

    use hanzo_engine::IsqBits;

    use super::*;
    use crate::architectures::assert_matches;
    use crate::support::{on, targets};

    const SHARDS: usize = 128;
    const ROWS_PER_SHARD: usize = 12_500_000;
    const ROW_BYTES: usize = 2 * TABLE_COLUMNS;
    const HEADS: usize = 4;

    /// A table of 51.2 billion parameters in BF16, as the published one has. Its file is a hole, and takes no room.
    fn folder_with_full_table(tiny: Tiny) -> (TempDir, File) {
        let shape = [ROWS_PER_SHARD, TABLE_COLUMNS];
        let entry =
            |shard| (format!("{TABLE}.shard_{shard}.weight"), "BF16", shape, ROWS_PER_SHARD * ROW_BYTES);
        folder_with_table(tiny, &Vec::from_iter((0..SHARDS).map(entry)))
    }

    /// The size of this process's maps of the table's file, and how much of them is in its memory, both in KiB.
    fn mapped_and_resident(folder: &TempDir) -> [usize; 2] {
        let name = Path::new(folder.path().file_name().unwrap()).join(TABLE_FILE);
        let mut totals = [0; 2];
        let mut is_table = false;
        for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["Size:", kib, _] if is_table => totals[0] += kib.parse::<usize>().unwrap(),
                ["Rss:", kib, _] if is_table => totals[1] += kib.parse::<usize>().unwrap(),
                [range, ..] if !range.ends_with(':') => is_table = line.ends_with(name.to_str().unwrap()),
                _ => {}
            }
        }
        totals
    }

    #[test]
    fn only_the_rows_that_are_looked_up_are_read() {
        const TOKENS: usize = 20;
        // The kernel may map the neighbours of a page that faults, up to this much.
        const KIB_PER_ROW: usize = 128;
        let rows_per_head = (SHARDS * ROWS_PER_SHARD / HEADS) as i64;
        let tiny = with_constants(Tiny::named(FLASH_NEXT), "heads_offsets", |head, _| head * rows_per_head);
        let tiny = with_constants(tiny, "heads_vocab_sizes", |head, _| rows_per_head - 1 - 2 * head);
        let (folder, _) = folder_with_full_table(tiny);
        for target in targets() {
            let model = on(target, builder(&folder)).with_auto_isq(IsqBits::Four).build_blocking().unwrap();
            let [mapped, resident] = mapped_and_resident(&folder);
            assert!(
                mapped >= SHARDS * ROWS_PER_SHARD * ROW_BYTES / 1024,
                "{target:?}: {mapped} KiB are mapped"
            );
            assert_eq!(resident, 0, "{target:?}");

            logits(&model, &reference_tokens(TOKENS));
            let [_, resident] = mapped_and_resident(&folder);
            assert!((1..=TOKENS * HEADS * KIB_PER_ROW).contains(&resident), "{target:?}: {resident} KiB");
        }
    }

    #[test]
    fn rows_near_its_end_and_across_two_shards_match_transformers() {
        let first_row = (SHARDS - 1) * ROWS_PER_SHARD - 100;
        let tiny =
            with_constants(Tiny::named(FLASH_NEXT), "heads_offsets", |_, offset| offset + first_row as i64);
        let (folder, mut file) = folder_with_full_table(tiny.clone());
        file.seek(SeekFrom::Current((first_row * ROW_BYTES) as i64)).unwrap();
        file.write_all(&table_bytes(DType::BF16)).unwrap();
        assert_matches(&tiny, builder(&folder).with_dtype(ModelDType::F32), FULL_PRECISION);
    }
}

#[test]
fn an_fp8_table_is_scaled_as_it_is_read_from_every_format() {
    const SCALE: f32 = 0.125;
    const GGML_F8_E4M3: u32 = 43;
    let len = table_bytes(DType::F32).len() / 4;
    let shape = [len / TABLE_COLUMNS, TABLE_COLUMNS];
    let mut random = Random::new("codes");
    let mut codes = Vec::new();
    let mut floats = Vec::new();
    for _ in 0..len {
        // E4M3 has a sign, an exponent with a bias of 7, and three bits of mantissa.
        let [sign, exponent, mantissa] = [random.below(2), 5 + random.below(4), random.below(8)];
        codes.push((sign << 7 | exponent << 3 | mantissa) as u8);
        let magnitude = (1.0 + mantissa as f32 / 8.0) * (1 << exponent) as f32 / 128.0;
        floats.extend(([SCALE, -SCALE][sign] * magnitude).to_le_bytes());
    }

    let tiny = Tiny::named(FLASH_NEXT);
    let (plain, mut file) =
        folder_with_table(tiny.clone(), &[(format!("{TABLE}.weight"), "F32", shape, 4 * len)]);
    file.write_all(&floats).unwrap();
    let expected = prompt_logits(builder(&plain).with_dtype(ModelDType::F32));

    let entries = [
        (format!("{TABLE}.shard_0.weight"), "F8_E4M3", shape, len),
        (format!("{TABLE}.weight_scale"), "F32", [1, 1], 4),
    ];
    let quantized = tiny.clone().with("quantization_config", json!({"quant_method": "fp8"}));
    let (folder, mut file) = folder_with_table(quantized, &entries);
    file.write_all(&[&codes[..], &SCALE.to_le_bytes()].concat()).unwrap();

    let scratch = tempfile::tempdir().unwrap();
    let mut gguf = tiny.gguf(DType::F32).unwrap();
    let table = gguf.tensors.iter_mut().find(|tensor| tensor.name == GGUF_TABLE).unwrap();
    table.type_id = GGML_F8_E4M3;
    table.bytes = codes;
    gguf.tensors.push(super::support::gguf_tensor(
        "per_layer_token_embd.scale",
        vec![1],
        DType::F32,
        &[SCALE],
    ));

    for source in [folder.path().into(), gguf.save(&scratch, "tiny.gguf")] {
        let uqff = scratch.path().join("tiny.uqff");
        builder(&source).quantize_blocking(&uqff).unwrap();
        for path in [&source, &uqff] {
            let error =
                largest_difference(&prompt_logits(builder(path).with_dtype(ModelDType::F32)), &expected);
            assert!(error < FULL_PRECISION, "{path:?} of {source:?} is off by {error}");
        }
    }
}

#[test]
fn a_quantized_gguf_table_gives_the_values_of_its_blocks() {
    let scratch = tempfile::tempdir().unwrap();
    let logits_with = |dtype: DType, bytes: Vec<u8>| {
        let mut gguf = Tiny::named(FLASH_NEXT).gguf(DType::F32).unwrap();
        let table = gguf.tensors.iter_mut().find(|tensor| tensor.name == GGUF_TABLE).unwrap();
        table.type_id = dtype as u32;
        table.bytes = bytes;
        prompt_logits(builder(&gguf.save(&scratch, &format!("{dtype}.gguf"))))
    };
    let blocks = table_bytes(DType::IQ4_NL);
    let mut values = vec![0.0; table_bytes(DType::F32).len() / 4];
    DType::IQ4_NL.decode(&blocks, &mut values);
    assert!(
        logits_with(DType::IQ4_NL, blocks) == logits_with(DType::F32, bytemuck::cast_slice(&values).to_vec())
    );
}

#[test]
fn attention_is_dense_within_its_budget_and_sparse_beyond() {
    let tiny = Tiny::named(FLASH_NEXT);
    let [sparse, dense] = [tiny.clone(), tiny.with("indexer_budget", 1200)]
        .map(|tiny| builder(&tiny.folder()).build_blocking().unwrap());
    // The budget is 24 positions, and an unfinished group has up to three more.
    assert!(logits(&sparse, &reference_tokens(27)) == logits(&dense, &reference_tokens(27)));
    let beyond = reference_tokens(28);
    assert!(largest_difference(&logits(&sparse, &beyond), &logits(&dense, &beyond)) > 10.0 * FULL_PRECISION);
}

#[test]
fn draft_tokens_and_preemption_leave_the_output_as_it_is() {
    let folder = Tiny::named(FLASH_NEXT).folder();
    let plain = builder(&folder).with_speculation(Speculation::Off).build_blocking().unwrap();
    let speculative = always_speculating(builder(&folder).with_draft_model(folder.path().display()));
    assert!(outputs(&speculative, 6) == outputs(&plain, 1));
    let stats = speculative.stats();
    assert!((1..stats.guessed_tokens).contains(&stats.accepted_guesses), "{stats:?}");

    let tokens = reference_tokens(200);
    let rows = |model: &BlockingModel| {
        let recordings = [(); 4].map(|()| Recording::default());
        let requests = (0..4).map(|index| recordings[index].request(&tokens[index..], 20));
        assert!(model.send_completion_batch(requests).iter().all(Result::is_ok));
        recordings.map(|recording| recording.rows())
    };
    let cramped = builder(&folder).with_prefill_chunk(32).with_context_length(320);
    let cramped = cramped.with_max_cache_bytes(600_000).build_blocking().unwrap();
    assert!(rows(&cramped) == rows(&plain));
    assert!(cramped.stats().preemptions > 0, "{:?}", cramped.stats());
}

#[test]
fn a_lora_on_the_new_projections_gives_what_merging_it_gives() {
    const RANK: usize = 2;
    let targets = [
        ("0.attn_hyper_connection.input_mix_weight_down", 384, 32),
        ("2.mlp_hyper_connection.input_mix_weight_up", 32, 384),
        ("2.mlp_hyper_connection.block_inject_weight", 384, 4),
        ("1.ple.key_proj", 128, 384),
        ("2.self_attn.q_proj", 96, 256),
        ("2.self_attn.indexer.index_qk_proj", 96, 544),
    ];
    let mut entries = Vec::new();
    for (layer, inputs, outputs) in targets {
        for (matrix, shape) in [("A", [RANK, inputs]), ("B", [outputs, RANK])] {
            let name = format!("base_model.model.model.layers.{layer}.lora_{matrix}.weight");
            entries.push((name, "F32", shape, 4 * shape[0] * shape[1]));
        }
    }
    let lora = tempfile::tempdir().unwrap();
    let mut random = Random::new("lora");
    let count = entries.iter().map(|entry| entry.3 / 4).sum();
    let values = Vec::from_iter((0..count).map(|_: usize| (random.below(128) as f32 - 64.0) / 256.0));
    let mut file = create_safetensors(&lora.path().join("adapter_model.safetensors"), &entries);
    file.write_all(bytemuck::cast_slice(&values)).unwrap();
    let config = json!({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK});
    std::fs::write(lora.path().join("adapter_config.json"), config.to_string()).unwrap();

    let folder = Tiny::named(FLASH_NEXT).folder();
    let base = builder(&folder).with_dtype(ModelDType::F32);
    let merged = prompt_logits(base.clone().with_merged_lora(lora.path().display()));
    assert!(
        largest_difference(&prompt_logits(base.clone().with_lora(lora.path().display())), &merged)
            < FULL_PRECISION
    );
    assert!(largest_difference(&prompt_logits(base), &merged) > 0.05);
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let tiny = Tiny::named(FLASH_NEXT);
    for (key, value, words) in [
        ("hc_count", json!(1), "`hc_count`"),
        ("hc_count", json!(3), "hyper_connection"),
        ("output_gate_type", json!("relu"), "`relu`"),
        ("indexer_kv_heads", json!(2), "`indexer_kv_heads`"),
        ("indexer_head_dim", json!(8), "the indexer's heads of 8"),
        ("indexer_budget", json!(25), "groups of 4"),
        ("indexer_compress_ratio", json!(0), "indexer_compress_ratio"),
        ("ple_layer_ids", json!([0]), "`ple_layer_ids` has 0"),
        ("ple_layer_ids", json!([2, 3]), "only a layer with linear attention"),
        ("ple_layer_ids", json!([]), ".ple."),
        ("ngram_size", json!(1), "n-grams of 1 tokens"),
        ("ngram_size", json!(9), "the most is 8"),
        ("ple_conv_kernel_size", json!(1 << 20), "1048576 taps"),
        ("heads_per_ngram", json!(3), "3 heads"),
        ("eos_token_id", json!(null), "`eos_token_id`"),
    ] {
        assert_fails(builder(&tiny.clone().with(key, value).folder()).build_blocking(), words);
    }
    for (name, value) in [("heads_offsets", -1), ("heads_offsets", i64::MAX), ("heads_vocab_sizes", 0)] {
        let damaged = with_constants(tiny.clone(), name, |_, _| value);
        assert_fails(builder(&damaged.folder()).build_blocking(), "the hash of its n-grams");
    }
    let packed = [(format!("{TABLE}.weight"), "U8", [240, TABLE_COLUMNS], 240 * TABLE_COLUMNS)];
    assert_fails(builder(&folder_with_table(tiny, &packed).0).build_blocking(), "U8");
}

#[test]
fn every_key_that_transformers_saves_is_known() {
    // With code of its own, a model gets no benefit of the doubt.
    let tiny = Tiny::named("qwen4_moe_text").with("auto_map", json!({"AutoModel": "modeling.Model"}));
    assert!(tiny.config["number_of_conv_states"].is_u64());
    builder(&tiny.folder()).build_blocking().unwrap();
}

#[test]
fn a_gguf_files_compress_ratio_is_read() {
    let scratch = tempfile::tempdir().unwrap();
    let tiny = Tiny::named(FLASH_NEXT);
    let with_ratios = |ratios: [u32; 3]| {
        let file = tiny.gguf(DType::F32).unwrap().with("qwen4exp.attention.compress_ratios", ratios);
        builder(&file.save(&scratch, "tiny.gguf")).with_dtype(ModelDType::F32)
    };
    let pairs = tiny.clone().with("indexer_compress_ratio", 2).folder();
    let expected = prompt_logits(builder(&pairs).with_dtype(ModelDType::F32));
    assert!(largest_difference(&prompt_logits(with_ratios([0, 0, 2])), &expected) < FULL_PRECISION);
    assert!(largest_difference(&prompt_logits(with_ratios([0, 0, 4])), &expected) > FULL_PRECISION);
    assert_fails(with_ratios([2, 0, 4]).build_blocking(), "compress_ratios");
}
