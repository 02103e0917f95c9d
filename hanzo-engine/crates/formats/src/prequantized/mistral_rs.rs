//! The UQFF 1.x of mistral.rs: safetensors in which each layer says what format it has.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{DType, widen_e4m3};

use super::layer::{Layer, Levels, Reader};
use super::{Parts, bytes, hqq, join_mxfp4, packed};
use crate::{StoredTensor, Tensors};

/// The major and the minor version.
const NEWEST: [usize; 2] = [1, 2];

pub fn join(mut tensors: Tensors, model: &str, as_floats: bool) -> Result<Tensors> {
    let mut version =
        |part| tensors.remove(&format!("uqff.version.{part}")).map(|number| number.size()).transpose();
    let refusal = match [version("major")?, version("minor")?, version("patch")?] {
        [Some(major), Some(minor), _] if major == NEWEST[0] && minor <= NEWEST[1] => None,
        [Some(major), Some(minor), _] => Some(format!(
            "it is mistral.rs's UQFF {major}.{minor}, and versions 1.0 to 1.{} are read",
            NEWEST[1]
        )),
        _ => Some("it is mistral.rs's UQFF from before version 1.0, which does not name its layers".into()),
    };
    if let Some(reason) = refusal {
        return Err(Error::file(
            Path::new(model),
            format!("{reason}; quantize the original model again (`hanzo-engine quantize`)"),
        ));
    }
    for name in
        Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(".format")?.to_owned())))
    {
        let main = tensors
            .remove(&name)
            .ok_or_else(|| Error::InvalidModel(format!("it lacks the tensor `{name}`")))?;
        let tensor = weight(&mut Parts { tensors: &mut tensors, path: &name, main: &main }, as_floats)?;
        let settings =
            Vec::from_iter(tensors.range(format!("{name}.")..format!("{name}/")).map(|(own, _)| own.clone()));
        settings.iter().for_each(|own| _ = tensors.remove(own));
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

fn weight(parts: &mut Parts, as_floats: bool) -> Result<StoredTensor> {
    let (main, name) = (parts.main, parts.path);
    let mut take = |name| parts.take(&[name]);
    let layer = match take("format")?.size()? {
        0 => {
            let (id, shape) = (take("dtype")?.size()?, take("shape")?.sizes()?);
            let dtype = DType::from_ggml_id(id as u32)
                .ok_or_else(|| Error::unsupported_tensor_type(name, id.to_string()))?;
            let tensor = main.read_as(dtype, shape)?;
            return parts
                .require(dtype.bytes_for(tensor.element_count()) == main.stored_len()?)
                .map(|()| tensor);
        }
        1 => return Ok(main.clone()),
        2 => {
            let tensors = [take("scales")?, take("zeros")?, take("shape")?, take("bits")?, take("axis")?];
            hqq::layer(parts, tensors)?
        }
        3 => take("dequant_w_scale").and_then(|scale| bytes::scaled(parts, scale, 1.0, None))?,
        4 => {
            let (tensors, group) = ([take("scales")?, take("biases")?], take("group_size")?.size()?);
            packed::affine(parts, tensors, group)?
        }
        5 => take("shape").and_then(|shape| f8q8(parts, shape.sizes()?))?,
        6 => return join_mxfp4(main.clone(), take("scales")?),
        other => return Err(main.invalid(format!("has format {other}, which is not known"))),
    };
    layer.into_tensor(name, main, as_floats)
}

/// A block is an FP8 scale, as a share of the largest FP8, and 32 signed bytes.
fn f8q8(parts: &Parts, shape: Vec<usize>) -> Result<Layer> {
    let (blocks, columns) = (parts.main.clone(), shape.last().copied().unwrap_or(0));
    let len = shape.iter().fold(1, |len: usize, &side| len.saturating_mul(side));
    parts.require(
        len > 0
            && columns > 0
            && columns.is_multiple_of(32)
            && Some(blocks.stored_len()?) == (len / 32).checked_mul(33),
    )?;
    let levels = Levels::Listed((0..=u8::MAX).map(|byte| f32::from(byte as i8)).collect(), Some(DType::Q8_0));
    let start = move |row: usize, column: usize| (row * columns + column) / 32 * 33;
    Ok(Layer::new(shape, levels, 32, move || {
        let (codes, scales) = (blocks.stored_bytes()?, blocks.stored_bytes()?);
        Ok(Reader::new(
            move |row, column| codes[start(row, column) + 1 + column % 32],
            move |row, column| [widen_e4m3(scales[start(row, column)]) / 448.0, 0.0],
        ))
    }))
}
