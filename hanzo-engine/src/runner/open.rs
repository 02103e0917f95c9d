//! Finds a model's files, checks them, and works out what kind of model they hold.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use hanzo_engine_kernels::DType;
use serde_json::Value;

use super::adapters::Adapting;
use super::saved::{Saving, identify};
use super::senses::{Found, Search};
use super::text::tokenizer_of;
use super::tiles::TileEncoder;
use super::{AdapterFiles, Base, ModelInfo, Options, Reading, Runner, Senses, TextSetup, whole};
use crate::backend::{Backends, session};
use crate::cache::{Cache, StateKind};
use crate::format::adapter::XLora;
use crate::format::{Checkpoint, Identity, Projectors, Tensors, imatrix, prequantized};
use crate::models::senses::AssembleTower;
use crate::models::{self, Architecture, Assemble, Task, vision};
use crate::nn::{Network, Tower};
use crate::step::AdapterRef;
use crate::weights::adapt::{Mixer, merge};
use crate::weights::{self, Importance, Plan, Precision, Purpose, WeightBytes, Weights};
use crate::{Error, ModelDType, ModelKind, Result, Tokenizer};

/// A model whose files are here and have been checked, and whose weights have not been read.
pub(super) struct Opened {
    recipe: Recipe,
    config: Value,
    pub tensors: Tensors,
    precision: Precision,
    adapters: Vec<(String, AdapterFiles)>,
    xlora: Option<XLora>,
    pub identity: Identity,
    pub saving: Option<Saving>,
    pub is_encoder: bool,
    /// Whether the inputs of BF16 weights may be rounded to BF16.
    pub may_round_to_bf16: bool,
    pub setup: Setup,
}

struct Recipe(Assemble, [Option<AssembleTower>; 2]);
type Towers = [Option<Box<dyn Tower>>; 2];

/// All that is known of a model besides its weights.
pub(crate) struct Setup {
    pub text: TextSetup,
    pub senses: Senses,
    pub reading: Option<Reading>,
    pub info: ModelInfo,
    pub base: Base,
    /// Those that were loaded with it, by name.
    pub adapters: Vec<(String, AdapterRef)>,
}

impl Opened {
    pub fn new(options: &Options) -> Result<Self> {
        let (checkpoint, projectors) = options.locator.open_with_projectors(&options.monitor)?;
        Self::of(&checkpoint, &projectors, options)
    }

    pub fn of(checkpoint: &Checkpoint, projectors: &Projectors, options: &Options) -> Result<Self> {
        if let Checkpoint::Gguf(file) = checkpoint
            && file.metadata.contains_key("adapter.type")
        {
            return Err(Error::file(
                &file.path,
                "it is an adapter; give its base model, and this with `--lora`",
            ));
        }
        if let Checkpoint::Gguf(file) = checkpoint
            && file.tensors.is_empty()
        {
            return Err(Error::file(&file.path, "it holds only a vocabulary, and no weights to run"));
        }
        if let Some(kind) = whole::kind_of(checkpoint) {
            return Err(kind.cannot("be shared, written to a file or run by steps"));
        }
        let (config, architecture) = (config_of(checkpoint)?, architecture_of(checkpoint)?);
        if architecture.is_indivisible() && (options.cluster.is_some() || options.xlora.is_some()) {
            return Err(Error::Unsupported(format!(
                "`{}` cannot run in a cluster or with an X-LoRA",
                architecture.name
            )));
        }
        let assemble = (architecture.configure)(&config)?;
        match models::settings::check(checkpoint, &config, architecture) {
            // A UQFF file's settings are checked when it is written, and one from before that check must still open.
            Err(error) if checkpoint.baked().is_some() => options.monitor.warn(format_args!("{error}")),
            checked => checked?,
        }
        let reading = Reading::detect(checkpoint, &config, architecture)?;
        if reading.as_ref().is_some_and(|reading| reading.lacks_pooler) {
            options.monitor.warn(format_args!(
                "this file has no pooler, which llama.cpp's converter drops, so its scores are llama.cpp's and not the \
                 original model's; use the model's safetensors for those"
            ));
        }
        let lender = open_tokenizer_model(options)?;
        let mut text = TextSetup::load(lender.as_ref().unwrap_or(checkpoint), &config, options)?;
        let search = Search { options, decoder: architecture, config: &config, tokenizer: &text.tokenizer };
        let Found { senses, towers, tensors: mut of_towers } =
            if reading.is_none() { search.run(checkpoint, projectors)? } else { Found::default() };
        text.chat.prepare_for(senses.markups());
        let kind = kind_of(reading.as_ref(), senses.sight.is_some(), senses.hearing.is_some());
        let is_gguf = matches!(checkpoint, Checkpoint::Gguf(_));
        options.validate_for(kind, is_gguf)?;

        let (as_floats, base) = (options.dtype != ModelDType::Auto, Base::new(checkpoint, &config, options)?);
        let mut tensors = tensors_of(checkpoint, as_floats)?;
        if let (Checkpoint::Folder(folder), Some(reading), None) = (checkpoint, &reading, checkpoint.baked())
        {
            tensors.extend(reading.dense_tensors(folder)?);
        }
        tensors.append(&mut of_towers);
        let layers = config["num_hidden_layers"].as_u64().map_or(usize::MAX, |layers| layers as usize);
        tensors.retain(|name, _| weights::is_used(name, layers, towers.iter().any(Option::is_some)));
        let info = ModelInfo::new(checkpoint, &config, Some(&tensors), Some(kind))?;
        // A model that only reads has no requests that could choose.
        let (apart, merged) = if kind.generates() { (&options.lora, &None) } else { (&None, &options.lora) };
        let mut identity = Identity::default();
        identity.add_tensors(tensors.values());
        for source in options.merged_loras.iter().chain(merged) {
            let lora = base.open_lora(source, &options.monitor)?;
            identity.add_lora(&lora);
            merge(&mut tensors, lora, as_floats)?;
        }
        let named = apart
            .iter()
            .map(|source| (Options::DEFAULT_ADAPTER, source))
            .chain(options.adapters.iter().map(|(name, source)| (&**name, source)));
        let own = vision::phi4::own_loras(&config, &tensors);
        if !own.is_empty() && options.cluster.is_some() {
            return Err(Error::Unsupported("a model with LoRAs of its own cannot run in a cluster".into()));
        }
        let adapters = own
            .into_iter()
            .map(|(name, lora)| Ok((name.to_owned(), AdapterFiles::Lora(lora))))
            .chain(
                named.map(|(name, source)| Ok((name.to_owned(), base.open(source, Some(&options.monitor))?))),
            )
            .collect::<Result<_>>()?;
        let xlora =
            options.xlora.as_ref().map(|source| base.open_xlora(source, &options.monitor)).transpose()?;
        options.topology.check(&tensors)?;
        let mut precision = Precision::new(options.dtype, options.isq, &tensors);
        precision.topology = options.topology.clone();
        precision.importance = match &options.imatrix {
            Some(path) => read_importance(path, architecture, is_gguf)?,
            None => options.importance.clone(),
        };
        if options.prefix_cache_dir.is_some() {
            xlora.iter().for_each(|files| identity.add_xlora(files));
            identify(&mut identity, &config, &tensors, &precision, options)?;
        }
        // GGUF files are made for llama.cpp, which rounds too.
        let may_round_to_bf16 = options.dtype == ModelDType::BF16
            || is_gguf && tensors.values().any(|tensor| matches!(tensor.dtype, Ok(DType::BF16)));
        Ok(Self {
            recipe: Recipe(assemble, towers),
            config,
            adapters,
            xlora,
            tensors,
            precision,
            identity,
            saving: None,
            is_encoder: architecture.is_encoder(),
            may_round_to_bf16,
            setup: Setup { text, senses, reading, info, base, adapters: Vec::new() },
        })
    }

    pub fn weight_bytes(&self) -> WeightBytes {
        self.precision.bytes(&self.tensors)
    }

    /// Stands for its config, and for how its weights are kept.
    pub fn fingerprint(&self, options: &Options) -> Result<String> {
        let mut identity = Identity::default();
        identify(&mut identity, &self.config, &self.tensors, &self.precision, options)?;
        identity.glance()
    }

    /// Unless it `slides`, its layers with a window keep all their pages.
    pub fn load(self, backends: Backends, options: &Options, slides: bool) -> Result<(Runner, Setup)> {
        session(backends.uses_gpu, || self.read_weights(backends, options, slides))
    }

    fn read_weights(
        mut self,
        backends: Backends,
        options: &Options,
        slides: bool,
    ) -> Result<(Runner, Setup)> {
        let sites = RefCell::default();
        let purpose = options.calibration.as_ref().map_or(Purpose::Adaptable(&sites), Purpose::Calibration);
        let root = Weights::new(&self.tensors, &self.precision, &backends, &options.monitor, purpose);
        let (model, towers) = self.recipe.assemble(&root, self.setup.reading.as_mut())?;
        let (generates, sites) = (self.setup.reading.is_none(), sites.into_inner());
        let mixer = self
            .xlora
            .map(|files| Mixer::load(&files, &sites, &*backends.outer, model.width, options.dtype))
            .transpose()?;
        let (states, kind) = (model.stack.states(), self.precision.cache(options.cache_type));
        let new_cache = || Cache::new(&backends, &states, kind, slides && !model.is_bidirectional);
        let cache = mixer.iter().fold(new_cache(), |cache, _| cache.with_twin(new_cache()));
        // The other kinds of layer send the GPU more than a step's usual tables, and experts are chosen on the host.
        let is_plain = states.iter().all(|state| matches!(state, StateKind::Attention { .. }))
            && !model.stack.has_experts()
            && !model.has_own_tables;
        let (replayer, tiles) =
            (backends.outer.replayer().filter(|_| is_plain && backends.is_one()), TileEncoder::new(towers));
        self.precision.importance = Importance::default();
        let adapting = Adapting::new(sites, self.precision, mixer, &self.tensors);
        let mut runner = Runner {
            replayer,
            ropes: Vec::new(),
            model,
            cache,
            tiles,
            generates,
            adapting,
            saving: self.saving,
            states: Vec::new(),
            backends,
            followers: None,
        };
        for (name, files) in self.adapters {
            self.setup.adapters.push((name, runner.load_adapter(&files)?));
        }
        Ok((runner, self.setup))
    }

    /// Checks the weights against the config, and says how each matrix would be kept. None is read.
    pub fn survey(
        mut self,
        backends: &Backends,
        options: &Options,
    ) -> Result<(Tensors, BTreeMap<String, Plan>)> {
        let plans = RefCell::default();
        let root =
            Weights::new(&self.tensors, &self.precision, backends, &options.monitor, Purpose::Survey(&plans));
        self.recipe.assemble(&root, self.setup.reading.as_mut())?;
        Ok((self.tensors, plans.into_inner()))
    }
}

impl Recipe {
    fn assemble(self, root: &Weights, reading: Option<&mut Reading>) -> Result<(Network, Towers)> {
        if root.is_follower() {
            let model = (self.0)(root, if root.has_head() { Task::Generate } else { Task::Embed })?;
            root.check_all_read()?;
            return Ok((model, [None, None]));
        }
        let mut model = (self.0)(root, reading.as_deref().map_or(Task::Generate, Reading::task))?;
        reading.map(|reading| reading.complete(&mut model, root)).transpose()?;
        let [sight, hearing] = self.1.map(|own| own.map(|assemble| assemble(root, model.width)).transpose());
        let towers = [sight?, hearing?];
        root.check_all_read()?;
        Ok((model, towers))
    }
}

/// Under the names that the shared blocks know.
pub(super) fn tensors_of(checkpoint: &Checkpoint, as_floats: bool) -> Result<Tensors> {
    match (checkpoint.baked(), checkpoint) {
        (Some(baked), _) => Ok(baked.clone()),
        (None, Checkpoint::Folder(folder)) => {
            let outer = vision::Architecture::for_config(&folder.config).into_iter();
            (architecture_of(checkpoint)?.adapt)(
                outer.fold(folder.tensors(as_floats)?, |tensors, own| (own.adapt)(tensors)),
            )
        }
        (None, Checkpoint::Gguf(file)) => architecture_of(checkpoint)?.gguf.tensors(file),
    }
}

fn read_importance(path: &Path, architecture: &Architecture, is_gguf: bool) -> Result<Importance> {
    let renamed = imatrix::read(path)?
        .into_iter()
        .filter_map(|(name, squares)| Some((architecture.gguf.rename(&name)?, squares)));
    // GGUF has the columns of these in another order, and latent expansions in another shape.
    let carries_over =
        |name: &str| is_gguf || !name.contains(".linear_attn.out_proj.") && !name.contains("_b_proj.");
    let importance = Importance::new(renamed.filter(|(name, _)| carries_over(name)));
    match importance.is_empty() {
        true => Err(Error::file(path, "it names none of this model's matrices")),
        false => Ok(importance),
    }
}

pub(super) fn kind_of(reading: Option<&Reading>, sees: bool, hears: bool) -> ModelKind {
    match reading {
        Some(reading) => reading.kind(),
        None if sees => ModelKind::Vision,
        None if hears => ModelKind::Audio,
        None => ModelKind::Text,
    }
}

fn open_tokenizer_model(options: &Options) -> Result<Option<Checkpoint>> {
    options.tokenizer_model.as_ref().map(|model| options.locator_of(model).open(&options.monitor)).transpose()
}

/// Loads nothing else.
pub(crate) fn load_tokenizer(options: &Options) -> Result<Tokenizer> {
    let checkpoint =
        open_tokenizer_model(options)?.map_or_else(|| options.locator.open(&options.monitor), Ok)?;
    tokenizer_of(&checkpoint, options)
}

pub(super) fn config_of(checkpoint: &Checkpoint) -> Result<Value> {
    match checkpoint {
        Checkpoint::Folder(folder) => Ok(models::config::flatten(&folder.config)),
        Checkpoint::Gguf(file) => models::gguf::config(file),
    }
}

pub(super) fn architecture_of(checkpoint: &Checkpoint) -> Result<&'static Architecture> {
    let config = match checkpoint {
        Checkpoint::Gguf(file) => return Architecture::for_gguf(file.architecture()?),
        Checkpoint::Folder(folder) => models::config::flatten(&folder.config),
    };
    let architecture = Architecture::for_config(&config)?;
    prequantized::check_method(&config).map(|()| architecture)
}
