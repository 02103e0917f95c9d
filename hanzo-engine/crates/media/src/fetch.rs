//! Downloads from a URL that an untrusted client or a model may have chosen.
//!
//! The size, the time and the number of redirects are limited. Against server-side request forgery, each hop's host is
//! resolved and checked here, and the client connects only to the addresses that were checked.
//!
//! An error is a reason, such as "it redirects more than 5 times", to which the caller adds the URL.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hanzo_engine_core::cancel;
use hanzo_engine_core::http::{self, innermost};
use hanzo_engine_core::reporter::ByteSize;
use reqwest::header::{CONTENT_TYPE, HeaderName, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};

const MAX_REDIRECTS: usize = 5;

/// The IPv4 networks that are not on the internet, each with the length of its prefix.
const SPECIAL_IPV4_NETWORKS: [([u8; 4], u32); 14] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

#[derive(Clone, Copy)]
pub struct FetchLimits {
    /// Whether loopback, private and other special addresses are refused.
    pub public_only: bool,
    pub max_bytes: usize,
    /// The time for the whole download, redirects included.
    pub timeout: Duration,
}

impl Default for FetchLimits {
    fn default() -> Self {
        Self { public_only: true, max_bytes: 32 << 20, timeout: Duration::from_secs(20) }
    }
}

#[derive(Debug)]
pub struct Download {
    pub bytes: Vec<u8>,
    /// Empty if the server gave none.
    pub content_type: String,
}

/// Blocks until the download ends or the request's caller leaves.
///
/// `secret_header` is a name and a value, such as an API key. It is not sent on to another origin.
pub fn download(
    url: &str,
    limits: FetchLimits,
    secret_header: Option<(&str, &str)>,
) -> Result<Download, String> {
    let caller = cancel::current_caller();
    let caller_left = async { Some(caller?.recv_async().await) };
    let download = async {
        tokio::select! {
            outcome = tokio::time::timeout(limits.timeout, follow_redirects(url, limits, secret_header)) => {
                outcome.map_err(|_| format!("it took over {} s", limits.timeout.as_secs_f32()))?
            }
            Some(_) = caller_left => Err("the request was cancelled".into()),
        }
    };
    block_on_new_thread(download)
}

/// The calling thread may be inside an async runtime, where another cannot start, so this uses a thread of its own.
fn block_on_new_thread<T: Send>(future: impl Future<Output = Result<T, String>> + Send) -> Result<T, String> {
    let run = || {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(innermost)?;
        let outcome = runtime.block_on(future);
        // A DNS lookup may still be running, and must not hold up the caller.
        runtime.shutdown_background();
        outcome
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, run).map_err(innermost)?;
        thread.join().map_err(|_| "the download stopped")?
    })
}

async fn follow_redirects(
    url: &str,
    limits: FetchLimits,
    secret_header: Option<(&str, &str)>,
) -> Result<Download, String> {
    let mut url = Url::parse(url).map_err(|error| format!("it is not a URL ({error})"))?;
    let first_origin = url.origin();
    for _ in 0..=MAX_REDIRECTS {
        let mut request = client_for(&url, limits).await?.get(url.clone());
        if let Some((name, value)) = secret_header
            && url.origin() == first_origin
        {
            request = request.header(name, value);
        }
        let response = request.send().await.map_err(innermost)?;
        let Some(target) = header(&response, LOCATION).filter(|_| response.status().is_redirection()) else {
            return read_body(response, limits.max_bytes).await;
        };
        url = url.join(target).map_err(|error| format!("it redirects to a bad URL ({error})"))?;
    }
    Err(format!("it redirects more than {MAX_REDIRECTS} times"))
}

/// A client for one hop. With `public_only` it is pinned to the checked addresses, which defeats DNS rebinding.
async fn client_for(url: &Url, limits: FetchLimits) -> Result<Client, String> {
    let (Some(host), Some(port), "http" | "https") =
        (url.host_str(), url.port_or_known_default(), url.scheme())
    else {
        return Err("only `http:`, `https:` and `data:` URLs are read".into());
    };
    let mut client = http::client()?.redirect(Policy::none());
    if limits.public_only {
        let bare_host = host.trim_matches(['[', ']']);
        let addresses: Vec<SocketAddr> =
            tokio::net::lookup_host((bare_host, port)).await.map_err(innermost)?.collect();
        if !addresses.iter().all(|address| is_public_address(address.ip())) {
            return Err("it leads to a private address, which is not allowed (`--allow-private-urls`)".into());
        }
        client = client.no_proxy().resolve_to_addrs(host, &addresses);
    }
    client.build().map_err(innermost)
}

async fn read_body(mut response: Response, max_bytes: usize) -> Result<Download, String> {
    if !response.status().is_success() {
        return Err(format!("the answer was {}", response.status()));
    }
    let too_large = || format!("it is over the limit of {}", ByteSize(max_bytes as u64));
    if response.content_length().is_some_and(|len| len > max_bytes as u64) {
        return Err(too_large());
    }
    let content_type = header(&response, CONTENT_TYPE).unwrap_or_default().into();
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(innermost)? {
        if bytes.len() + chunk.len() > max_bytes {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(Download { bytes, content_type })
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Whether the address is on the internet, by IANA's registries of special-purpose addresses.
pub fn is_public_address(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_public_ipv4(address),
        IpAddr::V6(address) => is_public_ipv6(address),
    }
}

fn is_public_ipv4(address: Ipv4Addr) -> bool {
    !SPECIAL_IPV4_NETWORKS.iter().any(|&(network, prefix_len)| {
        let host_bits = Ipv4Addr::BITS - prefix_len;
        address.to_bits() >> host_bits == u32::from_be_bytes(network) >> host_bits
    })
}

fn is_public_ipv6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // An IPv4 address in a wrapper: mapped, NAT64 or 6to4.
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => {
            is_public_ipv4(Ipv4Addr::from_bits((u32::from(high) << 16) | u32::from(low)))
        }
        // Protocol assignments, and documentation.
        [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
        // Global unicast is 2000::/3.
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}
