//! Grouped GEMM, the matmul of a mixture of experts: each token is multiplied by the experts that it chose.
//!
//! A *route* is one token's choice of one expert, and gives one row of the output. The routes stay on the GPU,
//! where a kernel sorts them into *jobs*, each of which is one expert and a few of its routes. The ordinary
//! matmul kernels then take a job for a batch of tokens. With no more routes than experts, each is a job of its
//! own, and nothing is sorted.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{FusedMatrices, LinearSource, MatmulKernel};
use crate::launch::{arg, cubes, units, words};
use crate::{Error, Gpu, bounds};

/// The words of a job before its routes: its expert, and the number of its routes, which may be zero.
pub(super) const JOB_HEADER: usize = 2;
const UNITS: usize = 128;

/// A matrix for each expert, all of one shape and type, on the GPU.
pub struct ExpertMatrices(FusedMatrices);

/// The jobs of one grouped GEMM.
pub(super) struct Jobs {
    pub table: Handle,
    pub count: usize,
    pub routes: usize,
}

impl ExpertMatrices {
    /// Panics unless each of `expert_ids` is that of an expert.
    pub fn check_ids(&self, expert_ids: &[u32]) {
        bounds::indices("expert", expert_ids.iter().copied(), self.0.rows.len());
    }
}

impl Gpu {
    /// Converts and packs the experts on `threads` threads, and uploads them.
    pub fn load_experts(&self, layers: &[LinearSource], threads: usize) -> Result<ExpertMatrices, Error> {
        bounds::experts(&Vec::from_iter(layers.iter().map(|layer| layer.matrix)));
        self.load_fused(layers, threads).map(ExpertMatrices)
    }

    /// Multiplies each token by its chosen experts. `expert_ids` is `[tokens, experts per token]`, and an id
    /// beyond the last expert's stands for the last. Returns a row for each id, and the length of a row.
    pub fn grouped_gemm(
        &self,
        x: &Handle,
        expert_ids: &Handle,
        ExpertMatrices(fused): &ExpertMatrices,
    ) -> (Handle, usize) {
        let routes_per_expert = words(expert_ids).div_ceil(fused.rows.len());
        let kernel = self.choose_matmul(fused.format, routes_per_expert, None);
        (self.grouped_gemm_with(kernel, x, expert_ids, fused), fused.rows[0])
    }

    pub(super) fn grouped_gemm_with(
        &self,
        kernel: MatmulKernel,
        x: &Handle,
        expert_ids: &Handle,
        fused: &FusedMatrices,
    ) -> Handle {
        bounds::grouped_gemm(words(x), fused.columns, words(expert_ids));
        let jobs = self.plan_jobs(expert_ids, fused.rows.len(), kernel.cube_tokens());
        self.launch_matmul(kernel, x, None, fused, Some(&jobs)).remove(0)
    }

    /// Sorts routes into jobs of at most `batch`.
    fn plan_jobs(&self, expert_ids: &Handle, experts: usize, batch: usize) -> Jobs {
        let routes = words(expert_ids);
        if batch == 1 {
            return Jobs { table: expert_ids.clone(), count: routes, routes };
        }
        // At worst, the last job of each chosen expert has a single route.
        let count = (routes + experts.min(routes) * (batch - 1)) / batch;
        let table = self.empty(count * (JOB_HEADER + batch));
        // SAFETY: the kernel reads the `routes` ids, and clamps each to the experts, for which its shared array
        // has a counter each. However the routes fall, they make at most `count` jobs, which `table` has room
        // for. A cube writes only the jobs of its own expert, or those that no expert uses.
        unsafe {
            plan_jobs::launch_unchecked(
                &self.client,
                cubes(experts + 1),
                units(UNITS),
                arg(expert_ids),
                arg(&table),
                routes,
                count,
                batch,
                experts,
            )
        };
        Jobs { table, count, routes }
    }

    /// The expert ids `0, 1, .., experts - 1, 0, 1, ..`, `len` in all.
    pub fn cycle_ids(&self, experts: usize, len: usize) -> Handle {
        let out = self.empty(len);
        // SAFETY: `out` has `len` words, and only units below `len` run, each writing its own.
        unsafe {
            cycle_ids::launch_unchecked(
                &self.client,
                cubes(len.div_ceil(UNITS)),
                units(UNITS),
                arg(&out),
                len,
                experts,
            )
        };
        out
    }
}

/// A cube writes the jobs of one expert, and one more cube empties the jobs that are left over. The routes of
/// an expert come in no fixed order, which changes no result.
#[cube(launch_unchecked)]
fn plan_jobs(
    expert_ids: &[u32],
    jobs: &mut [u32],
    routes: usize,
    count: usize,
    batch: usize,
    #[comptime] experts: usize,
) {
    let unit = UNIT_POS as usize;
    let expert = CUBE_POS;
    let job_words = JOB_HEADER + batch;
    // The routes of each expert, and then how many of its own this cube has placed.
    let counters = Shared::<[Atomic<u32>]>::new_slice(comptime![experts + 1]);
    for index in range_stepped(unit, comptime![experts + 1], UNITS) {
        counters[index].store(0u32);
    }
    sync_cube();
    for route in range_stepped(unit, routes, UNITS) {
        counters[min(expert_ids[route] as usize, experts - 1)].fetch_add(1u32);
    }
    sync_cube();
    let mut first_job = 0usize;
    for earlier in 0..min(expert, experts) {
        first_job += (counters[earlier].load() as usize).div_ceil(batch);
    }

    if expert < experts {
        let len = counters[expert].load() as usize;
        for job in range_stepped(unit, len.div_ceil(batch), UNITS) {
            jobs[(first_job + job) * job_words] = expert as u32;
            jobs[(first_job + job) * job_words + 1] = min(len - job * batch, batch) as u32;
        }
        for route in range_stepped(unit, routes, UNITS) {
            if min(expert_ids[route] as usize, experts - 1) == expert {
                let place = counters[experts].fetch_add(1u32) as usize;
                jobs[(first_job + place / batch) * job_words + JOB_HEADER + place % batch] = route as u32;
            }
        }
    } else if expert == experts {
        for job in range_stepped(first_job + unit, count, UNITS) {
            jobs[job * job_words] = 0;
            jobs[job * job_words + 1] = 0;
        }
    }
}

#[cube(launch_unchecked)]
fn cycle_ids(out: &mut [u32], len: usize, experts: usize) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < len {
        out[index] = (index % experts) as u32;
    }
}
