//! All that a request's handler can reach.

use std::sync::Arc;

use crate::builds::Builds;
use crate::config::Config;
use crate::credentials::ApiKey;
use crate::limits::{Quota, Rate};
use crate::sandboxes::Sandboxes;
use crate::state::State;
use crate::telemetry::Telemetry;
use crate::templates::Templates;

pub(crate) struct App {
    pub(crate) config: Arc<Config>,
    pub(crate) state: Arc<State>,
    pub(crate) api_key: ApiKey,
    /// Where clients reach the server. It has no path.
    pub(crate) url: String,
    pub(crate) domain: String,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) builds: Arc<Builds>,
    pub(crate) connections: Quota,
    /// For the requests that have the API key, so that no stranger can use it up.
    pub(crate) control_rate: Rate,
    /// For signed URLs that name no sandbox, each of which is tried against all.
    pub(crate) search_rate: Rate,
    pub(crate) telemetry: Telemetry,
}
