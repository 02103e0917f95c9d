//! Choosing each token's experts from the logits of its router.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouterScoring {
    Softmax,
    Sigmoid,
    /// Each choice in turn is weighted by a softmax over the logits that are within this fraction of its own.
    SparseMixer(f32),
}

#[derive(Clone, Debug)]
pub struct Router {
    pub experts: usize,
    /// For each token.
    pub top_k: usize,
    pub scoring: RouterScoring,
    /// Is added to the scores to choose, but not to weigh. It may be empty.
    pub bias: Vec<f32>,
    /// The experts are in this many groups, and a token chooses within the best `kept_groups` of them.
    pub groups: usize,
    pub kept_groups: usize,
    /// Whether a token's weights are made to add up to one, before they are scaled.
    pub normalizes: bool,
    pub scale: f32,
}

/// The places of the `count` largest values, in the order of those places. The earlier wins a tie.
pub fn top_k_indices(values: &[f32], count: usize) -> Vec<usize> {
    let mut places = Vec::from_iter(0..values.len());
    if count < values.len() {
        places.select_nth_unstable_by(count, |&a, &b| values[b].total_cmp(&values[a]).then(a.cmp(&b)));
        places.truncate(count);
        places.sort_unstable();
    }
    places
}

impl Router {
    /// Each token's experts, and their weights.
    pub fn route(&self, mut logits: Vec<f32>) -> (Vec<u32>, Vec<f32>) {
        let routes = logits.chunks_exact_mut(self.experts).flat_map(|logits| match self.scoring {
            RouterScoring::SparseMixer(jitter) => {
                Vec::from_iter((0..self.top_k).map(|_| take_best(logits, jitter)))
            }
            _ => self.by_scores(logits),
        });
        routes.map(|(expert, weight)| (expert as u32, weight)).unzip()
    }

    fn by_scores(&self, scores: &mut [f32]) -> Vec<(usize, f32)> {
        if self.scoring == RouterScoring::Sigmoid {
            scores.iter_mut().for_each(|score| *score = 1.0 / (1.0 + (-*score).exp()));
        } else {
            let best = scores.iter().copied().fold(f32::MIN, f32::max);
            scores.iter_mut().for_each(|score| *score = (*score - best).exp());
            let total: f32 = scores.iter().sum();
            scores.iter_mut().for_each(|score| *score /= total);
        }
        let mut ranks = scores.to_vec();
        ranks.iter_mut().zip(&self.bias).for_each(|(rank, bias)| *rank += bias);
        if self.kept_groups < self.groups {
            let (len, leaders) =
                (self.experts / self.groups, if self.scoring == RouterScoring::Sigmoid { 2 } else { 1 });
            let merits = ranks
                .chunks(len)
                .map(|group| top_k_indices(group, leaders).into_iter().map(|at| group[at]).sum());
            let kept = top_k_indices(&Vec::from_iter(merits), self.kept_groups);
            (0..self.groups)
                .filter(|group| !kept.contains(group))
                .for_each(|group| ranks[group * len..][..len].fill(f32::NEG_INFINITY));
        }
        let chosen = top_k_indices(&ranks, self.top_k);
        let total = if self.normalizes {
            chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20
        } else {
            1.0
        };
        chosen.into_iter().map(|expert| (expert, scores[expert] / total * self.scale)).collect()
    }
}

fn take_best(logits: &mut [f32], jitter: f32) -> (usize, f32) {
    let expert = top_k_indices(logits, 1)[0];
    let best = std::mem::replace(&mut logits[expert], f32::NEG_INFINITY);
    let rivals = logits.iter().filter(|&&logit| (best - logit) / logit.abs().max(best) <= 2.0 * jitter);
    (expert, 1.0 / (1.0 + rivals.map(|logit| (logit - best).exp()).sum::<f32>()))
}
