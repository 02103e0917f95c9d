//! The prefix cache on disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hanzo_engine_backend::Kernels;
use hanzo_engine_cpu::Isa;
use hanzo_engine_formats::DiskCache;

use super::support::{
    Adapted, Recording, Target, Tiny, assert_fails, builder, expected_folder, largest_difference, on,
    reference_tokens, targets,
};
use crate::{IsqType, PagedCacheType, TextModelBuilder};

const PROMPT: usize = 300;
const WHOLE_PAGES: usize = 288;

/// A new model's logits after the prompt and three more tokens, and how many of the prompt's it did not compute.
fn run(builder: TextModelBuilder) -> (Vec<Vec<f32>>, usize) {
    let recording = Recording::default();
    let request = recording.request(&reference_tokens(PROMPT + 3), PROMPT);
    let usage = builder.build_blocking().unwrap().send_completion_request(request).unwrap().usage;
    (recording.rows(), usage.cached_tokens)
}

/// The pages' files, from the first.
fn pages(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    files.retain(|path| path.metadata().unwrap().len() > 100);
    files.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().modified().unwrap()));
    files
}

#[test]
fn a_restored_prompt_gives_the_same_bits_for_every_kind_of_cache() {
    // Windows and recurrent states are saved a page earlier, where a chat's next turn can start.
    let resumed = ["gemma3_text", "qwen3_5_text", "granitemoehybrid"].map(|name| (name, WHOLE_PAGES - 16));
    for (name, expected) in [("llama", WHOLE_PAGES), ("deepseek_v32", WHOLE_PAGES)].into_iter().chain(resumed)
    {
        let files = Tiny::named(name).folder();
        for target in targets() {
            let folder = tempfile::tempdir().unwrap();
            let saving = || on(target, builder(&files)).with_prefix_cache_dir(folder.path());
            let ((cold, none), (warm, restored)) = (run(saving()), run(saving()));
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
    let (adapted, folder) = (Adapted::named("lora"), tempfile::tempdir().unwrap());
    let saving = || builder(&adapted.base).with_prefix_cache_dir(folder.path());
    for variant in [
        saving(),
        saving().with_isq(IsqType::Q8_0),
        saving().with_isq(IsqType::Q4_0),
        saving().with_cache_type(PagedCacheType::F8E4M3),
        saving().with_lora(&adapted.source),
        saving().with_merged_lora(&adapted.source),
    ] {
        let (cold, warm) = (run(variant.clone()), run(variant));
        assert!(cold.0 == warm.0 && (cold.1, warm.1) == (0, WHOLE_PAGES), "{} and {}", cold.1, warm.1);
    }
    let weights = adapted.base.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    let last = bytes.len() - 2;
    bytes[last] ^= 1;
    fs::write(weights, bytes).unwrap();
    assert_eq!(run(saving()).1, 0);
}

#[test]
fn a_torn_changed_swapped_or_newer_entry_is_computed_again_and_replaced() {
    let (files, folder) = (Tiny::named("llama").folder(), tempfile::tempdir().unwrap());
    let saving = || builder(&files).with_prefix_cache_dir(folder.path());
    let cold = run(saving()).0;
    let pages = pages(folder.path());
    let sound = fs::read(&pages[5]).unwrap();
    let flipped = |at: usize| [&sound[..at], &[sound[at] ^ 2], &sound[at + 1..]].concat();
    for damaged in
        [Vec::new(), sound[..sound.len() - 1].into(), flipped(4), flipped(99), fs::read(&pages[6]).unwrap()]
    {
        fs::write(&pages[5], damaged).unwrap();
        assert!(run(saving()) == (cold.clone(), 5 * 16));
        assert!(fs::read(&pages[5]).unwrap() == sound);
    }
}

#[test]
fn one_run_heals_every_torn_entry() {
    for name in ["llama", "qwen3_5_text"] {
        let (files, folder) = (Tiny::named(name).folder(), tempfile::tempdir().unwrap());
        let saving = || builder(&files).with_prefix_cache_dir(folder.path());
        let (cold, warm) = (run(saving()), run(saving()));
        for page in pages(folder.path()) {
            fs::File::options().write(true).open(page).unwrap().set_len(200).unwrap();
        }
        assert!(run(saving()) == cold, "{name}");
        assert!(warm.1 > 0 && run(saving()) == warm, "{name}");
    }
}

#[test]
fn writers_that_share_a_folder_keep_to_its_size_together() {
    const ENTRY_BYTES: u64 = 1040;
    let folder = tempfile::tempdir().unwrap();
    // Each is below the limit by itself.
    let mut archives = [0, 1].map(|_| DiskCache::open(folder.path(), 50 * ENTRY_BYTES).unwrap());
    let mut most = 0;
    for index in 0..90 {
        archives[usize::from(index % 2)].write(&[index; 32], &[index; 1000], SystemTime::now()).unwrap();
        most = most.max(pages(folder.path()).len());
    }
    assert_eq!(most, 50);

    std::thread::scope(|scope| {
        for (writer, archive) in (0..).zip(&mut archives) {
            scope.spawn(move || {
                for index in 100 + 70 * writer..170 + 70 * writer {
                    archive.write(&[index; 32], &[index; 1000], SystemTime::now()).unwrap();
                }
            });
        }
    });
    assert!((40..=50).contains(&pages(folder.path()).len()));
}

#[test]
fn the_folder_keeps_to_its_size_and_to_its_own_files() {
    let (files, folder) = (Tiny::named("llama").folder(), tempfile::tempdir().unwrap());
    let (saving, notes) =
        (|| builder(&files).with_prefix_cache_dir(folder.path()), folder.path().join("notes.hzpc"));
    fs::write(&notes, "mine").unwrap();
    let cold = run(saving()).0;
    let page_bytes = pages(folder.path())[0].metadata().unwrap().len();
    let (warm, restored) = run(saving().with_prefix_cache_dir_bytes(page_bytes * 21 / 2));
    assert!(warm == cold && restored == 10 * 16, "{restored}");
    assert!(pages(folder.path()).len() <= 10);
    assert_eq!(fs::read(&notes).unwrap(), b"mine");
    assert_fails(builder(&files).with_prefix_cache_dir(notes).build_blocking(), "cannot change");
}

#[test]
fn the_first_version_is_restored_only_by_the_numerics_that_wrote_it() {
    let (files, folder) = (Tiny::of("stored", "model").folder(), tempfile::tempdir().unwrap());
    for entry in expected_folder().join("stored/context-version-1").read_dir().unwrap().flatten() {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let portable = || on(Target::Cpu(Kernels::Cpu(Isa::available()[0])), builder(&files));
    let (cold, mut saving) = (run(portable()), portable().with_prefix_cache_dir(folder.path()));
    assert!(run(saving.clone()) == cold);
    assert!(run(saving.clone()) == (cold.0.clone(), WHOLE_PAGES));

    saving.config.overrides.numerics_revision = Some(1);
    let (warm, restored) = run(saving);
    assert_eq!(restored, 2 * 16);
    assert!(largest_difference(warm.iter().flatten(), &cold.0.concat()) < 1e-3);
}
