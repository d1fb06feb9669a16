//! Serves `/metrics` from the last snapshot.

use std::sync::Arc;

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use tokio::{net::TcpListener, sync::watch};

use super::metrics;
use crate::model::Snapshot;

pub async fn serve(listener: TcpListener, snapshots: watch::Receiver<Arc<Snapshot>>) -> std::io::Result<()> {
    let scrape = async move || {
        let snapshot = snapshots.borrow().clone();
        let text = tokio::task::spawn_blocking(move || metrics::text(&snapshot)).await.expect("formatting cannot fail");
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
    };
    axum::serve(listener, Router::new().route("/metrics", get(scrape))).await
}
