//! The Hub's async client, driven from a loading thread so that any request can be abandoned.

use std::path::Path;
use std::time::Duration;

use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use tokio::runtime::{Builder, Runtime};

use crate::monitor::Monitor;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const STALL_TIMEOUT: Duration = Duration::from_secs(300);
const RETRIES: usize = 2;

pub(super) struct Client {
    pub hub: HFClient,
    caller: Option<flume::Receiver<()>>,
    /// Taken only when dropped.
    runtime: Option<Runtime>,
}

impl Client {
    pub fn new(cache: &Path, token: Option<&str>, monitor: &Monitor) -> Result<Self, HFError> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("hanzo-engine/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(STALL_TIMEOUT);
        let mut hub = HFClient::builder().client(http.build()?).cache_dir(cache).retry_max_attempts(RETRIES);
        if let Some(token) = token {
            hub = hub.token(token.trim());
        }
        let runtime = Some(Builder::new_current_thread().enable_all().build()?);
        Ok(Self { hub: hub.build()?, caller: monitor.caller.clone(), runtime })
    }

    pub fn model(&self, id: &str) -> HFRepository<RepoTypeModel> {
        let (owner, name) = hf_hub::split_id(id);
        self.hub.model(owner, name)
    }

    pub fn wait_for<T>(&self, request: impl Future<Output = Result<T, HFError>>) -> Result<T, HFError> {
        let abandoned = async { Some(self.caller.as_ref()?.recv_async().await) };
        self.runtime.as_ref().expect("the client has not been dropped").block_on(async {
            tokio::select! {
                outcome = request => outcome,
                Some(_) = abandoned => Err(HFError::Other("it was cancelled".into())),
            }
        })
    }
}

impl Drop for Client {
    /// An abandoned request may have left a thread waiting for a lock or a name server.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
