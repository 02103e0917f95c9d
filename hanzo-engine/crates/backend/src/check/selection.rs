//! The GPU self-test's checks of the kernels that select: the top k logits, and a token's experts.

use hanzo_engine_core::Result;
use hanzo_engine_types::{LogitEdits, Router, RouterScoring, TokenEdit, TopKRequest};

use super::{Checker, F32_BOUND, noise, strided};
use crate::BatchOutput;

impl Checker<'_> {
    pub(super) fn check_top_k(&mut self) -> Result<()> {
        for vocab_size in [40, 263, 50_001] {
            let unedited = vec![LogitEdits::default(); 4];
            for (name, rows, needs_logprobs) in
                [("raw", unedited, false), ("edited", edits_of(vocab_size), true)]
            {
                let request = TopKRequest { rows, needs_logprobs };
                self.compare(format!("the top k of {vocab_size} {name} logits"), F32_BOUND, |backend| {
                    let logits = strided(backend, 1, request.rows.len(), vocab_size);
                    // Falling back to whole rows leaves no outputs, which fails the check.
                    let BatchOutput::TopK(rows) = backend.download_top_k(logits, &request)? else {
                        return Ok(Vec::new());
                    };
                    let mut tokens = Vec::new();
                    let mut values = Vec::new();
                    for row in rows {
                        let (raw, log_sum_exp) = row.raw.unwrap_or_default();
                        values.push(log_sum_exp);
                        for top in row.edited.into_iter().chain(raw) {
                            // Small numbers, so that an id that is off by one is a large error.
                            tokens.extend([top.token % 256, top.token / 256].map(|part| part as f32));
                            values.extend([top.logit, top.raw_logit]);
                        }
                    }
                    Ok(vec![backend.upload(tokens, 1), backend.upload(values, 1)])
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn check_routing(&mut self) -> Result<()> {
        use RouterScoring::*;
        for (name, scoring, num_experts, top_k, num_groups) in [
            ("softmax", Softmax, 7, 2, 1),
            ("grouped softmax", Softmax, 160, 6, 8),
            ("grouped sigmoid", Sigmoid, 256, 8, 8),
            ("softplus", SqrtSoftplus, 130, 6, 1),
            ("sparse mixer", SparseMixer { jitter: 0.3 }, 16, 2, 1),
        ] {
            let has_bias = matches!(scoring, Sigmoid | SqrtSoftplus);
            let router = Router {
                num_experts,
                top_k,
                scoring,
                selection_bias: if has_bias { noise(1, num_experts) } else { Vec::new() },
                num_groups,
                top_k_groups: num_groups.div_ceil(3),
                renormalize: has_bias,
                scale: 2.5,
                expert_scales: noise(2, num_experts),
            };
            self.compare(format!("{name} routing among {num_experts} experts"), F32_BOUND, |backend| {
                let loaded = backend.load_router(&router);
                let logits = strided(backend, 3, 9, num_experts);
                let given = (0..9 * top_k).map(|route| (route * route % num_experts) as f32).collect();
                let given = loaded.route_to(backend.upload(given, top_k), logits.clone(), backend)?;
                let given_ids = given.experts.to_host().iter().map(|&id| id as f32).collect();
                let routes = loaded.route(logits, backend)?;
                // Each token's routes are compared in order of expert.
                let ids = routes.experts.to_host();
                let mut order = Vec::from_iter(0..ids.len());
                order.sort_by_key(|&route| (route / top_k, ids[route]));
                let sorted_ids = order.iter().map(|&route| ids[route] as f32).collect();
                let sorted_weights = backend.gather(&routes.weights, order.into_iter());
                Ok(vec![
                    backend.upload(sorted_ids, 1),
                    sorted_weights,
                    backend.upload(given_ids, 1),
                    given.weights,
                ])
            })?;
        }
        Ok(())
    }
}

/// Rows with no edit, with penalties, with penalties under a loose bitmask, and with a bitmask that leaves two tokens.
fn edits_of(vocab_size: usize) -> Vec<LogitEdits> {
    let edit = |token: usize| TokenEdit {
        token: token as u32,
        is_repeated: token.is_multiple_of(2),
        bias: if token.is_multiple_of(7) { f32::NEG_INFINITY } else { (token % 5) as f32 / 8.0 - 0.25 },
    };
    let penalized = LogitEdits {
        repetition_penalty: 2.0,
        tokens: (0..vocab_size).step_by(3).map(edit).collect(),
        bitmask: None,
    };
    let words = vocab_size.div_ceil(32);
    let mut tight = vec![0; words];
    tight[1] = 0b1001;
    vec![
        LogitEdits::default(),
        penalized.clone(),
        LogitEdits { bitmask: Some(vec![0x5a5a_f00f; words]), ..penalized },
        LogitEdits { bitmask: Some(tight), ..LogitEdits::default() },
    ]
}
