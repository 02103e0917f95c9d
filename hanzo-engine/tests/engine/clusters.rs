//! Tensor and pipeline parallelism, with ranks as threads or on a loopback TCP ring.
//!
//! The Python tests cover ranks in separate processes, and MPI.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures::FutureExt;
use hanzo_engine::{Cluster, IsqBits, IsqType, ModelDType, Result, Split, TextModelBuilder};
use hanzo_engine_cpu::DType;
use serde_json::{Value, json};

use super::architectures::{FULL_PRECISION, assert_matches, decoded, depth, relative_error};
use super::support::{Tiny, assert_fails, builder, far_logits, gpus};

fn local_cluster(path: &(impl AsRef<Path> + ?Sized), ranks: usize, split: Split) -> TextModelBuilder {
    builder(path).with_cluster(Cluster::local(ranks).unwrap().with_split(split))
}

/// The config of each rank of a ring, on loopback ports that are free.
fn ring_configs(size: usize) -> Vec<Value> {
    let listeners = Vec::from_iter((0..=size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()));
    let port = |index: usize| listeners[index].local_addr().unwrap().port();
    let config = |rank| {
        json!({
            "master_ip": "127.0.0.1", "master_port": port(size), "port": port(rank),
            "right_port": port((rank + 1) % size), "rank": rank, "world_size": size, "secret": "tide",
        })
    };
    (0..size).map(config).collect()
}

/// Writes `config` with a byte order mark, as Windows editors do, and reads it back.
fn read_ring_config(config: &Value) -> Result<Cluster> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "\u{feff}{config:#}").unwrap();
    Cluster::ring(file)
}

fn as_rank(builder: &TextModelBuilder, config: &Value) -> TextModelBuilder {
    builder.clone().with_cluster(read_ring_config(config).unwrap())
}

fn spawn_follower(builder: TextModelBuilder) -> JoinHandle<Result<()>> {
    thread::spawn(|| builder.follow_blocking())
}

#[test]
fn every_architecture_matches_transformers_with_tensor_parallel() {
    let files = tempfile::tempdir().unwrap();
    for tiny in Tiny::all() {
        let folder = tiny.folder();
        let mut builders =
            vec![local_cluster(&folder, 2, Split::Tensor), local_cluster(&folder, 3, Split::Tensor)];
        if let Some(gguf) = tiny.gguf(DType::F16) {
            builders.push(local_cluster(&gguf.save(&files, "tiny.gguf"), 2, Split::Tensor));
        }
        for builder in builders {
            assert_matches(&tiny, builder.with_dtype(ModelDType::F32), FULL_PRECISION);
        }
    }
}

#[test]
fn pipeline_parallel_gives_the_same_bits_as_one_rank() {
    for tiny in Tiny::all() {
        let folder = tiny.folder();
        let layers = tiny.config["num_hidden_layers"].as_u64().unwrap() as usize;
        let [whole, split] = [builder(&folder), local_cluster(&folder, layers, Split::Layers)]
            .map(|builder| decoded(&builder.with_isq(IsqType::Q8_0).build_blocking().unwrap(), 2));
        assert!(whole == split, "{}", tiny.name);
    }
}

#[test]
fn quantized_shards_stay_near_transformers_and_keep_their_bits_in_a_batch() {
    for tiny in ["qwen3", "qwen3_moe", "qwen3_next", "deepseek_v3", "gpt_oss"].map(Tiny::named) {
        let folder = tiny.folder();
        let steady = tiny.clone().steady();
        for ranks in [2, 3] {
            let error = relative_error(
                &steady,
                local_cluster(&steady.folder(), ranks, Split::Tensor).with_isq(IsqType::Q8_0),
            );
            assert!(error < 0.04 * depth(&tiny), "{} is off by {error}", tiny.name);
            let builder = local_cluster(&folder, ranks, Split::Tensor);
            let build = |chunk| {
                builder.clone().with_auto_isq(IsqBits::Four).with_prefill_chunk(chunk).build_blocking()
            };
            assert!(decoded(&build(1000).unwrap(), 0) == decoded(&build(13).unwrap(), 5), "{}", tiny.name);
        }
    }
}

#[test]
fn a_uqff_file_is_sharded_like_its_source() {
    let folder = Tiny::named("qwen3_moe").folder();
    let files = tempfile::tempdir().unwrap();
    let path = files.path().join("model.uqff");
    builder(&folder).with_isq(IsqType::Q8_0).quantize_blocking(&path).unwrap();
    let source = local_cluster(&folder, 2, Split::Tensor).with_isq(IsqType::Q8_0);
    assert!(far_logits(source) == far_logits(local_cluster(&path, 2, Split::Tensor)));
}

#[test]
fn a_tcp_ring_gives_the_same_bits_as_local_ranks_and_shuts_down_with_its_model() {
    let folder = Tiny::named("qwen3_moe").folder();
    for size in [2, 3, 5] {
        let ranks =
            Vec::from_iter(ring_configs(size).iter().map(|config| as_rank(&builder(&folder), config)));
        let followers = Vec::from_iter(ranks[1..].iter().cloned().map(spawn_follower));
        assert!(far_logits(ranks[0].clone()) == far_logits(local_cluster(&folder, size, Split::Tensor)));
        for follower in followers {
            follower.join().unwrap().unwrap();
        }
    }
}

#[test]
fn a_gpu_and_a_cpu_can_share_a_model() {
    let tiny = Tiny::named("qwen3_moe");
    let folder = tiny.folder();
    for gpu in gpus() {
        let builder = builder(&folder).with_dtype(ModelDType::F32);
        let configs = ring_configs(2);
        let follower = spawn_follower(as_rank(&builder, &configs[1]).with_device(gpu));
        assert_matches(&tiny, as_rank(&builder, &configs[0]), FULL_PRECISION);
        follower.join().unwrap().unwrap();
    }
}

#[test]
fn ranks_that_differ_say_how() {
    let llama = Tiny::named("llama");
    let [same, other, changed] =
        [llama.clone(), Tiny::named("qwen3"), llama.with("rms_norm_eps", 0.5)].map(|tiny| tiny.folder());
    let cases = [
        (builder(&other), 2, "differ in the model's files"),
        (builder(&changed), 2, "differ in the config or quantization"),
        (builder(&same).with_isq(IsqType::Q8_0), 2, "differ in the config or quantization"),
        (builder(&same), 3, "`world_size` is"),
        (builder(&same.path().join("absent")), 2, "cannot find the model"),
    ];
    for (theirs, size, message) in cases {
        let mut configs = ring_configs(2);
        configs[1]["world_size"] = json!(size);
        let follower = spawn_follower(as_rank(&theirs, &configs[1]));
        assert_fails(as_rank(&builder(&same), &configs[0]).build_blocking(), message);
        assert_fails(follower.join().unwrap(), message);
    }
}

#[test]
fn failed_handshakes_are_rejected_and_the_ring_still_forms() {
    let folder = Tiny::named("llama").folder();
    let configs = ring_configs(2);
    let leader = as_rank(&builder(&folder), &configs[0]);
    let leader = thread::spawn(|| leader.build_blocking());
    let mut wrong_secret = configs[1].clone();
    wrong_secret["secret"] = json!("ebb");
    assert_fails(as_rank(&builder(&folder), &wrong_secret).follow_blocking(), "its `secret` is not ours");
    let address = ("127.0.0.1", configs[0]["master_port"].as_u64().unwrap() as u16);
    // An HTTP request, an oversized frame, a frame that is no hello, and silence. All stay connected.
    let _connections = [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 8], b"\x02\0\0\0{}", b""].map(|bytes| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(bytes).map(|()| stream).unwrap()
    });
    let follower = spawn_follower(as_rank(&builder(&folder), &configs[1]));
    leader.join().unwrap().unwrap().check_health().unwrap();
    follower.join().unwrap().unwrap();
}

#[test]
fn a_rank_that_leaves_fails_the_model_for_good() {
    let folder = Tiny::named("llama").folder();
    let configs = ring_configs(3);
    let [leader, staying, leaving] = [0, 1, 2].map(|index| as_rank(&builder(&folder), &configs[index]));
    let staying = spawn_follower(staying);
    let mut leaving = Box::pin(leaving.follow());
    assert!((&mut leaving).now_or_never().is_none());
    let model = leader.build_blocking().unwrap();
    let request = || hanzo_engine::CompletionRequest::new("tide").set_sampler_max_len(2);
    model.send_completion_request(request()).unwrap();
    drop(leaving);
    while model.check_health().is_ok() {
        thread::sleep(Duration::from_millis(10));
    }
    assert_fails(model.send_completion_request(request()), "rank 2 was stopped");
    assert_fails(staying.join().unwrap(), "rank 2 was stopped");
}

#[test]
fn what_a_cluster_cannot_do_is_refused() {
    let folder = Tiny::named("llama").folder();
    let configs = ring_configs(2);
    let two = || local_cluster(&folder, 2, Split::Tensor);
    assert_fails(two().with_lora("any").build_blocking(), "must be merged");
    assert_fails(two().with_prefix_cache_dir("any").build_blocking(), "cannot be saved");
    assert_fails(two().follow_blocking(), "other than 0");
    assert_fails(as_rank(&builder(&folder), &configs[1]).build_blocking(), "only rank 0");
    assert_fails(local_cluster(&folder, 3, Split::Layers).build_blocking(), "3 ranks cannot share 2 layers");
    assert_fails(Cluster::local(0), "between 1 and 256");
    for (key, value, message) in [
        ("rank", json!(2), "less than `world_size`"),
        ("world_size", json!(100_000), "between 1 and 256"),
        ("port", json!(70_000), "expected u16"),
        ("master_ip", Value::Null, "needs `master_ip`"),
        ("secrte", json!("tide"), "unknown field `secrte`"),
    ] {
        let mut config = configs[1].clone();
        config[key] = value;
        assert_fails(read_ring_config(&config), message);
    }
}

/// Reading a config opens no socket and looks up no name, so these addresses are never contacted.
#[test]
fn a_ring_off_loopback_needs_a_secret() {
    let config = |key: &str, host: &str, secret: &str| {
        let mut config = json!({
            "rank": 0, "world_size": 2, "master_port": 1, "port": 2, "right_port": 3, "secret": secret,
        });
        config[key] = host.into();
        read_ring_config(&config)
    };
    for key in ["master_ip", "right_ip"] {
        for host in ["192.0.2.1", "2001:db8::1", "rank.invalid", "localhost.invalid", "::"] {
            assert_fails(config(key, host, ""), "HANZO_ENGINE_RING_SECRET");
            config(key, host, "tide").unwrap();
        }
        for host in ["127.0.0.1", "127.0.0.2", "::1", "localhost"] {
            config(key, host, "").unwrap();
        }
    }
    assert_fails(config("master_ip", "0.0.0.0", ""), "HANZO_ENGINE_RING_SECRET");
}

/// This only computes the address, and binds no socket.
#[test]
fn a_leader_that_names_no_address_leaves_loopback_only_with_a_secret() {
    let address_with = |secret: &str| {
        let config = json!({
            "rank": 0, "world_size": 2, "master_port": 1, "port": 2, "right_port": 3, "secret": secret,
        });
        read_ring_config(&config).unwrap().listening_address().unwrap().ip()
    };
    assert!(address_with("").is_loopback());
    assert!(address_with("tide").is_unspecified());
}

#[test]
fn the_ranks_that_a_launcher_offers_can_be_declined() {
    let under_slurm = |more: &[(&str, &str)]| {
        Cluster::from_variables(|name| {
            let mut variables = more.iter().chain(&[("PMI_SIZE", "4")]);
            variables.find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    };
    let declined = ("HANZO_ENGINE_NO_MPI", "1");
    let two_gpus = ("HANZO_ENGINE_LOCAL_WORLD_SIZE", "2");
    assert!(under_slurm(&[declined]).unwrap().is_none());
    assert_eq!(under_slurm(&[declined, two_gpus]).unwrap().unwrap().local_ranks(), 2);
    assert_fails(under_slurm(&[]), "HANZO_ENGINE_NO_MPI=1");
    assert_fails(under_slurm(&[two_gpus]), "HANZO_ENGINE_NO_MPI=1");
    assert_fails(under_slurm(&[("HANZO_ENGINE_NO_MPI", "yes")]), "0 or 1");

    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "{}", ring_configs(2)[1]).unwrap();
    let follower = under_slurm(&[("RING_CONFIG", file.path().to_str().unwrap())]).unwrap().unwrap();
    assert!(!follower.is_leader());
}
