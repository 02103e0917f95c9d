//! GPU kernels index without bounds checks, so the host must refuse any index or size that is outside a buffer.

use burn::tensor::Tensor;
use hanzo_engine::Error;
use hanzo_engine_backend::gpu::raw::{Adapter, AttentionMetadata, KernelChoice, SegmentTable, StateSlots};
use hanzo_engine_backend::{
    Backend, GpuOptions, GroupIds, GroupedSource, LinearSource, RowLists, Sparsity, gpu,
};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_cpu::{
    Activation, AttentionParams, CacheType, DType, MatrixSource, Recurrence, RecurrenceInputs,
};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE, LatentReads, Router, RouterScoring, StateSegment};

use crate::support::{assert_fails, gpus};

fn on_each_gpu(test: impl Fn(&dyn Backend)) {
    for device in gpus() {
        let backend = gpu::open(device, 1, GpuOptions::default()).unwrap().backend;
        gpu::with_stream(|| test(&*backend));
    }
}

#[track_caller]
fn assert_refused<T>(reason: &str, launch: impl FnOnce() -> T) {
    let outcome = catch_panic(Error::Device, || {
        launch();
        Ok(())
    });
    assert_fails(outcome, &format!("refused before reaching the GPU: {reason}"));
}

fn ones(backend: &dyn Backend, rows: usize, width: usize) -> Tensor<2> {
    backend.upload(vec![1.0; rows * width], width)
}

fn vector(backend: &dyn Backend, len: usize) -> Tensor<1> {
    ones(backend, 1, len).reshape([len])
}

fn span(start: usize, len: usize, block_table: &[u32]) -> [AttentionSpan<'_>; 1] {
    [AttentionSpan { start, len, lookahead: 0, block_table }]
}

#[test]
fn attention_stays_within_its_cache() {
    on_each_gpu(|backend| {
        let rows = |count| ones(backend, count, 16);
        let params = AttentionParams::for_head_dim(8);
        let mut cache = backend.new_kv_cache(CacheType::F32, 2, 8);
        assert_refused("KV block 0 is out of range", || cache.write(&span(0, 1, &[0]), [rows(1), rows(1)]));
        cache.grow(4, 4).unwrap();

        for block in [4, 1 << 28, u32::MAX] {
            let reason = format!("KV block {block} is out of range, as there are 4");
            assert_refused(&reason, || cache.write(&span(0, 1, &[block]), [rows(1), rows(1)]));
            assert_refused(&reason, || {
                cache.paged_attention(&span(KV_BLOCK_SIZE, 1, &[block, 0]), rows(1), params, None)
            });
        }
        assert_refused("a span ends at", || cache.write(&span(KV_BLOCK_SIZE, 1, &[0]), [rows(1), rows(1)]));
        assert_refused("a span ends at", || cache.write(&span(usize::MAX, 1, &[0]), [rows(1), rows(1)]));
        let two = span(0, 2, &[3]);
        assert_refused("the keys must be", || cache.write(&two, [rows(3), rows(2)]));
        assert_refused("the values must be", || cache.write(&two, [rows(2), rows(1)]));
        assert_refused("queries must be", || cache.paged_attention(&two, rows(3), params, None));
        assert_refused("the spans have no tokens", || cache.paged_attention(&[], rows(2), params, None));
        assert_refused("the sinks must be", || {
            cache.paged_attention(&two, rows(2), params, Some(vector(backend, 1)))
        });
        let empty_window = AttentionParams { window: Some(0), ..params };
        assert_refused("the window is empty", || cache.paged_attention(&two, rows(2), empty_window, None));

        // The last block is usable, a block beyond the span's end is not looked at, and the refusals did no harm.
        let means = cache.write_and_attend(&span(0, 2, &[3, 99]), [rows(2), rows(2), rows(2)], params, None);
        let means = backend.download(means).unwrap();
        assert!(means.len() == 32 && means.iter().all(|mean| (mean - 1.0).abs() < 1e-5), "{means:?}");
    });
}

#[test]
fn entries_are_copied_within_their_cache() {
    on_each_gpu(|backend| {
        let mut slots = backend.new_state_slots(64);
        slots.grow(2, 2).unwrap();
        assert_refused("64 words from 128 are outside", || slots.read_entry(2, &mut [0; 256]));
        assert_refused("64 words from 128 are outside", || slots.write_entry(2, &[0; 256]));
        assert_refused("the new words must be", || slots.write_entry(1, &[0; 260]));
        assert_refused("a cache of 128 words cannot shrink", || slots.grow(3, 1));
        assert_refused("a buffer of 4294967296 words is too large", || slots.grow(1 << 26, 1 << 26));
    });
}

#[test]
fn a_cuda_graph_takes_only_block_tables_and_slots_that_its_launches_could() {
    if gpus().is_empty() {
        return;
    }
    gpu::with_stream(|| {
        // Looking for a driver that is not there can panic.
        let cuda = catch_panic(Error::Device, || Ok(Adapter::cuda())).unwrap_or_default();
        let mut adapters = cuda.into_iter().chain(Adapter::wgpu());
        let gpu = adapters.find_map(|adapter| adapter.open(KernelChoice::Portable).ok()).unwrap();
        let table = gpu.upload_attention_metadata(AttentionMetadata::new(&span(0, 1, &[0])));
        let row = gpu.upload(vec![1.0_f32; 16]);
        for block_count in [4, 8] {
            let mut cache = gpu.new_kv_cache(CacheType::F32, 2, 8);
            gpu.grow_kv_cache(&mut cache, block_count).unwrap();
            gpu.write_kv_cache(&cache, &table.clone(), [&row, &row]);
        }
        table.check_replacement(&AttentionMetadata::new(&span(KV_BLOCK_SIZE, 1, &[2, 3])));
        assert_refused("KV block 4 is out of range", || {
            table.check_replacement(&AttentionMetadata::new(&span(0, 1, &[4])))
        });
        assert_refused("a CUDA graph was captured for", || {
            table.check_replacement(&AttentionMetadata::new(&span(0, 2, &[0])))
        });

        let table_of = |len, to| SegmentTable::new(&[StateSegment { len, from: None, to }]);
        let segments = gpu.upload_segments(table_of(1, 0));
        let mut slots = StateSlots::new(16);
        gpu.grow_slots(&mut slots, 2).unwrap();
        gpu.causal_conv1d(&slots, &segments, &row, &gpu.upload(vec![1.0_f32; 48]));
        segments.check_replacement(&table_of(1, 1));
        assert_refused("slot 2 is out of range", || segments.check_replacement(&table_of(1, 2)));
        assert_refused("a CUDA graph was captured for", || segments.check_replacement(&table_of(2, 0)));
    });
}

#[test]
fn latent_attention_stays_within_its_cache() {
    on_each_gpu(|backend| {
        let rows = |count| ones(backend, count, 8);
        let reads =
            |row, second| RowLists::from(LatentReads { rows: vec![0, row], tokens: vec![0..1, second] });
        let mut cache = backend.new_latent_cache(CacheType::F32, 8);
        cache.grow(1, 1).unwrap();
        let beyond = KV_BLOCK_SIZE as u32;
        let reason = format!("cache row {beyond} is out of range");

        assert_refused(&reason, || cache.write(&reads(beyond, 0..2), rows(2)));
        assert_refused("the values must be", || cache.write(&reads(1, 0..2), rows(1)));
        assert_refused(&reason, || cache.attend(&reads(beyond, 0..2), rows(2), 8, 1.0));
        assert_refused("a token reads 0..3", || cache.attend(&reads(1, 0..3), rows(2), 8, 1.0));
        assert_refused("a token reads no rows", || cache.attend(&reads(1, 1..1), rows(2), 8, 1.0));
        assert_refused("queries must be", || cache.attend(&reads(1, 0..2), rows(3), 8, 1.0));
        assert_refused("a value of 9", || cache.attend(&reads(1, 0..2), rows(2), 9, 1.0));

        let select = |row, weights, top_k| {
            cache.select(
                &reads(row, 0..2),
                rows(2),
                ones(backend, 2, weights),
                Sparsity { top_k, group_size: 1 },
            )
        };
        assert_refused(&reason, || select(beyond, 1, 1));
        assert_refused("the weights must be", || select(1, 3, 1));
        assert_refused("0 groups of 1 rows cannot be kept", || select(1, 1, 0));
    });
}

#[test]
fn a_convolution_stays_within_its_slots() {
    on_each_gpu(|backend| {
        let mut slots = backend.new_state_slots(3 * 4);
        slots.grow(2, 2).unwrap();
        let mut convolve = |from, to, tokens, taps| {
            slots.causal_conv1d(
                &[StateSegment { len: 2, from, to }],
                ones(backend, tokens, 4),
                vector(backend, taps).unsqueeze(),
            )
        };
        assert_refused("slot 2 is out of range", || convolve(None, 2, 2, 20));
        assert_refused("slot 2 is out of range", || convolve(Some(2), 1, 2, 20));
        assert_refused("the inputs must be", || convolve(None, 1, 1, 20));
        for taps in [8, 21, 22] {
            assert_refused(&format!("{taps} taps do not suit"), || convolve(None, 1, 2, taps));
        }
    });
}

#[test]
fn a_recurrence_stays_within_its_slots_and_inputs() {
    on_each_gpu(|backend| {
        let shape = Recurrence { heads: 2, key_heads: 1, key_dim: 4, value_dim: 8, is_tiled: false };
        let mut slots = backend.new_state_slots(shape.state_len());
        slots.grow(2, 2).unwrap();
        let mut scan = |to, shape, lens: [usize; 6]| {
            let [queries, keys, values, time_steps, betas, head_params] =
                lens.map(|len| ones(backend, 1, len));
            let inputs = RecurrenceInputs {
                qkv: [queries, keys, values],
                time_steps,
                betas: Some(betas),
                head_params,
            };
            slots.scan(&[StateSegment { len: 1, from: None, to }], shape, inputs)
        };
        let lens = [4, 4, 16, 2, 2, 6];
        assert_refused("slot 2 is out of range", || scan(2, shape, lens));
        assert_refused("2 heads cannot be shared", || scan(1, Recurrence { key_heads: 3, ..shape }, lens));
        assert_refused("a state of", || scan(1, Recurrence { key_dim: 400, ..shape }, lens));
        for (index, name) in
            ["queries", "keys", "values", "time steps", "betas", "head parameters"].iter().enumerate()
        {
            let mut short = lens;
            short[index] -= 1;
            assert_refused(&format!("the {name} must be"), || scan(1, shape, short));
        }
    });
}

#[test]
fn matmuls_stay_within_their_weights_and_inputs() {
    on_each_gpu(|backend| {
        let values = [1.0; 24];
        let matrix = |rows: usize, columns| MatrixSource::from_floats(columns, &values[..rows * columns]);
        let layer = |columns, dtype| LinearSource { matrix: matrix(3, columns), dtype, bias: None };
        assert_refused("columns must be rows of 32", || backend.load_matrices(&[layer(8, DType::Q8_0)]));
        assert_refused("the matrices differ", || {
            backend.load_matrices(&[layer(8, DType::F32), layer(4, DType::F32)])
        });
        let matrices = backend.load_matrices(&[layer(8, DType::F32)]).unwrap();
        assert_refused("inputs must be rows of 8", || matrices.matmul(ones(backend, 1, 12)));
        assert_refused("the factors must be", || {
            matrices.activate_and_matmul(
                backend,
                Activation::Silu,
                ones(backend, 2, 8),
                Some(ones(backend, 1, 8)),
            )
        });
        assert_refused("row 3 is out of range", || matrices.gather_rows(&[0, 3]));

        let load = |rows: [usize; 2]| {
            let matrices = rows.map(|rows| matrix(rows, 8)).into();
            backend.load_grouped(&[GroupedSource { matrices, dtype: DType::F32, bias: None }])
        };
        assert_refused("the experts differ", || load([3, 2]));
        let experts = load([3, 3]).unwrap();
        let ids = |ids: &[u32]| GroupIds::OnHost(ids.into());
        assert_refused("expert 2 is out of range", || {
            experts.grouped_matmul(ones(backend, 1, 8), &ids(&[1, 2]))
        });
        assert_refused("3 choices cannot be shared", || {
            experts.grouped_matmul(ones(backend, 2, 8), &ids(&[0, 1, 0]))
        });
        assert_refused("inputs must be rows of 8", || {
            experts.grouped_matmul(ones(backend, 1, 12), &ids(&[0]))
        });
        // Ids that are already on the GPU cannot be refused, so one that is too high stands for the last expert.
        let outputs = experts.grouped_matmul(ones(backend, 1, 8), &backend.cycle_groups(100, 100)).remove(0);
        assert_eq!(backend.download(outputs).unwrap(), [8.0; 300]);
    });
}

#[test]
fn operations_on_rows_need_whole_rows() {
    on_each_gpu(|backend| {
        let x = || ones(backend, 2, 8);
        let half = || ones(backend, 1, 8);
        let weight = |len| vector(backend, len);
        assert_refused("inputs must be rows of 5", || backend.rms_norm(x(), weight(5), 0.1));
        assert_refused("the addend must be", || backend.add_rms_norm(x(), half(), weight(8), 0.1));
        assert_refused("the bias must be", || backend.layer_norm(x(), weight(8), weight(4), 0.1));
        assert_refused("the factors must be", || backend.activate(Activation::Silu, x(), Some(half())));
        assert_refused("weights must be rows of 3", || backend.weighted_sum(x(), ones(backend, 2, 1), 3));
        assert_refused("16 values are not a row for each", || {
            backend.weighted_sum(x(), ones(backend, 3, 1), 3)
        });
        assert_refused("a block of 6", || backend.hadamard(x(), weight(8), 6, false));
        assert_refused("signs must be rows of 8", || backend.hadamard(x(), weight(4), 8, false));
        assert_refused("inputs must be rows of 32", || backend.hadamard(x(), weight(32), 8, false));

        let rope = |norms, tokens, rotary_dim| {
            backend.apply_rope([x(), x()], norms, ones(backend, tokens, rotary_dim), 4)
        };
        assert_refused("6 values of a head of 4", || rope(None, 2, 6));
        assert_refused("3 values of a head of 4", || rope(None, 2, 3));
        assert_refused("heads must be rows of 12", || rope(None, 3, 4));
        assert_refused("a head's norm must be", || rope(Some(([weight(4), weight(2)], 0.1)), 2, 4));
    });
}

#[test]
fn a_router_chooses_its_experts_whatever_its_logits() {
    on_each_gpu(|backend| {
        let router = |top_k| Router {
            num_experts: 8,
            top_k,
            scoring: RouterScoring::Sigmoid,
            selection_bias: Vec::new(),
            num_groups: 4,
            top_k_groups: 2,
            renormalize: true,
            scale: 1.0,
            expert_scales: Vec::new(),
        };
        let route = |top_k, logits| backend.load_router(&router(top_k)).route(logits, backend);
        assert_refused("9 of 8 experts", || route(9, ones(backend, 1, 8)));
        assert_refused("logits must be rows of 8", || route(3, ones(backend, 1, 12)));
        for logit in [f32::NAN, f32::INFINITY, 0.0] {
            let routes = route(3, backend.upload(vec![logit; 8], 8)).unwrap();
            assert_eq!(*routes.experts.to_host(), [0, 1, 2]);
        }
    });
}
