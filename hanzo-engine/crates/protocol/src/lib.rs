//! Other APIs' JSON to requests, and responses to their JSON, with no HTTP. An internal crate with no stable API.

pub mod anthropic;
pub mod openai;
