//! With the `nccl` feature on Linux, builds the alias that `src/driver/nccl.rs` explains.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "nccl")]
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        // The first stands in for NCCL, so that the linker records its name in the second.
        link_empty_library("libnccl.so.2", &[]);
        link_empty_library("libnccl.so", &["-Wl,--no-as-needed", "libnccl.so.2"]);
    }
}

/// Makes a shared library with no code in `OUT_DIR`, where `name` is both its file's name and its soname.
#[cfg(feature = "nccl")]
fn link_empty_library(name: &str, arguments: &[&str]) {
    let folder = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    std::fs::write(folder.join("empty.c"), "").expect("OUT_DIR is writable");
    let mut compiler = cc::Build::new().get_compiler().to_command();
    compiler.current_dir(folder).args(["-shared", "-nostdlib", "empty.c", "-o", name]);
    let status = compiler.arg(format!("-Wl,-soname,{name}")).args(arguments).status();
    assert!(status.is_ok_and(|status| status.success()), "the C compiler could not link {name}");
}
