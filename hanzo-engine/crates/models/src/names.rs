//! Brings a checkpoint's tensors to the names and layouts that the shared layers expect. No data is read here.

use hanzo_engine_formats::Tensors;

/// Pairs of a name in a file and the name that the shared layers know.
pub(crate) type NameTable = [(&'static str, &'static str)];

/// No real tensor whose rows are reordered has more. The limit keeps a damaged header from causing a huge allocation.
pub(crate) const MAX_REORDERED_ROWS: usize = 1 << 20;

/// The tensors that a layer may have. The last four are the bounds of one that clips its input and output.
const SUFFIXES: [&str; 6] = [".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max"];

/// Translates a tensor's name by the first entry of `tables` that is the whole name, or else that is the name without one
/// of the [`SUFFIXES`]. In an entry, `#` stands for a number.
pub(crate) fn rename(name: &str, tables: &[&NameTable]) -> Option<String> {
    let look_up =
        |name: &str| tables.iter().copied().flatten().find_map(|(from, to)| translate(name, from, to));
    look_up(name).or_else(|| {
        let (layer, suffix) = name.split_at(SUFFIXES.iter().find_map(|suffix| name.rfind(suffix))?);
        Some(look_up(layer)? + suffix)
    })
}

fn translate(name: &str, from: &str, to: &str) -> Option<String> {
    let Some((prefix, suffix)) = from.split_once('#') else {
        return (name == from).then(|| to.to_owned());
    };
    let number: u32 = name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?;
    Some(to.replace('#', &number.to_string()))
}

/// Applies each replacement in turn to each tensor's name. Stacked experts that were saved as a bare parameter, such as
/// `experts.down_proj`, also gain a `.weight`.
pub(crate) fn replace_in_names(tensors: Tensors, replacements: &NameTable) -> Tensors {
    let mut renamed = Tensors::new();
    for (mut name, tensor) in tensors {
        for (from, to) in replacements {
            name = name.replace(from, to);
        }
        if name.ends_with("_proj") {
            name += ".weight";
        }
        renamed.insert(name, tensor);
    }
    renamed
}

/// Transposes stacked experts that are stored as `[expert, input, output]`, which shows in their shapes.
pub(crate) fn transpose_input_major_experts(mut tensors: Tensors) -> Tensors {
    let prefixes = tensors.keys().filter_map(|name| name.strip_suffix("experts.gate_up_proj.weight"));
    for prefix in Vec::from_iter(prefixes.map(String::from)) {
        let gate_up_name = format!("{prefix}experts.gate_up_proj.weight");
        let down_name = format!("{prefix}experts.down_proj.weight");
        let Some(down) = tensors.get(&down_name) else { continue };
        let gate_up = &tensors[&gate_up_name];
        if let (&[_, _, gate_up_size], &[_, intermediate_size, _]) = (&gate_up.shape[..], &down.shape[..])
            && gate_up_size == 2 * intermediate_size
        {
            let transposed =
                [(gate_up_name, gate_up.clone().transposed()), (down_name, down.clone().transposed())];
            tensors.extend(transposed);
        }
    }
    tensors
}
