//! The weight loader: a model asks for a layer by name and shape, and gets one that is ready to run.
//!
//! A model's constructor walks the checkpoint with a [`Weights`] cursor:
//!
//! ```text
//! let mlp = weights.at("model.layers.0.mlp");
//! let down_proj = mlp.linear("down_proj", intermediate_size, hidden_size)?;
//! ```
//!
//! Everything that varies between deployments is decided behind that call, so that no model file needs to know of it:
//!
//! | Question | Module |
//! |---|---|
//! | Which type is the weight kept in, and is it quantized as it loads? | `precision`, `topology`, `importance` |
//! | Which of its rows and columns does this rank hold? | `row_slice`, `tensor_parallel` |
//! | Which device runs it, and must its input be transformed first? | `matmul` |
//! | Can a LoRA adapter change it? | [`lora`] |
//! | Does it stay in its file at first, or for good? | `offload` |
//! | Does it stay on disk, to be read a row at a time? | `disk_table` |
//!
//! The cursor also records which tensors were asked for, so that `unread` can refuse a checkpoint that has others.

mod budget;
mod disk_table;
mod dtypes;
mod grouped;
mod importance;
mod linear;
pub mod lora;
mod matmul;
mod names;
mod offload;
mod precision;
mod row_slice;
mod tensor_parallel;
mod topology;
mod unread;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

pub use budget::propose_topology;
use burn::tensor::Tensor;
pub use dtypes::{Isq, IsqBits, IsqType, ModelDType, PagedCacheType};
pub use grouped::{GroupedLinear, GroupedLinears};
use hanzo_engine_backend::{Backend, Backends};
use hanzo_engine_core::reporter::{LoadProgress, Reporter};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{CacheType, DType};
use hanzo_engine_formats::{StoredTensor, Tensors};
pub use importance::{Calibration, Importance};
pub use linear::{Linear, Linears};
pub use names::{is_in_tower, is_used};
pub use offload::{Offloadable, OffloadedWeights};
pub use precision::{Precision, WeightBytes};
pub use row_slice::{RowSlice, interleaved_rope_row};
pub use tensor_parallel::Shard;
pub use topology::Topology;

/// A cursor into a checkpoint: a prefix such as `model.layers.0.`, to which tensor names are relative.
#[derive(Clone)]
pub struct Weights<'a> {
    tensors: &'a Tensors,
    precision: &'a Precision,
    backends: &'a Backends,
    reporter: &'a Reporter,
    mode: LoadMode<'a>,
    /// Empty, or ends with a dot.
    prefix: String,
    /// The full names of the tensors that have been read. All cursors into one checkpoint share it.
    read_names: Rc<RefCell<BTreeSet<String>>>,
    /// The `(requested, used)` pairs of types that the user has been told about. All cursors share it.
    reported_fallbacks: Rc<RefCell<HashSet<(DType, DType)>>>,
    /// See [`with_lossless_f16`](Self::with_lossless_f16).
    lossless_f16: bool,
}

/// What a model is being loaded for.
#[derive(Clone, Copy)]
pub enum LoadMode<'a> {
    /// To run without adapters.
    Inference,
    /// To run with adapters. Each linear layer registers itself as a target for them.
    WithAdapters(&'a RefCell<lora::AdapterTargets>),
    /// To measure an importance matrix. Each linear layer records its inputs.
    Calibration(&'a Calibration),
    /// Only to check names and shapes, and to collect each matrix's plan. No matrix is read, so the model cannot run.
    DryRun(&'a RefCell<BTreeMap<String, QuantPlan>>),
}

impl LoadMode<'_> {
    /// Where to count the parameters that are read, if they are for the model that the user waits for.
    fn progress(self, reporter: &Reporter) -> Option<&LoadProgress> {
        reporter.load_progress.as_ref().filter(|_| matches!(self, Self::Inference | Self::WithAdapters(_)))
    }
}

/// How one weight tensor is to be quantized or converted.
#[derive(Clone)]
pub struct QuantPlan {
    pub dtype: DType,
    /// The importance of each column, to guide quantization. A grouped tensor has that of each group in turn.
    pub importance: Option<Vec<f32>>,
}

// Moving the cursor, and changing its settings.
impl<'a> Weights<'a> {
    /// A cursor at the root of the checkpoint.
    pub fn new(
        tensors: &'a Tensors,
        precision: &'a Precision,
        backends: &'a Backends,
        reporter: &'a Reporter,
        mode: LoadMode<'a>,
    ) -> Self {
        if let Some(progress) = mode.progress(reporter) {
            let counts = tensors.values().map(|tensor| tensor.element_count() as u64);
            progress.add_to_total(counts.fold(0, u64::saturating_add));
        }
        Self {
            tensors,
            precision,
            backends,
            reporter,
            mode,
            prefix: String::new(),
            read_names: Rc::default(),
            reported_fallbacks: Rc::default(),
            lossless_f16: false,
        }
    }

    /// A cursor at the child module `name`, which may be a number or contain dots.
    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    /// A cursor at the shortest prefix in the whole checkpoint that has a tensor `name`, or else at the child `fallback`.
    ///
    /// Exporters differ in the modules that they wrap around a model.
    pub fn prefix_containing(&self, name: &str, fallback: &str) -> Self {
        let shortest = self
            .tensors
            .keys()
            .filter_map(|path| path.strip_suffix(name))
            .filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
            .min_by_key(|prefix| prefix.len());
        match shortest {
            Some(prefix) => Self { prefix: prefix.into(), ..self.clone() },
            None => self.at(fallback),
        }
    }

    /// Cursors at the children `0`, `1`, `2` and so on, for as long as they exist.
    pub fn numbered_children(&self) -> Vec<Self> {
        (0..).map(|index| self.at(index)).take_while(Self::exists).collect()
    }

    /// A cursor whose layers adapters cannot target. Adapters are chosen per token, so this is for layers whose input
    /// rows are not the batch's tokens.
    pub fn without_adapters(&self) -> Self {
        let mode = match self.mode {
            LoadMode::WithAdapters(_) => LoadMode::Inference,
            mode => mode,
        };
        Self { mode, ..self.clone() }
    }

    /// A cursor that keeps an F32 matrix in F16 if that loses nothing. A CPU then reads half the bytes for the same
    /// result. This has no effect on a GPU.
    pub fn with_lossless_f16(&self) -> Self {
        Self { lossless_f16: !self.backends.uses_gpu, ..self.clone() }
    }
}

// Inspecting the checkpoint. None of these counts as reading a tensor.
impl Weights<'_> {
    /// Whether any tensor has this cursor's prefix.
    pub fn exists(&self) -> bool {
        let first_at_or_after = self.tensors.range(self.prefix.clone()..).next();
        first_at_or_after.is_some_and(|(name, _)| name.starts_with(&self.prefix))
    }

    /// Whether there is a tensor `name`.
    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.path(name))
    }

    /// The stored shape of a tensor, for the few layers whose size no config states.
    pub fn shape_of(&self, name: &str) -> Result<&[usize]> {
        let tensor = self.tensors.get(&self.path(name)).ok_or_else(|| self.missing_tensor(name))?;
        Ok(&tensor.shape)
    }

    /// The first dimension of a tensor. An empty tensor counts as missing.
    pub fn rows_of(&self, name: &str) -> Result<usize> {
        let rows = self.shape_of(name)?.first().copied();
        rows.filter(|&rows| rows > 0).ok_or_else(|| self.missing_tensor(name))
    }

    /// The last dimension of a tensor. An empty tensor counts as missing.
    pub fn columns_of(&self, name: &str) -> Result<usize> {
        let columns = self.shape_of(name)?.last().copied();
        columns.filter(|&columns| columns > 0).ok_or_else(|| self.missing_tensor(name))
    }

    /// Whether the tensor `name` here and the tensor `other_name` at `other` both exist and have the same bytes.
    pub fn are_identical(&self, name: &str, other: &Self, other_name: &str) -> Result<bool> {
        match (self.tensors.get(&self.path(name)), self.tensors.get(&other.path(other_name))) {
            (Some(first), Some(second)) => first.has_same_bytes(second),
            _ => Ok(false),
        }
    }

    /// The type for keys and values that are read many times but are outside the paged cache, as in cross-attention.
    pub fn cache_type(&self) -> CacheType {
        self.precision.cache_type(PagedCacheType::Auto)
    }

    /// The type for keys and values that last only one layer, as in an encoder. F32 is faster on a CPU, F16 on a GPU.
    pub fn scratch_cache_type(&self) -> CacheType {
        if self.backends.uses_gpu { self.cache_type() } else { CacheType::F32 }
    }

    /// Whether attention with no KV cache may round its operands to 16 bits, as a cache would.
    pub fn may_round_attention(&self) -> bool {
        self.cache_type() != CacheType::F32
    }
}

// Reading small tensors, which are converted to F32 and never quantized.
impl Weights<'_> {
    /// A tensor's values on the host, for a model to rearrange before it uploads them.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.read_tensor(name, shape)?.to_f32()
    }

    /// The values of the tensor `bias`, if there is one.
    pub fn bias(&self, shape: &[usize]) -> Result<Option<Vec<f32>>> {
        self.has("bias").then(|| self.values("bias", shape)).transpose()
    }

    /// One row of a large matrix, on the host.
    pub fn row(&self, name: &str, row: usize, columns: usize) -> Result<Vec<f32>> {
        // If the matrix is too short, asking for `row + 1` rows gives a shape error.
        let rows = self.rows_of(name)?.max(row + 1);
        let tensor = self.read_tensor(name, &[rows, columns])?;
        let mut values = vec![0.0; columns];
        tensor.data()?.as_matrix(columns).read_row(row, &mut values);
        Ok(values)
    }

    pub fn scalar(&self, name: &str) -> Result<f32> {
        Ok(self.values(name, &[1])?[0])
    }

    /// A vector, such as a norm's weight, on this module's device.
    pub fn vector(&self, name: &str, len: usize) -> Result<Tensor<1>> {
        Ok(self.dense_matrix(name, 1, len)?.reshape([len]))
    }

    /// A small matrix, such as position embeddings, on this module's device.
    pub fn dense_matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Tensor<2>> {
        Ok(self.upload(self.values(name, &[rows, columns])?, columns))
    }

    /// Puts values that a model has computed on this module's device.
    pub fn upload(&self, values: Vec<f32>, columns: usize) -> Tensor<2> {
        self.backend().upload(values, columns)
    }
}

// Helpers for the submodules.
impl<'a> Weights<'a> {
    /// The full name of the tensor `name`.
    fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The backend that runs this module.
    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        match names::decoder_layer(&self.prefix) {
            Some(layer) => self.backends.for_layer(layer),
            None => &self.backends.main,
        }
    }

    /// Looks up a tensor, checks its shape, and marks it as read. This is also where a load can be cancelled.
    fn read_tensor(&self, name: &str, shape: &[usize]) -> Result<&'a StoredTensor> {
        self.reporter.check_cancelled()?;
        let path = self.path(name);
        let tensor = self.tensors.get(&path).ok_or_else(|| self.missing_tensor(name))?;
        let is_first_read = self.read_names.borrow_mut().insert(path);
        if is_first_read && let Some(progress) = self.mode.progress(self.reporter) {
            progress.add_read(tensor.element_count() as u64);
        }
        if !squeezed(&tensor.shape).eq(squeezed(shape)) {
            return Err(Error::InvalidModel(format!(
                "the tensor `{}` has shape {:?}, but its config implies {shape:?}",
                tensor.name, tensor.shape
            )));
        }
        Ok(tensor)
    }

    fn missing_tensor(&self, name: &str) -> Error {
        Error::InvalidModel(format!("it lacks the tensor `{}`", self.path(name)))
    }

    /// Decides how to keep the weight `path`, which has `groups` matrices of `inputs` columns each.
    fn plan(&self, path: &str, stored: DType, groups: usize, inputs: usize) -> Result<QuantPlan> {
        let dtype = self.precision.matrix_dtype(path, stored, inputs);
        if let Some(requested) = self.precision.requested_dtype(path)
            && requested != dtype
        {
            self.report_fallback(path, requested, dtype, inputs);
        }
        let importance = self.precision.importance.column_weights(path, groups, inputs)?;
        let is_converted = dtype != stored;
        Ok(QuantPlan { dtype, importance: importance.filter(|_| is_converted) })
    }

    /// Tells the user, once for each pair of types, that a matrix cannot have the type that was requested.
    fn report_fallback(&self, path: &str, requested: DType, used: DType, inputs: usize) {
        if !self.reported_fallbacks.borrow_mut().insert((requested, used)) {
            return;
        }
        let reason = if inputs.is_multiple_of(requested.block_len()) {
            "they are stored in no more bits than that".into()
        } else {
            format!("its blocks of {} do not divide rows of {inputs}", requested.block_len())
        };
        self.reporter.info(format_args!(
            "`{path}` and the matrices like it are {used}, and not {requested}: {reason}"
        ));
    }
}

/// A shape without its dimensions of size 1, which formats put in different places.
fn squeezed(shape: &[usize]) -> impl Iterator<Item = &usize> {
    shape.iter().filter(|&&len| len != 1)
}
