//! The prefix cache on disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hanzo_engine::{IsqType, PagedCacheType, TextModelBuilder};
use hanzo_engine_backend::Kernels;
use hanzo_engine_cpu::Isa;
use hanzo_engine_formats::DiskCache;

use super::support::{
    Adapted, Recording, Target, Tiny, assert_fails, builder, expected_folder, largest_difference, on,
    reference_tokens, targets,
};

const PROMPT_TOKENS: usize = 300;
/// The prompt's tokens that are in full blocks.
const FULL_BLOCK_TOKENS: usize = 288;

/// Loads a model afresh. Returns its logits after the prompt and three more tokens, and how many tokens were cached.
fn run(builder: TextModelBuilder) -> (Vec<Vec<f32>>, usize) {
    let recording = Recording::default();
    let request = recording.request(&reference_tokens(PROMPT_TOKENS + 3), PROMPT_TOKENS);
    let usage = builder.build_blocking().unwrap().send_completion_request(request).unwrap().usage;
    (recording.rows(), usage.cached_tokens)
}

/// The files of the saved blocks, in order of position.
fn block_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    files.retain(|path| path.metadata().unwrap().len() > 100);
    files.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().modified().unwrap()));
    files
}

#[test]
fn a_restored_prompt_gives_the_same_bits_for_every_kind_of_cache() {
    // The checkpoints of sliding windows and recurrent states are saved a block earlier, where a chat's next turn can start.
    let resumed =
        ["gemma3_text", "qwen3_5_text", "granitemoehybrid"].map(|name| (name, FULL_BLOCK_TOKENS - 16));
    for (name, expected) in
        [("llama", FULL_BLOCK_TOKENS), ("deepseek_v32", FULL_BLOCK_TOKENS)].into_iter().chain(resumed)
    {
        let files = Tiny::named(name).folder();
        for target in targets() {
            let folder = tempfile::tempdir().unwrap();
            let with_disk_cache = || on(target, builder(&files)).with_prefix_cache_dir(folder.path());
            let ((cold, none), (warm, restored)) = (run(with_disk_cache()), run(with_disk_cache()));
            assert_eq!((none, restored), (0, expected), "{name} on {target:?}");
            // A GPU's sums depend on how many tokens a step has.
            let allowed = if matches!(target, Target::Cpu(Kernels::Cpu(_))) { 0.0 } else { 2e-3 };
            let difference = largest_difference(warm.iter().flatten(), &cold.concat());
            assert!(difference <= allowed, "{name} on {target:?} is off by {difference}");
        }
    }
}

#[test]
fn nothing_is_shared_between_weights_quantizations_caches_or_adapters() {
    let adapted = Adapted::named("lora");
    let folder = tempfile::tempdir().unwrap();
    let with_disk_cache = || builder(&adapted.base).with_prefix_cache_dir(folder.path());
    for variant in [
        with_disk_cache(),
        with_disk_cache().with_isq(IsqType::Q8_0),
        with_disk_cache().with_isq(IsqType::Q4_0),
        with_disk_cache().with_cache_type(PagedCacheType::F8E4M3),
        with_disk_cache().with_cache_type(PagedCacheType::Q4),
        with_disk_cache().with_lora(&adapted.source),
        with_disk_cache().with_merged_lora(&adapted.source),
    ] {
        let cold = run(variant.clone());
        let warm = run(variant);
        assert!(cold.0 == warm.0 && (cold.1, warm.1) == (0, FULL_BLOCK_TOKENS), "{} and {}", cold.1, warm.1);
    }
    let weights = adapted.base.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    let last = bytes.len() - 2;
    bytes[last] ^= 1;
    fs::write(weights, bytes).unwrap();
    assert_eq!(run(with_disk_cache()).1, 0);
}

#[test]
fn a_torn_changed_swapped_or_newer_entry_is_computed_again_and_replaced() {
    let files = Tiny::named("llama").folder();
    let folder = tempfile::tempdir().unwrap();
    let with_disk_cache = || builder(&files).with_prefix_cache_dir(folder.path());
    let cold = run(with_disk_cache()).0;
    let saved = block_files(folder.path());
    let intact = fs::read(&saved[5]).unwrap();
    let flipped = |at: usize| [&intact[..at], &[intact[at] ^ 2], &intact[at + 1..]].concat();
    for damaged in
        [Vec::new(), intact[..intact.len() - 1].into(), flipped(4), flipped(99), fs::read(&saved[6]).unwrap()]
    {
        fs::write(&saved[5], damaged).unwrap();
        assert!(run(with_disk_cache()) == (cold.clone(), 5 * 16));
        assert!(fs::read(&saved[5]).unwrap() == intact);
    }
}

#[test]
fn one_run_heals_every_torn_entry() {
    for name in ["llama", "qwen3_5_text"] {
        let files = Tiny::named(name).folder();
        let folder = tempfile::tempdir().unwrap();
        let with_disk_cache = || builder(&files).with_prefix_cache_dir(folder.path());
        let cold = run(with_disk_cache());
        let warm = run(with_disk_cache());
        for block in block_files(folder.path()) {
            fs::File::options().write(true).open(block).unwrap().set_len(200).unwrap();
        }
        assert!(run(with_disk_cache()) == cold, "{name}");
        assert!(warm.1 > 0 && run(with_disk_cache()) == warm, "{name}");
    }
}

#[test]
fn writers_that_share_a_folder_keep_to_its_size_together() {
    const ENTRY_BYTES: u64 = 1040;
    let folder = tempfile::tempdir().unwrap();
    // Each is below the limit by itself.
    let mut caches = [0, 1].map(|_| DiskCache::open(folder.path(), 50 * ENTRY_BYTES).unwrap());
    let mut most = 0;
    for index in 0..90 {
        caches[usize::from(index % 2)].write(&[index; 32], &[index; 1000], SystemTime::now()).unwrap();
        most = most.max(block_files(folder.path()).len());
    }
    assert_eq!(most, 50);

    std::thread::scope(|scope| {
        for (writer, cache) in (0..).zip(&mut caches) {
            scope.spawn(move || {
                for index in 100 + 70 * writer..170 + 70 * writer {
                    cache.write(&[index; 32], &[index; 1000], SystemTime::now()).unwrap();
                }
            });
        }
    });
    assert!((40..=50).contains(&block_files(folder.path()).len()));
}

#[test]
fn the_folder_keeps_to_its_size_and_to_its_own_files() {
    let files = Tiny::named("llama").folder();
    let folder = tempfile::tempdir().unwrap();
    let with_disk_cache = || builder(&files).with_prefix_cache_dir(folder.path());
    let notes = folder.path().join("notes.hzpc");
    fs::write(&notes, "mine").unwrap();
    let cold = run(with_disk_cache()).0;
    let block_bytes = block_files(folder.path())[0].metadata().unwrap().len();
    let (warm, restored) = run(with_disk_cache().with_prefix_cache_dir_bytes(block_bytes * 21 / 2));
    assert!(warm == cold && restored == 10 * 16, "{restored}");
    assert!(block_files(folder.path()).len() <= 10);
    assert_eq!(fs::read(&notes).unwrap(), b"mine");
    assert_fails(builder(&files).with_prefix_cache_dir(notes).build_blocking(), "cannot change");
}

#[test]
fn the_first_version_is_restored_only_by_the_numerics_that_wrote_it() {
    let files = Tiny::of("stored", "model").folder();
    let folder = tempfile::tempdir().unwrap();
    for entry in expected_folder().join("stored/context-version-1").read_dir().unwrap().flatten() {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let portable = || on(Target::Cpu(Kernels::Cpu(Isa::available()[0])), builder(&files));
    let cold = run(portable());
    let mut with_disk_cache = portable().with_prefix_cache_dir(folder.path());
    assert!(run(with_disk_cache.clone()) == cold);
    assert!(run(with_disk_cache.clone()) == (cold.0.clone(), FULL_BLOCK_TOKENS));

    with_disk_cache.config.overrides.numerics_revision = Some(1);
    let (warm, restored) = run(with_disk_cache);
    assert_eq!(restored, 2 * 16);
    assert!(largest_difference(warm.iter().flatten(), &cold.0.concat()) < 1e-3);
}
