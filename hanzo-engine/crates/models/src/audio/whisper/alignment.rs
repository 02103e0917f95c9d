//! Word timestamps: dynamic time warping over the cross-attention of the heads that follow the speech.
//!
//! A "frame" here is one position of the encoder's output.

use std::ops::Range;

use super::generation_config::log_sum_exp;

/// Languages that are written without spaces between words.
const UNSPACED_LANGUAGES: [&str; 6] = ["ja", "lo", "my", "th", "yue", "zh"];
const OPENING_PUNCTUATION: &str = "“‘([{¿¡「『（《";

/// How strongly each token attends to each audio frame, summed over heads.
pub struct Alignment {
    /// A row of `frames` for each token.
    weights: Vec<f32>,
    frames: usize,
    median_filter_width: usize,
}

/// How the cheapest path reaches a cell.
#[derive(Clone, Copy)]
enum Move {
    Both,
    NextToken,
    NextFrame,
}

impl Alignment {
    /// Neither count may be 0.
    pub fn new(tokens: usize, frames: usize, median_filter_width: usize) -> Self {
        Self { weights: vec![0.0; tokens * frames], frames, median_filter_width }
    }

    /// Adds one head's attention logits: for each token, a row over the whole window, padding included.
    pub fn add_head(&mut self, logits: &[f32]) {
        let tokens = self.weights.len() / self.frames;
        let mut head = Vec::with_capacity(self.weights.len());
        for row in logits.chunks(logits.len() / tokens) {
            let log_total = log_sum_exp(row);
            head.extend(row[..self.frames].iter().map(|logit| (logit - log_total).exp()));
        }
        standardize_columns(&mut head, self.frames);
        for (sums, row) in self.weights.chunks_mut(self.frames).zip(head.chunks(self.frames)) {
            for (sum, median) in sums.iter_mut().zip(median_filter(row, self.median_filter_width)) {
                *sum += median;
            }
        }
    }

    /// The frame at which each token's row starts, on the monotonic path that gathers the most attention.
    pub fn first_frames(&self) -> Vec<usize> {
        let mut moves = Vec::with_capacity(self.weights.len());
        // Costs are shifted right by one, so that the first frame has a left neighbour.
        let mut above = vec![f32::INFINITY; self.frames + 1];
        above[0] = 0.0;
        for row in self.weights.chunks(self.frames) {
            let mut costs = vec![f32::INFINITY; self.frames + 1];
            for (frame, weight) in row.iter().enumerate() {
                let (diagonal, up, left) = (above[frame], above[frame + 1], costs[frame]);
                let (cost, step) = if diagonal < up && diagonal < left {
                    (diagonal, Move::Both)
                } else if up < diagonal && up < left {
                    (up, Move::NextToken)
                } else {
                    (left, Move::NextFrame)
                };
                costs[frame + 1] = cost - weight;
                moves.push(step);
            }
            above = costs;
        }

        let mut first_frames = vec![0; moves.len() / self.frames];
        let mut token = first_frames.len() - 1;
        let mut frame = self.frames - 1;
        // Whatever is left when the path reaches an edge starts at frame 0.
        while token > 0 && frame > 0 {
            first_frames[token] = frame;
            match moves[token * self.frames + frame] {
                Move::Both => (token, frame) = (token - 1, frame - 1),
                Move::NextToken => token -= 1,
                Move::NextFrame => frame -= 1,
            }
        }
        first_frames[token] = 0;
        first_frames
    }
}

/// Gives each column a mean of 0 and a standard deviation of 1. A constant column becomes zeros.
fn standardize_columns(values: &mut [f32], width: usize) {
    let rows = (values.len() / width) as f64;
    for column in 0..width {
        let cells = || values[column..].iter().step_by(width).map(|&value| f64::from(value));
        let mean = cells().sum::<f64>() / rows;
        let deviation = (cells().map(|value| (value - mean).powi(2)).sum::<f64>() / rows).sqrt();
        for value in values[column..].iter_mut().step_by(width) {
            *value = if deviation > 0.0 { ((f64::from(*value) - mean) / deviation) as f32 } else { 0.0 };
        }
    }
}

/// The median of the `width` values around each one, with the ends mirrored.
fn median_filter(row: &[f32], width: usize) -> Vec<f32> {
    let radius = width / 2;
    if row.len() <= radius {
        return row.to_vec();
    }
    let mirrored = |shifted: usize| {
        let index = shifted.abs_diff(radius);
        row[index.min(2 * (row.len() - 1) - index)]
    };
    let mut window = Vec::new();
    let median_at = |centre: usize| {
        window.clear();
        window.extend((centre..=centre + 2 * radius).map(mirrored));
        *window.select_nth_unstable_by(radius, f32::total_cmp).1
    };
    (0..row.len()).map(median_at).collect()
}

/// Groups tokens, given as their bytes, into words. Returns each word with the range of its tokens.
///
/// Words are divided at spaces. In a language without them, they are divided wherever a token ends on a whole
/// character, but punctuation stays with the word that it belongs to.
pub fn split_words(tokens: &[&[u8]], language: &str) -> Vec<(String, Range<usize>)> {
    let is_unspaced = UNSPACED_LANGUAGES.contains(&language);
    let is_opening = |c: char| c.is_whitespace() || OPENING_PUNCTUATION.contains(c);
    let mut words: Vec<(String, Range<usize>)> = Vec::new();
    let mut start = 0;
    for end in 1..=tokens.len() {
        let bytes = tokens[start..end].concat();
        let ends_inside_character = str::from_utf8(&bytes).is_err_and(|error| error.error_len().is_none());
        if ends_inside_character && end < tokens.len() {
            continue;
        }
        let piece = String::from_utf8_lossy(&bytes);
        let starts_word = piece.starts_with(char::is_whitespace)
            || (is_unspaced && piece.starts_with(|c: char| c.is_alphanumeric() || is_opening(c)));
        match words.last_mut() {
            Some((word, range)) if !starts_word || word.chars().all(is_opening) => {
                word.push_str(&piece);
                range.end = end;
            }
            _ => words.push((piece.into_owned(), start..end)),
        }
        start = end;
    }
    let trimmed = words.into_iter().map(|(word, range)| (word.trim().to_owned(), range));
    trimmed.filter(|(word, _)| !word.is_empty()).collect()
}
