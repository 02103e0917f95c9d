//! Loading linear layers. A layer has a bias if the checkpoint has one.

use std::ops::Range;
use std::sync::Arc;

use hanzo_engine_backend::{LinearSource, Matrices};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{DType, Isa, MatrixSource};
use hanzo_engine_formats::InputTransform;

use super::layers::Runs;
use super::{Linear, Linears, LoadMode, RowSlice, Weights};

impl Weights<'_> {
    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.linears(inputs, [(name, outputs)])
    }

    pub fn linears<const N: usize>(&self, inputs: usize, layers: [(&str, usize); N]) -> Result<Linears<N>> {
        self.linear_slices(inputs, layers.map(|(name, outputs)| RowSlice::whole(name, outputs)))
    }

    pub fn linear_slices<const N: usize>(&self, inputs: usize, parts: [RowSlice; N]) -> Result<Linears<N>> {
        let (runs, mut hook) = (self.matrices(inputs, &parts)?, None);
        if let LoadMode::WithAdapters(sites) = self.mode {
            let named = parts.iter().map(|part| (self.at(part.name).path("weight"), part.named("")));
            hook = sites.borrow_mut().add(self.backend(), inputs, named.collect(), None);
        }
        Ok(Linears { runs, hook })
    }

    /// The part of a layer that reads these of its inputs. The first part has its bias.
    pub fn linear_columns(
        &self,
        name: &str,
        [inputs, outputs]: [usize; 2],
        columns: Range<usize>,
    ) -> Result<Linear> {
        Ok(Linears { runs: self.narrowed(inputs, columns, &[RowSlice::whole(name, outputs)])?, hook: None })
    }

    pub(super) fn matrices(&self, inputs: usize, parts: &[RowSlice]) -> Result<Runs<dyn Matrices>> {
        self.narrowed(inputs, 0..inputs, parts)
    }

    pub(super) fn narrowed(
        &self,
        inputs: usize,
        columns: Range<usize>,
        parts: &[RowSlice],
    ) -> Result<Runs<dyn Matrices>> {
        if self.is_elsewhere() {
            return Ok([].into());
        }
        let (mut found, mut origins) = (Vec::new(), Vec::new());
        for part in parts {
            let layer = self.at(part.name);
            let (tensor, path) = (layer.find("weight", &[part.stored, inputs])?, layer.path("weight"));
            let plan = self.plan(&path, tensor.supported_dtype()?, 1, inputs)?;
            let bias = layer.bias(&[part.stored])?.map(|all| Vec::from_iter(part.rows().map(|row| all[row])));
            if let LoadMode::DryRun(plans) = self.mode {
                plans.borrow_mut().insert(path, plan);
                continue;
            }
            found.push((part.locate(tensor), tensor.data()?, plan, bias.filter(|_| columns.start == 0)));
            let own = |fold: Arc<InputTransform>| {
                if columns.len() < inputs { fold.slice_columns(columns.clone()).into() } else { fold }
            };
            origins.push((path, tensor.input_transform.clone().map(own)));
        }
        let sources = found.iter().map(|(rows, contents, plan, bias)| LinearSource {
            matrix: rows
                .source(contents.as_matrix(inputs), 0)
                .with_importance(plan.importance.as_deref())
                .slice_columns(columns.clone()),
            dtype: match plan.dtype {
                DType::F32
                    if self.halves_exact_floats && is_exact_in_f16(contents.as_matrix(inputs), inputs) =>
                {
                    DType::F16
                }
                dtype => dtype,
            },
            bias: bias.as_deref(),
        });
        let sources = Vec::from_iter(sources);
        let runs =
            self.runs(&sources, &origins, inputs, |backend, sources| backend.load_matrices(sources))?;
        if let Some((rank, run)) = self.backends.rank.as_ref().zip(runs.first()) {
            rank.prefetcher.register(&run.layers);
        }
        Ok(runs)
    }

    /// A layer whose matrix a model has made from [`values`](Self::values), with this place's bias if it has one.
    pub fn linear_from_values(&self, matrix: &[f32], inputs: usize) -> Result<Linear> {
        self.linear_with_bias(matrix, inputs, self.bias(&[matrix.len() / inputs])?.as_deref())
    }

    pub fn linear_with_bias(&self, matrix: &[f32], inputs: usize, bias: Option<&[f32]>) -> Result<Linear> {
        let source =
            LinearSource { matrix: MatrixSource::from_floats(inputs, matrix), dtype: DType::F32, bias };
        let runs = self.runs(&[source], &[Default::default()], inputs, |backend, sources| {
            backend.load_matrices(sources)
        })?;
        Ok(Linears { runs, hook: None })
    }
}

fn is_exact_in_f16(matrix: MatrixSource, columns: usize) -> bool {
    let (isa, mut halves) = (Isa::best(), vec![0; DType::F16.bytes_for(columns)]);
    let (mut values, mut rounded) = (vec![0.0; columns], vec![0.0; columns]);
    (0..matrix.rows()).all(|row| {
        matrix.read_row(row, &mut values);
        DType::F16.encode(isa, &values, &mut halves);
        DType::F16.decode(&halves, &mut rounded);
        bytemuck::cast_slice::<f32, u32>(&values) == bytemuck::cast_slice::<f32, u32>(&rounded)
    })
}
