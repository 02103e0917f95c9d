//! OpenAI's, Anthropic's and Ollama's JSON to requests, and responses to their JSON, with no HTTP. An internal crate
//! with no stable API. The server and the Python package are both built on it.
//!
//! A body takes three steps:
//!
//! 1. [`openai::parse`] checks the JSON's size and deserializes the route's request type, such as
//!    [`openai::ChatRequest`]. The fields that the type does not declare are kept in a map.
//! 2. The request is converted to the library's. The sampling options are read from that map into `SamplingParams`,
//!    and the fields of other servers that would change the output are refused.
//! 3. `send` starts it, and returns a [`openai::Reply`]: a stream of JSON documents in the route's shape.
//!
//! An error at any step is an [`openai::ApiError`] that names the field as the client spelled it.

pub mod anthropic;
mod common;
pub mod llama_cpp;
pub mod ollama;
pub mod openai;

pub use common::foreign::all_neutral_values;
