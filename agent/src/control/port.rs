//! What the agent serves over HTTP: `/metrics`, the webhook and admins' requests.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use axum::{
    Extension, Router,
    body::to_bytes,
    extract::{Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    routing::{get, post},
};

use super::{
    admins::{Admins, Signed},
    http::{self, Visitor},
    link::Link,
    protocol::{MAX_REQUEST_BYTES, refusal},
    server::Server,
    this_node,
    web::{Settings, Web},
    webhook::{self, Callers, Gate},
};
use crate::{
    config::Config,
    export::metrics::{self, Exporter},
    sensors::clock,
};

const CONNECTIONS: usize = 32;
const ALERT_CALLS_PER_MINUTE: u32 = 60;

/// What the config names in other files.
pub struct Credentials {
    pub web: Settings,
    pub webhook: Callers,
}

impl Credentials {
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self { web: Settings::load(&config.web)?, webhook: Callers::read(&config.webhook)? })
    }
}

pub struct Port {
    link: Link,
    server: Arc<Server>,
    web: Arc<Web>,
    gate: Gate,
    admins: Mutex<Admins>,
    exporter: Mutex<Exporter>,
    started_at: Instant,
}

impl Port {
    /// `started_at` is a time before the agent knew of any job.
    pub fn new(link: Link, server: Arc<Server>, web: Arc<Web>, started_at: Instant) -> Self {
        let gate = Gate::new(ALERT_CALLS_PER_MINUTE);
        Self { link, server, web, gate, admins: Mutex::default(), exporter: Mutex::default(), started_at }
    }

    pub fn configure(&self, config: &Config, credentials: Credentials) {
        self.web.set(credentials.web);
        self.gate.set_callers(credentials.webhook);
        self.admins.lock().expect("no holder panics").listed = config.admins.clone();
        self.exporter().configure(config);
    }

    fn exporter(&self) -> MutexGuard<'_, Exporter> {
        self.exporter.lock().expect("no holder panics")
    }

    pub async fn serve(self: Arc<Self>, listener: std::net::TcpListener) -> Result<()> {
        type Shared = State<Arc<Port>>;
        let scrape = async |State(port): Shared| {
            let snapshot = port.link.snapshots.borrow().clone();
            ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], port.exporter().text(&snapshot, port.started_at.elapsed()))
        };
        let alerts = async |State(port): Shared, request| webhook::receive(&port.gate, &port.link, request).await;
        let admin =
            async |State(port): Shared, Extension(visitor): Extension<Visitor>, request| match port.open(request).await
            {
                Ok(Signed { admin, request, .. }) => {
                    let answer = port.server.answer_admin(request, format!("{admin} from {}", visitor.address)).await;
                    (StatusCode::OK, answer.unwrap_or_else(|error| refusal(&error)))
                }
                Err(error) => (StatusCode::FORBIDDEN, refusal(&error)),
            };
        let routes = Router::new().route("/metrics", get(scrape)).route(http::WEBHOOK, post(alerts));
        let routes = routes.route(http::ADMIN, post(admin)).with_state(self.clone());
        tokio::spawn(self.clone().count_between_scrapes());
        http::serve(listener, self.web.clone(), routes, CONNECTIONS).await
    }

    /// A job that comes and goes between two scrapes must still add to its owner's counters.
    async fn count_between_scrapes(self: Arc<Self>) {
        loop {
            let pause = self.exporter().pause();
            tokio::time::sleep(pause).await;
            let snapshot = self.link.snapshots.borrow().clone();
            self.exporter().observe(&snapshot, self.started_at.elapsed());
        }
    }

    async fn open(&self, request: Request) -> Result<Signed> {
        let body =
            to_bytes(request.into_body(), MAX_REQUEST_BYTES).await.ok().context("the request is larger than 64 KiB")?;
        let signed = self.admins.lock().expect("no holder panics").open(&body, clock::seconds_since_epoch())?;
        ensure!(
            this_node::is_named_by(&signed.node, None).await,
            "the request is for {}, which is another node",
            signed.node
        );
        Ok(signed)
    }
}
