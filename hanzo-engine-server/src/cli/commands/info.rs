//! `info`: describes a model.

use anyhow::Result;

use super::show;
use crate::cli::args::FileArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: FileArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let info = self.source.builder()?.inspect_blocking()?;
        if self.json {
            return Ok(show(&format!("{}\n", serde_json::to_string_pretty(&info)?))?);
        }
        let size = |size: Option<usize>| size.map_or("unknown".into(), |size| size.to_string());
        let total: f64 = info.parameters.values().map(|&count| count as f64).sum();
        let share =
            |(dtype, &count): (&String, &u64)| format!("{dtype} {:.1}%", 100.0 * count as f64 / total);
        let parameters = match info.parameters.iter().map(share).collect::<Vec<_>>() {
            shares if shares.is_empty() => "no weights here".into(),
            shares => format!("{:.1} million ({})", total / 1e6, shares.join(", ")),
        };
        let on_one_line = |text: Option<String>| text.map_or("none".into(), |text| text.replace('\n', "\\n"));
        let rows = [
            ("Format", info.format),
            ("Architecture", info.architecture + if info.supported { "" } else { " (cannot be run)" }),
            ("Kind", info.kind.map_or("unknown".into(), |kind| kind.to_string())),
            ("Parameters", parameters),
            ("Quantization", info.quantization_type.unwrap_or_else(|| "unknown".into())),
            ("Context length", size(info.context_length)),
            ("Layers", size(info.num_layers)),
            ("Hidden size", size(info.hidden_size)),
            ("Vocabulary", size(info.vocab_size)),
            ("Chat template", if info.has_chat_template { "yes" } else { "no" }.into()),
            ("Tool calls", on_one_line(info.tool_call_format)),
            ("Reasoning", on_one_line(info.reasoning_format)),
        ];
        Ok(show(&rows.map(|(name, value)| format!("{name:<16}{value}\n")).concat())?)
    }
}
