//! Requests for pooling models, which turn a text into an embedding or into scores instead of continuing it.

/// One sequence to pool. A pair is encoded as one sequence, as a cross-encoder takes it.
#[derive(Clone, Debug)]
pub enum PoolingInput {
    Text(String),
    Pair(String, String),
    Tokens(Vec<u32>),
}

/// The inputs of a pooling request, and how to tokenize them.
#[derive(Clone, Debug, Default)]
pub struct PoolingInputs {
    pub items: Vec<PoolingInput>,
    /// Whether an input that is too long is cut short, instead of refused.
    pub truncate: bool,
    pub parse_control_tokens: bool,
    /// Which of the model's sentence-transformers prompts goes before each text.
    pub prompt_name: Option<String>,
}

/// Texts to embed: `EmbeddingRequest::builder().add_prompt("quiet harbour")`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EmbeddingRequest {
    #[doc(hidden)]
    pub inputs: PoolingInputs,
    #[doc(hidden)]
    pub dimensions: Option<usize>,
    #[doc(hidden)]
    pub normalize: Option<bool>,
}

/// Another name for [`EmbeddingRequest`], which is its own builder.
pub type EmbeddingRequestBuilder = EmbeddingRequest;

impl EmbeddingRequest {
    /// A request with no inputs yet.
    pub fn builder() -> Self {
        Self::default()
    }

    /// Adds a text.
    pub fn add_prompt(self, text: impl ToString) -> Self {
        self.add_prompts([text])
    }

    /// Adds texts.
    pub fn add_prompts(mut self, texts: impl IntoIterator<Item = impl ToString>) -> Self {
        self.inputs.items.extend(texts.into_iter().map(|text| PoolingInput::Text(text.to_string())));
        self
    }

    /// Adds ids from this model's tokenizer. They are used as they are, with no special tokens or prompt added.
    pub fn add_tokens(self, tokens: impl Into<Vec<u32>>) -> Self {
        self.add_tokens_batch([tokens])
    }

    /// Adds several lists of ids.
    pub fn add_tokens_batch(mut self, lists: impl IntoIterator<Item = impl Into<Vec<u32>>>) -> Self {
        self.inputs.items.extend(lists.into_iter().map(|tokens| PoolingInput::Tokens(tokens.into())));
        self
    }

    /// Cuts the end off an input that is too long, instead of refusing it. Its closing special token is kept.
    pub fn with_truncate_sequence(mut self, truncate: bool) -> Self {
        self.inputs.truncate = truncate;
        self
    }

    /// Puts one of the model's own prompts before each text.
    ///
    /// `query` and `document` work with every model, and add nothing if it has no such prompt.
    pub fn with_prompt_name(mut self, name: impl ToString) -> Self {
        self.inputs.prompt_name = Some(name.to_string());
        self
    }

    /// Keeps only the first values of each vector, and scales those to a length of one.
    pub fn with_dimensions(mut self, dimensions: usize) -> Self {
        self.dimensions = Some(dimensions);
        self
    }

    /// Says whether vectors are scaled to a length of one. By default the model's files decide.
    pub fn with_normalize(mut self, normalize: bool) -> Self {
        self.normalize = Some(normalize);
        self
    }

    /// Lets text such as `[SEP]` become a control token, as it does in transformers. By default it stays text.
    pub fn parse_control_tokens(mut self, parse: bool) -> Self {
        self.inputs.parse_control_tokens = parse;
        self
    }
}

/// Documents to put in order of how well they answer a query.
#[derive(Clone, Debug)]
#[must_use]
pub struct RerankRequest {
    #[doc(hidden)]
    pub query: String,
    #[doc(hidden)]
    pub documents: Vec<String>,
    #[doc(hidden)]
    pub truncate: bool,
    #[doc(hidden)]
    pub top_n: Option<usize>,
    #[doc(hidden)]
    pub max_tokens_per_doc: Option<usize>,
}

impl RerankRequest {
    /// Scores each document against the query.
    pub fn new(query: impl ToString, documents: impl IntoIterator<Item = impl ToString>) -> Self {
        let documents = documents.into_iter().map(|document| document.to_string()).collect();
        Self { query: query.to_string(), documents, truncate: true, top_n: None, max_tokens_per_doc: None }
    }

    /// Returns only the best `n`.
    pub fn with_top_n(self, n: usize) -> Self {
        Self { top_n: Some(n), ..self }
    }

    /// Reads only the first `tokens` of each document.
    pub fn with_max_tokens_per_doc(self, tokens: usize) -> Self {
        Self { max_tokens_per_doc: Some(tokens), ..self }
    }

    /// By default the end is cut off the longer text of a pair that is too long. With `false`, such a pair is an error.
    pub fn with_truncate_sequence(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }
}

/// Texts, or pairs of texts, to score against a model's labels.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClassificationRequest(pub PoolingInputs);

impl ClassificationRequest {
    /// A request with no inputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a text.
    pub fn add_text(mut self, text: impl ToString) -> Self {
        self.0.items.push(PoolingInput::Text(text.to_string()));
        self
    }

    /// Adds two texts that are read together, such as a premise and a hypothesis.
    pub fn add_pair(mut self, first: impl ToString, second: impl ToString) -> Self {
        self.0.items.push(PoolingInput::Pair(first.to_string(), second.to_string()));
        self
    }

    /// Cuts the end off an input that is too long, instead of refusing it. A guard then misses what was cut.
    pub fn with_truncate_sequence(mut self, truncate: bool) -> Self {
        self.0.truncate = truncate;
        self
    }
}

/// How the states of a text's tokens become one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PoolingType {
    First,
    Max,
    Mean,
    SumOverRoot,
    /// Each token counts for one more than its position.
    WeightedMean,
    Last,
}
