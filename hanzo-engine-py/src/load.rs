//! Loading a model.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use futures_util::stream;
use hanzo_engine::{
    AnyMoeGate, Cluster, Error, McpClientConfig, ModelBuilder, ModelKind, TokenSource, Topology,
};
use pyo3::prelude::*;

use crate::errors::{ClosedError, InvalidRequestError, from_loading};
use crate::model::Model;
use crate::task::Task;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Options {
    model_id: String,
    /// The name of a class in `Which`.
    which: Option<String>,
    files: Vec<String>,
    mmproj: Option<String>,
    max_edge: Option<u32>,
    revision: Option<String>,
    token_source: String,
    hf_cache_path: Option<PathBuf>,
    tokenizer_json: Option<String>,
    tok_model_id: Option<String>,
    dac_model_id: Option<String>,
    chat_template: Option<String>,
    in_situ_quant: Option<String>,
    topology: Option<PathBuf>,
    imatrix: Option<PathBuf>,
    calibration_file: Option<PathBuf>,
    from_uqff: Option<Vec<PathBuf>>,
    write_uqff: Option<PathBuf>,
    lora: Option<String>,
    merge_lora: Option<Vec<String>>,
    adapters: Option<Vec<(String, String)>>,
    xlora: Option<String>,
    gate: Option<PathBuf>,
    dtype: Option<String>,
    device: Option<String>,
    n_gpu_layers: Option<i64>,
    device_layers: Option<Vec<(String, usize)>>,
    max_gpu_bytes: Option<u64>,
    ring_config: Option<PathBuf>,
    local_world_size: Option<usize>,
    split: Option<String>,
    cache_type: Option<String>,
    threads: Option<usize>,
    context_length: Option<usize>,
    max_seqs: Option<usize>,
    max_cache_bytes: Option<u64>,
    prefix_cache_n: Option<usize>,
    prefix_cache_dir: Option<PathBuf>,
    prefix_cache_dir_bytes: Option<u64>,
    mcp_client_config: Option<Servers>,
    search: Option<String>,
    speculative: Option<String>,
    draft_model: Option<String>,
    speculative_gamma: Option<usize>,
}

#[derive(FromPyObject)]
enum Servers {
    Json {
        #[pyo3(item)]
        json: String,
    },
    File(PathBuf),
}

/// What the loading thread has to report.
#[derive(Default)]
struct Outcome {
    download: Option<(String, u64, u64)>,
    model: Option<hanzo_engine::Model>,
}

#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct Load {
    /// Gives one empty item when the model is ready.
    #[pyo3(get)]
    task: Py<Task>,
    outcome: Arc<Mutex<Outcome>>,
}

#[pymethods]
impl Load {
    #[new]
    fn new(py: Python, options: Options) -> PyResult<Self> {
        crate::logs::start_collecting();
        let outcome = Arc::<Mutex<Outcome>>::default();
        let (for_progress, for_model) = (Arc::clone(&outcome), Arc::clone(&outcome));
        let builder = options.builder()?.with_download_progress(move |file, done, size| {
            for_progress.lock().unwrap_or_else(PoisonError::into_inner).download =
                Some((file.into(), done, size));
        });
        let task = Task::new(stream::once(async move {
            let model = builder.build().await.map_err(from_loading)?;
            for_model.lock().unwrap_or_else(PoisonError::into_inner).model = Some(model);
            Ok(String::new())
        }));
        Ok(Self { task: Py::new(py, task)?, outcome })
    }

    /// The latest file, its bytes so far, and its size.
    fn download(&self) -> Option<(String, u64, u64)> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner).download.clone()
    }

    fn take_model(&self) -> PyResult<Model> {
        let model = self.outcome.lock().unwrap_or_else(PoisonError::into_inner).model.take();
        model.map(Model::new).ok_or_else(|| ClosedError::new_err("the model did not load"))
    }
}

/// Gives one empty item when the file is written.
#[pyfunction]
pub(crate) fn quantize(options: Options, output: PathBuf) -> PyResult<Task> {
    crate::logs::start_collecting();
    let writing = options.builder()?.quantize(output);
    Ok(Task::new(stream::once(async { writing.await.map(|()| String::new()).map_err(from_loading) })))
}

/// Gives one item: the TOML.
#[pyfunction]
pub(crate) fn propose_topology(options: Options, max_bytes: u64) -> PyResult<Task> {
    let proposing = options.builder()?.propose_topology(max_bytes);
    Ok(Task::new(stream::once(async { proposing.await.map_err(from_loading) })))
}

impl Options {
    fn builder(self) -> PyResult<ModelBuilder> {
        let token = match self.token_source.split_once(':').map(|(kind, rest)| (kind, rest.to_owned())) {
            None if self.token_source == "cache" => TokenSource::CacheToken,
            Some(("literal", token)) => TokenSource::Literal(token),
            Some(("env", name)) => TokenSource::EnvVar(name),
            Some(("path", path)) => TokenSource::Path(path),
            _ => {
                let rule =
                    "invalid `token_source`: it must be `cache`, `literal:TOKEN`, `env:NAME` or `path:FILE`";
                return Err(InvalidRequestError::new_err((rule, "token_source")));
            }
        };
        self.configure(token).map_err(from_loading)
    }

    fn configure(self, token: TokenSource) -> Result<ModelBuilder, Error> {
        type Builder = ModelBuilder;
        let mut builder = Builder::new(self.model_id).with_gguf_files(self.files).with_token_source(token);
        builder = match self.which.as_deref() {
            Some("Plain") => builder.expecting(ModelKind::Text),
            Some("VisionPlain") => builder.expecting(ModelKind::Vision),
            Some("Embedding") => builder.expecting(ModelKind::Embedding),
            Some("Speech") => builder.expecting(ModelKind::Speech),
            Some("DiffusionPlain") => builder.expecting(ModelKind::Diffusion),
            _ => builder,
        };
        builder = self.mmproj.into_iter().fold(builder, Builder::with_mmproj);
        builder = self.max_edge.into_iter().fold(builder, Builder::with_max_edge);
        builder = self.revision.into_iter().fold(builder, Builder::with_hf_revision);
        builder = self.hf_cache_path.into_iter().fold(builder, Builder::from_hf_cache_path);
        builder = self.tokenizer_json.into_iter().fold(builder, Builder::with_tokenizer_json);
        builder = self.tok_model_id.into_iter().fold(builder, Builder::with_tok_model_id);
        builder = self.dac_model_id.into_iter().fold(builder, Builder::with_dac_model_id);
        builder = self.chat_template.into_iter().fold(builder, Builder::with_chat_template);
        builder = self
            .topology
            .map(Topology::from_path)
            .transpose()?
            .into_iter()
            .fold(builder, Builder::with_topology);
        builder = self.imatrix.into_iter().fold(builder, Builder::with_imatrix);
        builder = self.calibration_file.into_iter().fold(builder, Builder::with_calibration_file);
        builder = self.from_uqff.into_iter().fold(builder, Builder::from_uqff);
        builder = self.write_uqff.into_iter().fold(builder, Builder::write_uqff);
        builder = self.lora.into_iter().fold(builder, Builder::with_lora);
        builder = self.merge_lora.into_iter().flatten().fold(builder, Builder::with_merged_lora);
        builder = self
            .adapters
            .into_iter()
            .flatten()
            .fold(builder, |builder, (name, source)| builder.with_adapter(name, source));
        builder = self.xlora.into_iter().fold(builder, Builder::with_xlora);
        builder =
            self.gate.map(AnyMoeGate::from_path).transpose()?.into_iter().fold(builder, Builder::with_gate);
        builder = parsed(self.dtype)?.fold(builder, Builder::with_dtype);
        builder = parsed(self.device)?.fold(builder, Builder::with_device);
        builder = self.n_gpu_layers.into_iter().fold(builder, Builder::with_n_gpu_layers);
        let shares =
            self.device_layers.into_iter().flatten().map(|(device, layers)| Ok((device.parse()?, layers)));
        builder = builder.with_device_layers(shares.collect::<Result<Vec<_>, Error>>()?);
        builder = self.max_gpu_bytes.into_iter().fold(builder, Builder::with_max_gpu_bytes);
        if let Some(cluster) =
            self.ring_config.map(Cluster::ring).or(self.local_world_size.map(Cluster::local))
        {
            builder = builder.with_cluster(parsed(self.split)?.fold(cluster?, Cluster::with_split));
        }
        builder = parsed(self.cache_type)?.fold(builder, Builder::with_cache_type);
        builder = self.threads.into_iter().fold(builder, Builder::with_threads);
        builder = self.context_length.into_iter().fold(builder, Builder::with_context_length);
        builder = self.max_seqs.into_iter().fold(builder, Builder::with_max_num_seqs);
        builder = self.max_cache_bytes.into_iter().fold(builder, Builder::with_max_cache_bytes);
        builder = self.prefix_cache_n.map(Some).into_iter().fold(builder, Builder::with_prefix_cache_n);
        builder = self.prefix_cache_dir.into_iter().fold(builder, Builder::with_prefix_cache_dir);
        builder = self.prefix_cache_dir_bytes.into_iter().fold(builder, Builder::with_prefix_cache_dir_bytes);
        builder = match self.mcp_client_config {
            Some(Servers::Json { json }) => builder.with_mcp_client(json.parse()?),
            Some(Servers::File(path)) => builder.with_mcp_client(McpClientConfig::from_path(path)?),
            None => builder,
        };
        builder = parsed(self.search)?.fold(builder, Builder::with_search);
        builder = parsed(self.speculative)?.fold(builder, Builder::with_speculation);
        builder = self.draft_model.into_iter().fold(builder, Builder::with_draft_model);
        builder = self.speculative_gamma.into_iter().fold(builder, Builder::with_speculative_gamma);
        Ok(match self.in_situ_quant {
            Some(bits) if bits.starts_with(|first: char| first.is_ascii_digit()) => {
                builder.with_auto_isq(bits.parse()?)
            }
            Some(name) => builder.with_isq(name.parse()?),
            None => builder,
        })
    }
}

fn parsed<T: std::str::FromStr<Err = Error>>(name: Option<String>) -> Result<impl Iterator<Item = T>, Error> {
    Ok(name.map(|name| name.parse()).transpose()?.into_iter())
}
