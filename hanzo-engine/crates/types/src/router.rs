//! How the router of a mixture of experts chooses and weights them.

/// How router logits become the scores of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouterScoring {
    /// The softmax over all the experts.
    Softmax,
    /// The sigmoid of each logit.
    Sigmoid,
    /// `sqrt(ln(1 + exp(logit)))`.
    SqrtSoftplus,
    /// Experts are taken one at a time. Each is weighted by a softmax over the remaining logits that lie within a
    /// fraction of `2 × jitter` of its own.
    SparseMixer {
        /// The jitter that the router was trained with.
        jitter: f32,
    },
}

/// The top-k router of one layer.
#[derive(Clone, Debug)]
pub struct Router {
    /// The number of experts, each of which has a logit.
    pub num_experts: usize,
    /// How many experts a token goes through.
    pub top_k: usize,
    /// How logits become scores.
    pub scoring: RouterScoring,
    /// For each expert, what is added to its score to select it, but not to weight it. It may be empty.
    pub selection_bias: Vec<f32>,
    /// The experts form this many groups of equal size.
    pub num_groups: usize,
    /// A token selects experts only within this many of the best groups. With sigmoid scores a group counts as the sum of
    /// its two best experts, and otherwise as its best.
    pub top_k_groups: usize,
    /// Whether a token's weights are divided by their sum, before `scale` is applied.
    pub renormalize: bool,
    /// What every weight is multiplied by.
    pub scale: f32,
    /// For each expert, what its weight is multiplied by after that. It may be empty.
    pub expert_scales: Vec<f32>,
}
