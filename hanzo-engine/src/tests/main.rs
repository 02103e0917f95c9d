//! The library's tests, as one program.

use hanzo_engine::*;

#[path = "mod.rs"]
mod tests;
