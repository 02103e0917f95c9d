//! A forward pass's result on the host, and the plain form of selecting the top k logits.

use hanzo_engine_types::{LogitEdits, TOP_K, TopK, TopKRequest, TopLogit};

/// The result of a forward pass, on the host, with an entry for each requested token.
pub enum BatchOutput {
    /// Whole rows of logits or of hidden states, one after another.
    Rows { values: Vec<f32>, row_len: usize },
    /// Only the highest logits of each row.
    TopK(Vec<TopK>),
}

impl BatchOutput {
    pub const EMPTY: Self = Self::TopK(Vec::new());

    /// The values of whole rows, which is what a caller gets unless it asks for the top k.
    pub fn into_values(self) -> Vec<f32> {
        match self {
            Self::Rows { values, .. } => values,
            Self::TopK(_) => Vec::new(),
        }
    }
}

/// Does by sorting what a GPU's kernels do for `request`. It is what those are tested against.
pub fn select_top_k(logits: &[f32], request: &TopKRequest) -> Vec<TopK> {
    let select = |(raw, edits): (&[f32], &LogitEdits)| {
        let log_sum_exp = raw.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
        TopK {
            edited: highest(&edited(raw, edits), raw),
            raw: request.needs_logprobs.then(|| (highest(raw, raw), log_sum_exp)),
        }
    };
    logits.chunks(logits.len() / request.rows.len()).zip(&request.rows).map(select).collect()
}

fn edited(raw: &[f32], edits: &LogitEdits) -> Vec<f32> {
    let mut logits = raw.to_vec();
    for edit in &edits.tokens {
        let logit = &mut logits[edit.token as usize];
        if edit.is_repeated {
            let penalty = edits.repetition_penalty;
            *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
        }
        *logit += edit.bias;
    }
    if let Some(bitmask) = &edits.bitmask {
        for (token, logit) in logits.iter_mut().enumerate() {
            if bitmask[token / 32] >> (token % 32) & 1 == 0 {
                *logit = f32::NEG_INFINITY;
            }
        }
    }
    logits
}

fn highest(logits: &[f32], raw: &[f32]) -> Vec<TopLogit> {
    let all =
        (0..).zip(logits).zip(raw).map(|((token, &logit), &raw_logit)| TopLogit { token, logit, raw_logit });
    let mut allowed = Vec::from_iter(all.filter(|top| top.logit > f32::NEG_INFINITY));
    allowed.sort_by(|a, b| b.logit.total_cmp(&a.logit));
    allowed.truncate(TOP_K);
    allowed
}
