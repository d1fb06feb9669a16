//! Serves `/metrics` from the last snapshot, and the webhook.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use anyhow::Result;
use axum::{
    Router,
    http::header::CONTENT_TYPE,
    routing::{get, post},
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, sync::watch, task::JoinHandle, time::timeout};

use super::webhook::Webhook;
use crate::{export::metrics, model::Snapshot};

/// A connection beyond this many ends the oldest, so that idle connections cannot keep a scrape out.
const CONNECTIONS: usize = 32;
const HEADER_WITHIN: Duration = Duration::from_secs(2);
const DONE_WITHIN: Duration = Duration::from_secs(15);
const MAX_HEADER_BYTES: usize = 16 << 10;

pub async fn serve(
    listener: std::net::TcpListener,
    snapshots: watch::Receiver<Arc<Snapshot>>,
    webhook: Arc<Webhook>,
) -> Result<()> {
    let scrape = async move || {
        let snapshot = snapshots.borrow().clone();
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::text(&snapshot))
    };
    let alerts = async move |request| webhook.receive(request).await;
    let routes = TowerToHyperService::new(Router::new().route("/metrics", get(scrape)).route("/webhook", post(alerts)));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_WITHIN).max_buf_size(MAX_HEADER_BYTES).keep_alive(false);
    listener.set_nonblocking(true)?;
    let (listener, mut connections) = (TcpListener::from_std(listener)?, VecDeque::<JoinHandle<_>>::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= CONNECTIONS {
            connections.pop_front().inspect(|oldest| oldest.abort());
        }
        connections
            .push_back(tokio::spawn(timeout(DONE_WITHIN, http.serve_connection(TokioIo::new(stream), routes.clone()))));
        tokio::task::yield_now().await;
    }
}
