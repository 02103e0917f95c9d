//! The responses of pooling models: embeddings, rankings and labels' scores.

/// A vector for each input, in order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EmbeddingResponse {
    /// The vectors.
    pub embeddings: Vec<Vec<f32>>,
    /// Token counts.
    pub usage: InputUsage,
}

/// The documents in order of relevance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RerankResponse {
    /// The best first. Equal ones keep their order.
    pub results: Vec<Ranking>,
    /// Token counts.
    pub usage: InputUsage,
}

/// How well one document answers a query.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ranking {
    /// The document's place in the request.
    pub index: usize,
    /// Higher is better. It is from 0 to 1, unless the model's config asks for raw scores.
    pub score: f32,
}

/// The labels' scores for each input, in order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClassificationResponse {
    /// For each input, all the labels, the likeliest first.
    pub results: Vec<Vec<LabelScore>>,
    /// Token counts.
    pub usage: InputUsage,
}

/// How well one label fits an input.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LabelScore {
    /// Its name in the model's config.
    pub label: String,
    /// A probability, unless the model's config asks for raw scores.
    pub score: f32,
}

/// The token counts of a pooling request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputUsage {
    /// The tokens that were read, special ones included.
    pub prompt_tokens: usize,
    /// How many inputs were cut short.
    pub truncated_inputs: usize,
}
