//! The weights by which a hyper-connection reads and mixes a token's residual streams.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::activation::sigmoid;
use crate::floats::LOWEST;
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const UNITS: usize = 32;

impl Gpu {
    /// Returns the weights that a block reads each stream with, `[tokens, streams]`, and those that make each new stream,
    /// `[tokens, streams, streams + 1]`.
    ///
    /// A token has a logit for reading each stream, one for writing to each, and then a square matrix of them, which
    /// `iterations` of Sinkhorn-Knopp normalize.
    pub fn stream_weights(
        &self,
        logits: &Handle,
        streams: usize,
        iterations: usize,
        epsilon: f32,
    ) -> [Handle; 2] {
        let tokens = bounds::stream_weights(words(logits), streams, UNITS);
        let read = self.empty(tokens * streams);
        let mixing = self.empty(tokens * streams * (streams + 1));
        // SAFETY: `bounds::stream_weights` showed that each of `tokens` has all its logits, and the outputs are sized for
        // as many. A cube clamps its token, and only its units below `streams` read or write, each for its own stream.
        unsafe {
            stream_weights::launch_unchecked(
                &self.client,
                cubes(tokens),
                units(UNITS),
                arg(logits),
                arg(&read),
                arg(&mixing),
                tokens,
                iterations,
                epsilon,
                streams,
            )
        };
        [read, mixing]
    }
}

/// Divides `count` values, `stride` apart from `first` on, by their sum, to which `epsilon` is added.
#[cube]
fn normalize(
    values: &mut [f32],
    first: usize,
    epsilon: f32,
    #[comptime] stride: usize,
    #[comptime] count: usize,
) {
    let mut sum = 0.0f32;
    for index in 0..count {
        sum += values[first + index * stride];
    }
    for index in 0..count {
        values[first + index * stride] /= sum + epsilon;
    }
}

/// A cube has one token. Each unit normalizes a row of the matrix, then a column, and so on.
#[cube(launch_unchecked)]
fn stream_weights(
    logits: &[f32],
    read: &mut [f32],
    mixing: &mut [f32],
    tokens: usize,
    iterations: usize,
    epsilon: f32,
    #[comptime] streams: usize,
) {
    let stream = UNIT_POS as usize;
    let token = min(CUBE_POS, tokens - 1);
    let first = token * (2 + streams) * streams;
    let mut matrix = Shared::<[f32]>::new_slice(comptime![streams * streams]);

    // A softmax is the first normalization of the rows.
    if stream < streams {
        let row = first + (2 + stream) * streams;
        let mut highest = LOWEST.runtime();
        for column in 0..streams {
            highest = max(highest, logits[row + column]);
        }
        let mut sum = 0.0f32;
        for column in 0..streams {
            sum += max(logits[row + column] - highest, -100.0).exp();
        }
        for column in 0..streams {
            matrix[stream * streams + column] =
                max(logits[row + column] - highest, -100.0).exp() / sum + epsilon;
        }
    }
    for iteration in 0..iterations {
        if iteration > 0 && stream < streams {
            normalize(&mut matrix, stream * streams, epsilon, 1usize, streams);
        }
        sync_cube();
        if stream < streams {
            normalize(&mut matrix, stream, epsilon, streams, streams);
        }
        sync_cube();
    }

    if stream < streams {
        read[token * streams + stream] = sigmoid(logits[first + stream]) + epsilon;
        // The matrix has a row for each old stream, and a column for each new one.
        let start = (token * streams + stream) * (streams + 1);
        for old in 0..streams {
            mixing[start + old] = matrix[old * streams + stream];
        }
        mixing[start + streams] = 2.0 * sigmoid(logits[first + streams + stream]);
    }
}
