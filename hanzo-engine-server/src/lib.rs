//! An OpenAI-compatible server for [`hanzo_engine`], and the `hanzo-engine` command.
//!
//! ```no_run
//! use hanzo_engine::{ModelRegistry, TextModelBuilder};
//! use hanzo_engine_server::Server;
//!
//! # async fn example() -> anyhow::Result<()> {
//! let models = ModelRegistry::new();
//! models.insert("smol", TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct").build().await?)?;
//! let app = axum::Router::new().nest("/llm", Server::new(models).with_ui().router());
//! axum::serve(tokio::net::TcpListener::bind("127.0.0.1:8000").await?, app).await?;
//! # Ok(())
//! # }
//! ```

mod cli;
mod http;
mod model_settings;

pub use cli::run_command;
pub use http::Server;
