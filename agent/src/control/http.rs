//! Accepts HTTP connections, on the terms of the web config.

use std::{collections::VecDeque, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header::WWW_AUTHENTICATE},
    response::{IntoResponse, Response},
};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::timeout,
};
use tracing::debug;

use super::web::{Settings, Web};

pub const WEBHOOK: &str = "/webhook";
pub const ADMIN: &str = "/admin";
/// These two check credentials of their own, so the web config's passwords do not stand before them.
const SELF_GUARDED: [&str; 2] = [WEBHOOK, ADMIN];

const HEADER_WITHIN: Duration = Duration::from_secs(2);
const DONE_WITHIN: Duration = Duration::from_secs(20);
const MAX_HEADER_BYTES: usize = 16 << 10;

/// Who has made a request. Each request has this among its extensions.
#[derive(Clone)]
pub struct Visitor {
    pub address: IpAddr,
    /// The web config's user whose password came with the request.
    pub user: Option<String>,
}

/// A connection beyond `most_connections` ends the oldest, so that idle connections cannot keep a scrape out.
pub async fn serve(
    listener: std::net::TcpListener,
    web: Arc<Web>,
    routes: Router,
    most_connections: usize,
) -> Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, mut connections) = (TcpListener::from_std(listener)?, VecDeque::<JoinHandle<_>>::new());
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= most_connections {
            connections.pop_front().inspect(|oldest| oldest.abort());
        }
        let connection =
            Connection { address: peer.ip().to_canonical(), settings: web.settings(), routes: routes.clone() };
        connections.push_back(tokio::spawn(timeout(DONE_WITHIN, async move {
            if let Err(error) = connection.open(stream).await {
                debug!("the connection from {peer} failed: {error:#}");
            }
        })));
        tokio::task::yield_now().await;
    }
}

struct Connection {
    address: IpAddr,
    settings: Arc<Settings>,
    routes: Router,
}

impl Connection {
    async fn open(&self, stream: TcpStream) -> Result<()> {
        match &self.settings.tls {
            Some(tls) => self.converse(tls.accept(stream).await?).await,
            None => self.converse(stream).await,
        }
    }

    async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(HEADER_WITHIN)
            .max_buf_size(MAX_HEADER_BYTES)
            .keep_alive(false);
        let service = service_fn(|request| async {
            let mut response = self.answer(request).await;
            response.headers_mut().extend(self.settings.headers.clone());
            anyhow::Ok(response)
        });
        Ok(http.serve_connection(TokioIo::new(stream), service).await?)
    }

    async fn answer(&self, mut request: Request<Incoming>) -> Response {
        let Settings { passwords, rate_limit, .. } = &*self.settings;
        if rate_limit.as_ref().is_some_and(|limit| !limit.admits()) {
            return (StatusCode::TOO_MANY_REQUESTS, "the web config's rate_limit is reached\n").into_response();
        }
        let user = passwords.user_of(request.headers()).await;
        if user.is_none() && passwords.are_required() && !SELF_GUARDED.contains(&request.uri().path()) {
            let challenge = [(WWW_AUTHENTICATE, "Basic")];
            return (StatusCode::UNAUTHORIZED, challenge, "the user or the password is wrong\n").into_response();
        }
        request.extensions_mut().insert(Visitor { address: self.address, user });
        TowerToHyperService::new(self.routes.clone()).call(request).await.into_response()
    }
}
