//! Lets an alert that fires in Alertmanager evict the job that it names.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use axum::{
    body::{Bytes, to_bytes},
    extract::Request,
    http::{
        StatusCode,
        header::{AUTHORIZATION, HOST},
    },
};
use serde::Deserialize;
use subtle::ConstantTimeEq;
use tracing::info;

use super::{
    http::Visitor,
    link::{Link, Stopping},
    this_node,
    web::RateLimit,
};
use crate::{
    config,
    model::{Alert, Answer, Order, printable},
};

const MAX_BODY_BYTES: usize = 256 << 10;
const SHORTEST_TOKEN: usize = 16;

/// A status, and the line that explains it.
pub type Rejection = (StatusCode, &'static str);
pub const NO_NOTIFICATION: Rejection = (StatusCode::BAD_REQUEST, "the body is not an Alertmanager notification\n");

/// Who may call the webhook. With the default, it is off.
#[derive(Default)]
pub struct Callers {
    pub token: Option<String>,
    users: Vec<String>,
}

/// Stands before a webhook.
pub struct Gate {
    callers: Mutex<Callers>,
    rate: RateLimit,
}

#[derive(Deserialize)]
struct Notification {
    alerts: Vec<Notice>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Notice {
    status: String,
    labels: BTreeMap<String, String>,
    #[serde(with = "time::serde::rfc3339")]
    starts_at: time::OffsetDateTime,
}

impl Callers {
    pub fn read(config: &config::Webhook) -> Result<Self> {
        let token = |file: &std::path::Path| {
            let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
            ensure!(
                text.trim().len() >= SHORTEST_TOKEN,
                "{} holds fewer than {SHORTEST_TOKEN} characters",
                file.display()
            );
            Ok(text.trim().into())
        };
        let token = config.token_file.as_ref().map(|file| token(&file.0)).transpose().context("webhook.token_file")?;
        Ok(Self { token, users: config.users.clone() })
    }
}

impl Gate {
    pub fn new(calls_per_minute: u32) -> Self {
        Self {
            callers: Mutex::default(),
            rate: RateLimit::new(Duration::from_secs(60) / calls_per_minute, calls_per_minute),
        }
    }

    pub fn set_callers(&self, callers: Callers) {
        *self.callers.lock().expect("no holder panics") = callers;
    }

    /// The body of a request that is let in.
    pub async fn body_of(&self, request: Request) -> Result<Bytes, Rejection> {
        self.admit(&request)?;
        let body = to_bytes(request.into_body(), MAX_BODY_BYTES).await;
        body.map_err(|_| (StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than 256 KiB\n"))
    }

    /// Only calls with a credential count against the rate, so that nobody else can use it up.
    fn admit(&self, request: &Request) -> Result<(), Rejection> {
        let Callers { token, users } = &*self.callers.lock().expect("no holder panics");
        if token.is_none() && users.is_empty() {
            return Err((StatusCode::NOT_FOUND, "the webhook is off; set webhook.token_file\n"));
        }
        let offered = request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        let has_the_token =
            offered.zip(token.as_ref()).is_some_and(|(offered, token)| offered.ct_eq(token.as_bytes()).into());
        let user = request.extensions().get::<Visitor>().and_then(|visitor| visitor.user.as_ref());
        if !has_the_token && !user.is_some_and(|user| users.contains(user)) {
            return Err((StatusCode::UNAUTHORIZED, "the bearer token is wrong, or the user is not in webhook.users\n"));
        }
        self.rate.admits().then_some(()).ok_or((StatusCode::TOO_MANY_REQUESTS, "too many calls within a minute\n"))
    }
}

/// The webhook of a node.
pub async fn receive(gate: &Gate, link: &Link, request: Request) -> Result<String, Rejection> {
    let called_as = request.headers().get(HOST).and_then(|host| host.to_str().ok()).map(String::from);
    let mut outcomes = String::new();
    for (alert, instance) in firing(&gate.body_of(request).await?).map_err(|_| NO_NOTIFICATION)? {
        let subject = format!("{} about {}", alert.name, alert.job_id);
        let answer = match instance {
            Some(instance) if !this_node::is_named_by(&instance, called_as.as_deref()).await => {
                Err(anyhow!("its instance, {instance:.100}, is not this node"))
            }
            _ => link.ask(Order::Alert(alert)).await,
        };
        let outcome = match answer {
            Ok(Answer::Done(outcome)) => outcome,
            // Alertmanager sends it again soon only after a server error.
            Err(error) if error.is::<Stopping>() => {
                return Err((StatusCode::SERVICE_UNAVAILABLE, "the agent is stopping\n"));
            }
            other => printable(&format!("ignored: {}", other.err().map(|error| error.to_string()).unwrap_or_default())),
        };
        info!("alert {subject}: {outcome}");
        outcomes += &(printable(&format!("{subject}: {outcome}")) + "\n");
    }
    Ok(outcomes)
}

/// The alerts that fire and name a job, each with its label `instance`.
fn firing(body: &[u8]) -> serde_json::Result<Vec<(Alert, Option<String>)>> {
    let alert = |Notice { mut labels, starts_at, .. }: Notice| {
        let alert = Alert {
            name: printable(&labels.remove("alertname")?).chars().take(100).collect(),
            job_id: labels.remove("job_id")?,
            slot: labels.remove("slot")?,
            global_id: labels.remove("global_id"),
            job_started_at: labels.get("started").and_then(|seconds| seconds.parse().ok()),
            fired_at: starts_at.unix_timestamp().try_into().unwrap_or(0),
        };
        Some((alert, labels.remove("instance")))
    };
    let notices = serde_json::from_slice::<Notification>(body)?.alerts;
    Ok(notices.into_iter().filter(|notice| notice.status == "firing").filter_map(alert).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn an_alert_fires_at_the_same_moment_in_every_time_zone() {
        let fired_at = |time: &str| {
            let labels = json!({"alertname": "a", "job_id": "1.0", "slot": "slot1"});
            let body = json!({"alerts": [{"status": "firing", "labels": labels, "startsAt": time}]});
            firing(body.to_string().as_bytes()).ok().map(|alerts| alerts[0].0.fired_at)
        };
        for time in ["1970-01-02T00:00:00Z", "1970-01-02T05:30:00.123456789+05:30", "1970-01-01T18:00:00-06:00"] {
            assert_eq!(fired_at(time), Some(86_400), "{time}");
        }
        assert_eq!(fired_at("yesterday"), None);
    }

    #[test]
    fn the_token_or_a_listed_user_opens_the_gate_and_the_password_of_a_scrape_does_not() {
        let gate = Gate::new(2);
        let status = |header: &str, user: Option<&str>| {
            let visitor = Visitor { address: [127, 0, 0, 1].into(), user: user.map(String::from) };
            let request = Request::builder().header(AUTHORIZATION, header).extension(visitor).body(().into());
            gate.admit(&request.unwrap()).map_or_else(|(status, _)| status.as_u16(), |()| 200)
        };
        assert_eq!(status("Bearer ", Some("alerts")), 404);
        gate.set_callers(Callers { token: Some("token".into()), users: vec!["alerts".into()] });
        let calls = [
            ("Bearer other", None),
            ("", Some("prometheus")),
            ("Bearer token", None),
            ("", Some("alerts")),
            ("Bearer token", None),
        ];
        assert_eq!(calls.map(|(header, user)| status(header, user)), [401, 401, 200, 200, 429]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_firing_alert_that_names_a_job_counts(name in ".*", status in "firing|resolved", key in "slot|other") {
            let labels = json!({"alertname": name, "job_id": "1.0", &key: "slot1", "started": "7"});
            let body = json!({"alerts": [{"status": status, "labels": labels, "startsAt": "1970-01-01T00:01:00.5Z"}]});
            let alerts = firing(body.to_string().as_bytes()).unwrap();
            prop_assert_eq!(alerts.len(), usize::from(status == "firing" && key == "slot"));
            prop_assert!(alerts.iter().all(|(alert, _)| (alert.fired_at, alert.job_started_at) == (60, Some(7)) && !alert.name.contains('\n')));
        }
    }

    #[tokio::test]
    async fn an_alert_for_another_node_is_refused_and_one_that_a_stopping_agent_drops_is_sent_again() {
        let (link, orders) = Link::open();
        let gate = Gate::new(60);
        gate.set_callers(Callers { token: Some("token".into()), users: Vec::new() });
        drop(orders);
        let send = async |instance: &str| {
            let labels = json!({"alertname": "a", "job_id": "1.0", "slot": "slot1", "instance": instance});
            let body = json!({"alerts": [{"status": "firing", "labels": labels, "startsAt": "1970-01-01T00:00:00Z"}]});
            let request = Request::builder().header(AUTHORIZATION, "Bearer token").body(body.to_string().into());
            receive(&gate, &link, request.unwrap()).await.map_err(|(status, _)| status)
        };
        assert_eq!(send("127.0.0.1:9765").await, Err(StatusCode::SERVICE_UNAVAILABLE));
        assert!(send("192.0.2.1:9765").await.unwrap().contains("192.0.2.1:9765, is not this node"));
    }
}
