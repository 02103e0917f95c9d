//! What a sampler asks a device to do to its logits, so that only the highest need be copied to the host.

/// How many of a row's highest logits are selected.
pub const TOP_K: usize = 64;

/// Asks for the top k of each row of a batch's logits.
#[derive(Clone, Debug, Default)]
pub struct TopKRequest {
    /// The changes to make to each row first.
    pub rows: Vec<LogitEdits>,
    /// Whether each result is to have its [`TopK::raw`].
    pub needs_logprobs: bool,
}

/// The penalties, biases and grammar of one row.
#[derive(Clone, Debug, Default)]
pub struct LogitEdits {
    /// It divides the logit of a repeated token if that is positive, and otherwise multiplies it.
    pub repetition_penalty: f32,
    /// At most one edit for each token.
    pub tokens: Vec<TokenEdit>,
    /// A bit for each token, which is clear if the token is ruled out.
    pub bitmask: Option<Vec<u32>>,
}

/// A change to one token's logit.
#[derive(Clone, Copy, Debug)]
pub struct TokenEdit {
    /// The token's id.
    pub token: u32,
    /// Whether the repetition penalty applies.
    pub is_repeated: bool,
    /// What is added after that. Minus infinity rules the token out.
    pub bias: f32,
}

/// The highest logits of one row. Each list is in order of descending logit, and a tie goes to the lower token.
#[derive(Clone, Debug)]
pub struct TopK {
    /// The top k after the row's edits, or all the tokens that those leave if they are fewer. It is not empty.
    pub edited: Vec<TopLogit>,
    /// For logprobs: the top k before the edits, and the log-sum-exp of the whole row before them.
    pub raw: Option<(Vec<TopLogit>, f32)>,
}

/// One of a row's highest logits.
#[derive(Clone, Copy, Debug)]
pub struct TopLogit {
    /// The token's id.
    pub token: u32,
    /// The logit that it was selected by.
    pub logit: f32,
    /// Its logit before the row's edits.
    pub raw_logit: f32,
}
