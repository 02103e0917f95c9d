//! The HTTP client for the Hub, URLs and MCP servers.

use std::sync::Arc;

use rustls_platform_verifier::BuilderVerifierExt;

/// Starts a client that trusts the system's certificates.
///
/// Its cryptography is ring's, which builds in a fraction of the time of rustls's default. The provider is given to each
/// client instead of being installed for the process, since that choice belongs to the host.
pub fn client() -> Result<reqwest::ClientBuilder, String> {
    #[allow(
        deprecated,
        reason = "only aws-lc has post-quantum key exchange, and it is what takes so long to build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(BuilderVerifierExt::with_platform_verifier)
        .map_err(|error| format!("cannot set up TLS: {error}"))?
        .with_no_client_auth();
    Ok(reqwest::Client::builder()
        .user_agent(concat!("hanzo-engine/", env!("CARGO_PKG_VERSION")))
        .tls_backend_preconfigured(tls))
}

/// The innermost cause of an error, which is the one that says what happened.
pub fn innermost(error: impl std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
}
