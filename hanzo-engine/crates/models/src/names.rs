//! Renaming a checkpoint's tensors.

use hanzo_engine_formats::Tensors;

/// Another format's names for layers, each with the one that the shared blocks know. `#` stands for a number.
pub(super) type NameTable = [(&'static str, &'static str)];

/// A tensor's name in the first table that has it, or its layer.
pub(super) fn rename(name: &str, tables: &[&NameTable]) -> Option<String> {
    let look_up = |name: &str| {
        tables.iter().copied().flatten().find_map(|(from, to)| match from.split_once('#') {
            Some((before, after)) => {
                let number: u32 = name.strip_prefix(before)?.strip_suffix(after)?.parse().ok()?;
                Some(to.replace('#', &number.to_string()))
            }
            None => (*from == name).then(|| to.to_string()),
        })
    };
    look_up(name).or_else(|| {
        let (layer, kind) = name.split_at(name.rfind(".weight").or(name.rfind(".bias"))?);
        Some(look_up(layer)? + kind)
    })
}

/// Replaces these parts of each name, in turn. A stack of experts that was saved as a bare parameter becomes a layer.
pub(super) fn replace_in_names(tensors: Tensors, parts: &NameTable) -> Tensors {
    let renamed = |name: String| {
        let name = parts.iter().fold(name, |name, (from, to)| name.replace(from, to));
        if name.ends_with("_proj") { name + ".weight" } else { name }
    };
    tensors.into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect()
}

/// Some checkpoints have each expert's inputs before its outputs, which shows in the shapes.
pub(super) fn transpose_input_major_experts(mut tensors: Tensors) -> Tensors {
    let blocks = Vec::from_iter(
        tensors.keys().filter_map(|name| Some(name.strip_suffix("experts.gate_up_proj.weight")?.to_owned())),
    );
    for block in blocks {
        let names = ["gate_up_proj", "down_proj"].map(|layer| format!("{block}experts.{layer}.weight"));
        let shapes = names.each_ref().map(|name| tensors.get(name).map(|tensor| &tensor.shape[..]));
        if matches!(shapes, [Some(&[_, _, both]), Some(&[_, inner, _])] if both == 2 * inner) {
            names.into_iter().for_each(|name| {
                _ = tensors.entry(name).and_modify(|tensor| *tensor = tensor.clone().transposed())
            });
        }
    }
    tensors
}
