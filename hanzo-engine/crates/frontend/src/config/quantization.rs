//! What type the weights are kept in.

use std::path::{Path, PathBuf};

use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::{Calibration, Importance, Isq, IsqBits, IsqType, ModelDType, Topology};

use super::ValueKind::{File, OutputPath, Parsed, PathOrName};
use super::{Commands, EngineConfig, LoadOption, UsedBy, refuse_if};
use crate::builder::expects::sealed::Expects;
use crate::{Builder, ModelBuilder};

#[derive(Clone, Debug, Default)]
pub(crate) struct QuantizationConfig {
    pub dtype: ModelDType,
    pub isq: Option<Isq>,
    pub topology: Topology,
    pub imatrix: Option<PathBuf>,
    pub calibration_file: Option<PathBuf>,
    /// Collects activations while the model reads the calibration file.
    pub calibration: Option<Calibration>,
    /// What the calibration found, once it is over.
    pub importance: Importance,
    pub write_uqff: Option<PathBuf>,
}

pub(super) const OPTIONS: &[LoadOption] = &[
    LoadOption::new(
        "isq",
        "with_isq",
        Parsed(with_isq_text),
        "Quantize while loading: a mix for 2, 3, 4, 5, 6 or 8 bits, or one type such as Q4K or Q8_0",
    )
    .flag("--isq", "ISQ", Commands::ReadingWeights)
    .python("in_situ_quant")
    .python_type("str | int"),
    LoadOption::new(
        "dtype",
        "with_dtype",
        Parsed(|builder, text| Ok(builder.with_dtype(text.parse()?))),
        "The type of float weights: auto (as stored), bf16, f16, or f32, which also keeps the cache in f32",
    )
    .default("auto")
    .flag("--dtype", "DTYPE", Commands::ReadingWeights),
    LoadOption::new(
        "topology",
        "with_topology_from_path",
        File(|builder, path| builder.with_topology_from_path(path)),
        "A TOML or YAML file that sets the quantization and the device of layers and matrices",
    )
    .flag("--topology", "FILE", Commands::ReadingWeights)
    .only_for(UsedBy::LanguageModels, |config| !config.quantization.topology.is_empty()),
    LoadOption::new(
        "imatrix",
        "with_imatrix",
        PathOrName(|builder, path| builder.with_imatrix(path.into())),
        "An importance matrix from llama.cpp, to guide quantization",
    )
    .flag("--imatrix", "FILE", Commands::ReadingWeights)
    .only_for(UsedBy::LanguageModels, |config| config.quantization.imatrix.is_some()),
    LoadOption::new(
        "calibration_file",
        "with_calibration_file",
        PathOrName(|builder, path| builder.with_calibration_file(path.into())),
        "A text to measure importance on first, to guide quantization",
    )
    .flag("--calibration-file", "FILE", Commands::ReadingWeights),
    LoadOption::new(
        "write_uqff",
        "write_uqff",
        OutputPath(|builder, path| builder.write_uqff(path.into())),
        "Write the model to this file, and load it from there",
    )
    .no_toml(),
];

impl<Kind: Expects> Builder<Kind> {
    /// Quantizes the layers' weights to one type while they load.
    ///
    /// Embeddings and the output head get at least six bits. Rows whose length the type's blocks do not
    /// divide get a nearby type.
    pub fn with_isq(mut self, isq: IsqType) -> Self {
        self.config.quantization.isq = Some(isq.into());
        self
    }

    /// Like [`with_isq`](Self::with_isq), with more bits for the weights that matter most.
    pub fn with_auto_isq(mut self, bits: IsqBits) -> Self {
        self.config.quantization.isq = Some(bits.into());
        self
    }

    /// Converts the weights to a float type. By default they stay as stored.
    pub fn with_dtype(mut self, dtype: ModelDType) -> Self {
        self.config.quantization.dtype = dtype;
        self
    }

    /// Sets the quantization and the device of the layers and matrices that it names. The others keep the builder's.
    pub fn with_topology(mut self, topology: Topology) -> Self {
        self.config.quantization.topology = topology;
        self
    }

    /// Like [`with_topology`](Self::with_topology), from a TOML or YAML file.
    pub fn with_topology_from_path(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(self.with_topology(Topology::from_path(path)?))
    }

    /// Guides quantization with an importance matrix from llama.cpp, in either of its forms.
    pub fn with_imatrix(mut self, path: PathBuf) -> Self {
        self.config.quantization.imatrix = Some(path);
        self
    }

    /// Guides quantization by first running the model, at eight bits, on up to 65,536 tokens of this text file.
    pub fn with_calibration_file(mut self, path: PathBuf) -> Self {
        self.config.quantization.calibration_file = Some(path);
        self
    }

    /// Makes [`build`](Self::build) write the model to this file, as [`quantize`](Self::quantize) does, and load it from there.
    pub fn write_uqff(mut self, path: PathBuf) -> Self {
        self.config.quantization.write_uqff = Some(path);
        self
    }
}

fn with_isq_text(builder: ModelBuilder, text: &str) -> Result<ModelBuilder> {
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        Ok(builder.with_auto_isq(text.parse()?))
    } else {
        Ok(builder.with_isq(text.parse()?))
    }
}

impl QuantizationConfig {
    /// Whether the layers that a checkpoint has quantized already are to be turned back into floats.
    pub fn dequantizes(&self) -> bool {
        self.dtype != ModelDType::Auto
    }
}

impl EngineConfig {
    pub(super) fn validate_quantization(&self) -> Result<()> {
        const NEEDLESS: &str = "it only guides quantization; give `isq` or a topology too";
        let QuantizationConfig { isq, topology, imatrix, calibration_file, .. } = &self.quantization;
        let quantizes = isq.is_some() || topology.quantizes();
        refuse_if(
            imatrix.is_some() && calibration_file.is_some(),
            "imatrix",
            "it cannot be given with `calibration_file`",
        )?;
        refuse_if(imatrix.is_some() && !quantizes, "imatrix", NEEDLESS)?;
        refuse_if(calibration_file.is_some() && !quantizes, "calibration_file", NEEDLESS)
    }
}
