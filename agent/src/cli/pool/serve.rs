use std::{path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    extract::{Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use strum::VariantArray;
use tracing::{error, info};

use super::{forward, roster::Roster, targets};
use crate::{
    config::{self, Config, Listen},
    control::{
        Credentials, http,
        remote::Client,
        web::Web,
        webhook::{Gate, NO_NOTIFICATION},
    },
    export::metrics::{self, Families},
    scheduler::{Node, NodeState},
};

const CONNECTIONS: usize = 256;
/// Alertmanager calls once for each node that has an alert.
const ALERT_CALLS_PER_MINUTE: u32 = 6000;
/// After this long a collector forgets a node, so an older list sends the token nowhere.
const LIST_LASTS: Duration = Duration::from_secs(900);

/// Serve Prometheus its targets, and pass Alertmanager's alerts on to their nodes; run it on the central manager
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard pool serve --listen 127.0.0.1:9766")]
pub struct Arguments {
    /// [default: /etc/slotguard/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve /targets, /webhook and /metrics [default: the config's pool.listen, or 127.0.0.1:9766]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
}

struct Centre {
    config: config::Pool,
    roster: Arc<Roster>,
    gate: Gate,
    /// For the nodes.
    token: String,
}

type Shared = State<Arc<Centre>>;

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let config = Config::load(arguments.config.as_deref())?;
    let Credentials { web: settings, webhook: callers } = Credentials::read(&config)?;
    ensure!(
        callers.token.is_some() || config.webhook.users.is_empty(),
        "webhook.users is set, but the nodes are called with webhook.token_file, which is not"
    );
    Client::new(&config.pool)?;
    let listen = arguments.listen.unwrap_or(config.pool.listen.clone());
    let listener = listen.bind().with_context(|| format!("cannot listen on {listen}"))?;

    let (web, token) = (Arc::new(Web::default()), callers.token.clone().unwrap_or_default());
    let centre =
        Centre { config: config.pool.clone(), roster: Arc::default(), gate: Gate::new(ALERT_CALLS_PER_MINUTE), token };
    web.set(settings);
    centre.gate.set_callers(callers);
    tokio::spawn(centre.roster.clone().follow(config.clone()));
    let routes =
        Router::new().route("/targets", get(list)).route("/metrics", get(scrape)).route(http::WEBHOOK, post(alerts));
    info!(address = %listener.local_addr()?, "serving the pool");
    http::serve(listener, web, routes.with_state(centre.into()), CONNECTIONS).await.map(|()| ExitCode::SUCCESS)
}

/// After an error, Prometheus keeps the list that it has.
async fn list(State(centre): Shared) -> Response {
    let known = centre.roster.current().await;
    match targets::text(known.nodes.iter().filter_map(Node::target).collect()) {
        Ok(text) => ([(CONTENT_TYPE, "application/json")], text).into_response(),
        Err(_) if known.answered_at.is_none() => {
            unavailable(known.failure.as_deref().unwrap_or("the collector has not answered yet"))
        }
        Err(error) => unavailable(&error.to_string()),
    }
}

async fn scrape(State(centre): Shared) -> Response {
    let (known, mut families) = (centre.roster.current().await, Families::default());
    let is_up = known.answered_at.is_some() && known.failure.is_none();
    families.add("pool_collector_up", &[], Some(is_up.into()));
    for &state in NodeState::VARIANTS.iter().filter(|_| is_up) {
        let count = known.nodes.iter().filter(|node| node.state == state).count();
        families.add("pool_nodes", &[("state", state.into())], Some(count as f64));
    }
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], families.into_text()).into_response()
}

/// Alertmanager sends a notification again soon only after a server error. A node ignores the repeat of an alert.
async fn alerts(State(centre): Shared, request: Request) -> Response {
    let groups =
        match centre.gate.body_of(request).await.and_then(|body| forward::by_instance(&body).ok_or(NO_NOTIFICATION)) {
            Ok(groups) => groups,
            Err(rejection) => return rejection.into_response(),
        };
    let known = centre.roster.current().await;
    if known.answered_at.is_none_or(|time| time.elapsed() > LIST_LASTS) {
        return unavailable("the collector has not answered lately, so no node is known");
    }
    match forward::send(groups, &known.nodes, &centre.config, &centre.token).await {
        Ok((outcomes, false)) => outcomes.into_response(),
        Ok((outcomes, true)) => (StatusCode::BAD_GATEWAY, outcomes).into_response(),
        Err(cause) => {
            error!("no alert can be passed on: {cause:#}");
            unavailable(&format!("{cause:#}"))
        }
    }
}

fn unavailable(cause: &str) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")).into_response()
}
