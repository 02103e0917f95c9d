//! `draw`: images from a prompt.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use hanzo_engine::ImageRequest;

use super::{check_writable, save, show, step_counter};
use crate::cli::args::LoadArgs;
use crate::cli::values::set;

#[derive(clap::Args)]
pub struct Args {
    /// What to show
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: String,
    /// The PNG file to write; several images get -1, -2 and so on after its name
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// How many images, up to 10
    #[arg(short = 'n', long, default_value_t = 1)]
    count: usize,
    /// A multiple of 16, up to 2048
    #[arg(long, value_name = "PIXELS", default_value_t = 1024)]
    width: u32,
    /// A multiple of 16, up to 2048
    #[arg(long, value_name = "PIXELS", default_value_t = 1024)]
    height: u32,
    /// The seed of the first image [default: a new one, which is printed]
    #[arg(long)]
    seed: Option<u64>,
    /// From 1 to 200 [default: 4 for FLUX schnell, 28 for dev]
    #[arg(long)]
    steps: Option<usize>,
    /// How closely FLUX dev keeps to the prompt [default: 3.5]
    #[arg(long, value_name = "SCALE")]
    guidance: Option<f32>,
    #[command(flatten)]
    load: LoadArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let is_png = self.output.extension().is_none_or(|kind| kind.eq_ignore_ascii_case("png"));
        ensure!(is_png, "images are written as PNG, so --output must end in .png");
        check_writable(&self.path(1))?;
        let mut request = ImageRequest::new(&self.prompt)
            .with_size(self.width, self.height)
            .with_count(self.count)
            .with_progress(step_counter(self.load.source.model.quiet));
        request = set(request, self.seed, ImageRequest::with_seed);
        request = set(request, self.steps, ImageRequest::with_steps);
        request = set(request, self.guidance, ImageRequest::with_guidance);
        let images = self.load.builder()?.build_blocking()?.generate_image(request)?;
        for (path, image) in (1..).map(|number| self.path(number)).zip(images) {
            save(&path, &image.to_png()?)?;
            show(&format!("{} has seed {}\n", path.display(), image.seed))?;
        }
        Ok(())
    }

    fn path(&self, number: usize) -> PathBuf {
        let mut name = self.output.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{number}.png"));
        if self.count == 1 { self.output.clone() } else { self.output.with_file_name(name) }
    }
}
