//! A name and a shape in, a ready weight out. Models never see how it was stored or is kept.

mod budget;
mod choices;
mod importance;
mod layers;
mod linear;
pub mod lora;
mod names;
mod part;
mod precision;
mod share;
mod shelf;
mod stack;
mod topology;
mod unread;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

pub use budget::propose_topology;
use burn::tensor::Tensor;
pub use choices::{Isq, IsqBits, IsqType, ModelDType, PagedCacheType};
use hanzo_engine_backend::{Backend, Backends};
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{CacheType, DType};
use hanzo_engine_formats::{StoredTensor, Tensors};
pub use importance::{Calibration, Importance};
pub use layers::{GroupedLinear, GroupedLinears, Linear, Linears};
pub use names::{is_in_tower, is_used};
pub use part::{RowSlice, interleaved_rope_row};
pub use precision::{Precision, WeightBytes};
pub use share::Shard;
pub use shelf::{Offloadable, OffloadedWeights};
pub use topology::Topology;

/// A place in a checkpoint's tree of names.
#[derive(Clone)]
pub struct Weights<'a> {
    tensors: &'a Tensors,
    precision: &'a Precision,
    backends: &'a Backends,
    monitor: &'a Reporter,
    mode: LoadMode<'a>,
    prefix: String,
    /// The names of the tensors that have been read, from here or from any other place in the tree.
    read: Rc<RefCell<BTreeSet<String>>>,
    /// Each type that was asked for, with one that has been announced in its place.
    substitutes: Rc<RefCell<HashSet<[DType; 2]>>>,
    halves_exact_floats: bool,
}

/// What a model is being assembled for.
#[derive(Clone, Copy)]
pub enum LoadMode<'a> {
    /// To run as it is.
    Inference,
    /// To run with adapters, which need to know of its layers.
    WithAdapters(&'a RefCell<lora::AdapterTargets>),
    Calibration(&'a Calibration),
    /// Only to learn how each of its matrices would be kept. It cannot run.
    DryRun(&'a RefCell<BTreeMap<String, QuantPlan>>),
}

/// How a tensor is to be kept.
#[derive(Clone)]
pub struct QuantPlan {
    pub dtype: DType,
    /// For each column of each of its matrices.
    pub importance: Option<Vec<f32>>,
}

impl<'a> Weights<'a> {
    pub fn new(
        tensors: &'a Tensors,
        precision: &'a Precision,
        backends: &'a Backends,
        monitor: &'a Reporter,
        purpose: LoadMode<'a>,
    ) -> Self {
        Self {
            tensors,
            precision,
            backends,
            monitor,
            mode: purpose,
            prefix: String::new(),
            read: Rc::default(),
            substitutes: Rc::default(),
            halves_exact_floats: false,
        }
    }

    pub fn at(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..self.clone() }
    }

    /// The place that has the tensor `name`, since exporters differ in what they put before it. Failing that, `usual`.
    pub fn prefix_containing(&self, name: &str, usual: &str) -> Self {
        let prefixes = self.tensors.keys().filter_map(|path| path.strip_suffix(name));
        let found = prefixes
            .filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
            .min_by_key(|prefix| prefix.len());
        Self { prefix: found.map_or_else(|| self.at(usual).prefix, String::from), ..self.clone() }
    }

    /// For keys and values that last only a layer. F32 is the faster on a CPU, and F16 on a GPU.
    pub fn scratch_cache_type(&self) -> CacheType {
        if self.backends.uses_gpu { self.cache_type() } else { CacheType::F32 }
    }

    /// For keys and values that are read many times, and are not in the paged cache.
    pub fn cache_type(&self) -> CacheType {
        self.precision.cache_type(PagedCacheType::Auto)
    }

    /// For layers whose rows are not a step's tokens, which adapters cannot follow.
    pub fn without_adapters(&self) -> Self {
        let purpose =
            if matches!(self.mode, LoadMode::WithAdapters(_)) { LoadMode::Inference } else { self.mode };
        Self { mode: purpose, ..self.clone() }
    }

    /// Keeps F32 matrices in F16 where that loses nothing. A CPU then reads half the bytes for the same products.
    pub fn with_lossless_f16(&self) -> Self {
        Self { halves_exact_floats: !self.backends.uses_gpu, ..self.clone() }
    }

    /// Whether there is any tensor under this place.
    pub fn exists(&self) -> bool {
        self.tensors
            .range(self.prefix.clone()..)
            .next()
            .is_some_and(|(name, _)| name.starts_with(&self.prefix))
    }

    /// The places below this one that are numbered from zero.
    pub fn numbered_children(&self) -> Vec<Self> {
        (0..).map(|index| self.at(index)).take_while(Self::exists).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.path(name))
    }

    /// For the few layers whose size no config states.
    pub fn rows_of(&self, name: &str) -> Result<usize> {
        let rows = self.tensors.get(&self.path(name)).and_then(|tensor| tensor.shape.first().copied());
        rows.filter(|&rows| rows > 0).ok_or_else(|| self.lacks(name))
    }

    pub fn shape_of(&self, name: &str) -> Result<&[usize]> {
        self.tensors.get(&self.path(name)).map(|tensor| &tensor.shape[..]).ok_or_else(|| self.lacks(name))
    }

    pub fn columns_of(&self, name: &str) -> Result<usize> {
        let columns = self.tensors.get(&self.path(name)).and_then(|tensor| tensor.shape.last().copied());
        columns.filter(|&columns| columns > 0).ok_or_else(|| self.lacks(name))
    }

    /// Whether a tensor here and one in another place are stored as the same bytes.
    pub fn are_identical(&self, first: &str, other: &Self, second: &str) -> Result<bool> {
        let (Some(first), Some(second)) =
            (self.tensors.get(&self.path(first)), self.tensors.get(&other.path(second)))
        else {
            return Ok(false);
        };
        first.has_same_bytes(second)
    }

    /// A small tensor's values, for a model to arrange before they are uploaded.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.find(name, shape)?.to_f32()
    }

    /// One row of a large matrix.
    pub fn row(&self, name: &str, row: usize, columns: usize) -> Result<Vec<f32>> {
        let (rows, mut values) = (self.rows_of(name)?.max(row + 1), vec![0.0; columns]);
        self.find(name, &[rows, columns])?.data()?.as_matrix(columns).read_row(row, &mut values);
        Ok(values)
    }

    pub fn scalar(&self, name: &str) -> Result<f32> {
        Ok(self.values(name, &[1])?[0])
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Tensor<1>> {
        Ok(self.dense_matrix(name, 1, len)?.reshape([len]))
    }

    /// A small matrix, which is never quantized.
    pub fn dense_matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Tensor<2>> {
        Ok(self.upload(self.values(name, &[rows, columns])?, columns))
    }

    /// Puts values that a model has made on this place's device.
    pub fn upload(&self, values: Vec<f32>, columns: usize) -> Tensor<2> {
        self.backend().upload(values, columns)
    }

    fn backend(&self) -> &Arc<dyn Backend> {
        names::text_layer(&self.prefix).map_or(&self.backends.main, |layer| self.backends.for_layer(layer))
    }

    /// For `count` matrices of one name.
    fn plan(&self, path: &str, stored: DType, count: usize, inputs: usize) -> Result<QuantPlan> {
        let dtype = self.precision.matrix_dtype(path, stored, inputs);
        if let Some(asked) = self.precision.asked(path).filter(|&asked| asked != dtype) {
            self.announce_substitute(path, [asked, dtype], inputs);
        }
        let importance = self.precision.importance.of(path, count, inputs)?.filter(|_| dtype != stored);
        Ok(QuantPlan { dtype, importance })
    }

    /// Says, once for each pair of types, that a matrix cannot be given the type that was asked for.
    fn announce_substitute(&self, path: &str, [asked, kept]: [DType; 2], inputs: usize) {
        if !self.substitutes.borrow_mut().insert([asked, kept]) {
            return;
        }
        let reason = if inputs.is_multiple_of(asked.block_len()) {
            "they are stored in no more bits than that".into()
        } else {
            format!("its blocks of {} do not divide rows of {inputs}", asked.block_len())
        };
        self.monitor
            .info(format_args!("`{path}` and the matrices like it are {kept}, and not {asked}: {reason}"));
    }

    pub fn bias(&self, shape: &[usize]) -> Result<Option<Vec<f32>>> {
        self.has("bias").then(|| self.values("bias", shape)).transpose()
    }

    fn lacks(&self, name: &str) -> Error {
        Error::InvalidModel(format!("it lacks the tensor `{}`", self.path(name)))
    }

    fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn find(&self, name: &str, shape: &[usize]) -> Result<&'a StoredTensor> {
        self.monitor.check_cancelled()?;
        let (path, tensor) = self.tensors.get_key_value(&self.path(name)).ok_or_else(|| self.lacks(name))?;
        self.read.borrow_mut().insert(path.clone());
        if !without_ones(&tensor.shape).eq(without_ones(shape)) {
            let (name, stored) = (&tensor.name, &tensor.shape);
            return Err(Error::InvalidModel(format!(
                "the tensor `{name}` has shape {stored:?}, but its config implies {shape:?}"
            )));
        }
        Ok(tensor)
    }
}

/// Formats differ in where they put them.
fn without_ones(shape: &[usize]) -> impl Iterator<Item = &usize> {
    shape.iter().filter(|&&len| len != 1)
}
