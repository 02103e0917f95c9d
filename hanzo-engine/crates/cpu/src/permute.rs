//! Reorders the columns of activations, for weights that are stored in another order, as act-order GPTQ's are.

use crate::Cpu;

/// Enough to repay a task, which a single token's row is not.
const VALUES_PER_TASK: usize = 16 << 10;

impl Cpu {
    /// Cuts each row of `x` into as many equal parts as `order` has entries. Part `i` of a result's row is part
    /// `order[i]` of that row.
    pub fn permute_columns(&self, x: &[f32], width: usize, order: &[u32]) -> Vec<f32> {
        assert!(x.len().is_multiple_of(width) && width.is_multiple_of(order.len()));
        let part_len = width / order.len();
        let task_len = VALUES_PER_TASK.next_multiple_of(width);
        let mut output = vec![0.0; x.len()];
        self.pool.for_chunks(&mut output, task_len, |task, output| {
            for (output, row) in output.chunks_exact_mut(width).zip(x[task * task_len..].chunks_exact(width))
            {
                if part_len == 1 {
                    for (value, &column) in output.iter_mut().zip(order) {
                        *value = row[column as usize];
                    }
                } else {
                    for (values, &part) in output.chunks_exact_mut(part_len).zip(order) {
                        values.copy_from_slice(&row[part as usize * part_len..][..part_len]);
                    }
                }
            }
        });
        output
    }
}
