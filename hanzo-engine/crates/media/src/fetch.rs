//! Downloading from a URL that someone else may have chosen.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use hanzo_engine_core::http::innermost;
use hanzo_engine_core::reporter::ByteSize;
use reqwest::header::{CONTENT_TYPE, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};

const MAX_REDIRECTS: usize = 5;

/// The IPv4 networks that are not on the internet, each with the length of its prefix.
const SPECIAL_V4: [([u8; 4], u32); 14] = [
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
    pub public_only: bool,
    pub max_bytes: usize,
    /// For the whole download, redirects included.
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
    #[cfg_attr(not(feature = "search"), expect(dead_code))]
    pub content_type: String,
}

/// `secret` is a header, which is not sent on to another origin.
pub fn download(url: &str, rules: FetchLimits, secret: Option<(&str, &str)>) -> Result<Download, String> {
    let caller = hanzo_engine_core::cancel::current_caller();
    // The caller's own thread may be inside a runtime, where another cannot start.
    std::thread::scope(|scope| {
        let download = std::thread::Builder::new().spawn_scoped(scope, || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(innermost)?;
            let outcome = runtime.block_on(async {
                let caller_left = async { Some(caller?.recv_async().await) };
                tokio::select! {
                    outcome = tokio::time::timeout(rules.timeout, follow(url, rules, secret)) => outcome,
                    Some(_) = caller_left => Ok(Err("the request was cancelled".into())),
                }
            });
            // A thread may still be waiting for a name server.
            runtime.shutdown_background();
            outcome.unwrap_or_else(|_| Err(format!("it took over {} s", rules.timeout.as_secs_f32())))
        });
        download.map_err(innermost)?.join().unwrap_or_else(|_| Err("the download stopped".into()))
    })
}

async fn follow(url: &str, rules: FetchLimits, secret: Option<(&str, &str)>) -> Result<Download, String> {
    let mut url = Url::parse(url).map_err(|error| format!("it is not a URL ({error})"))?;
    let origin = url.origin();
    for _ in 0..=MAX_REDIRECTS {
        let mut request = client_for(&url, rules).await?.get(url.clone());
        if let Some((name, value)) = secret.filter(|_| url.origin() == origin) {
            request = request.header(name, value);
        }
        let response = request.send().await.map_err(innermost)?;
        let target = response.headers().get(LOCATION).and_then(|target| target.to_str().ok());
        match target.filter(|_| response.status().is_redirection()) {
            Some(target) => {
                url = url.join(target).map_err(|error| format!("it redirects to a bad URL ({error})"))?
            }
            None => return body(response, rules.max_bytes).await,
        }
    }
    Err(format!("it redirects more than {MAX_REDIRECTS} times"))
}

/// The client connects only to the addresses that were checked, so a name server cannot change its answer.
async fn client_for(url: &Url, rules: FetchLimits) -> Result<Client, String> {
    let (Some(host), Some(port), "http" | "https") =
        (url.host_str(), url.port_or_known_default(), url.scheme())
    else {
        return Err("only `http:`, `https:` and `data:` URLs are read".into());
    };
    let mut client = hanzo_engine_core::http::client()?.redirect(Policy::none());
    if rules.public_only {
        let addresses: Vec<SocketAddr> = tokio::net::lookup_host((host.trim_matches(['[', ']']), port))
            .await
            .map_err(innermost)?
            .collect();
        if !addresses.iter().all(|address| is_public_address(address.ip())) {
            return Err("it leads to a private address, which is not allowed (`--allow-private-urls`)".into());
        }
        client = client.no_proxy().resolve_to_addrs(host, &addresses);
    }
    client.build().map_err(innermost)
}

async fn body(mut response: Response, limit: usize) -> Result<Download, String> {
    if !response.status().is_success() {
        return Err(format!("the answer was {}", response.status()));
    }
    let content_type =
        response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default().into();
    let (mut bytes, stated) = (Vec::new(), response.content_length().unwrap_or(0));
    while stated <= limit as u64 && bytes.len() <= limit {
        match response.chunk().await.map_err(innermost)? {
            Some(chunk) => bytes.extend_from_slice(&chunk),
            None => return Ok(Download { bytes, content_type }),
        }
    }
    Err(format!("it is over the limit of {}", ByteSize(limit as u64)))
}

pub fn is_public_address(address: IpAddr) -> bool {
    let inner = |high: u16, low: u16| Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into();
    match address {
        IpAddr::V4(address) => SPECIAL_V4
            .iter()
            .all(|&(network, bits)| (address.to_bits() ^ u32::from_be_bytes(network)) >> (32 - bits) != 0),
        IpAddr::V6(address) => match address.segments() {
            // An IPv4 address in a wrapper: mapped, NAT64 or 6to4.
            [0, 0, 0, 0, 0, 0xffff, high, low]
            | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
            | [0x2002, high, low, ..] => is_public_address(inner(high, low)),
            // Protocol assignments, and documentation.
            [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}
