//! Lets an alert that fires in Alertmanager evict the job that it names.

use std::{
    collections::BTreeMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use axum::{
    body::to_bytes,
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
    link::{Link, Stopping},
    this_node,
};
use crate::{
    config,
    model::{Alert, Answer, Order, printable},
};

const MAX_BODY_BYTES: usize = 256 << 10;
const CALLS_PER_MINUTE: usize = 60;
const SHORTEST_TOKEN: usize = 16;

pub struct Webhook {
    link: Link,
    /// `None` turns it off.
    token: Mutex<Option<String>>,
    calls: Mutex<Vec<Instant>>,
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

pub fn read_token(config: &config::Webhook) -> Result<Option<String>> {
    let Some(file) = config.token_file.as_ref().map(|file| &file.0) else { return Ok(None) };
    let text =
        std::fs::read_to_string(file).with_context(|| format!("webhook.token_file: cannot read {}", file.display()))?;
    ensure!(
        text.trim().len() >= SHORTEST_TOKEN,
        "webhook.token_file: {} holds fewer than {SHORTEST_TOKEN} characters",
        file.display()
    );
    Ok(Some(text.trim().into()))
}

impl Webhook {
    pub fn new(link: Link) -> Self {
        Self { link, token: Mutex::default(), calls: Mutex::default() }
    }

    pub fn set_token(&self, token: Option<String>) {
        *self.token.lock().expect("no holder panics") = token;
    }

    pub async fn receive(&self, request: Request) -> Result<String, (StatusCode, &'static str)> {
        self.admit(&request)?;
        let called_as = request.headers().get(HOST).and_then(|host| host.to_str().ok()).map(String::from);
        let body = to_bytes(request.into_body(), MAX_BODY_BYTES).await;
        let body = body.map_err(|_| (StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than 256 KiB\n"))?;
        let mut outcomes = String::new();
        for (alert, instance) in
            firing(&body).map_err(|_| (StatusCode::BAD_REQUEST, "the body is not an Alertmanager notification\n"))?
        {
            let subject = format!("{} about {}", alert.name, alert.job_id);
            let answer = match instance {
                Some(instance) if !this_node::is_named_by(&instance, called_as.as_deref()).await => {
                    Err(anyhow!("its instance, {instance:.100}, is not this node"))
                }
                _ => self.link.ask(Order::Alert(alert)).await,
            };
            let outcome = match answer {
                Ok(Answer::Done(outcome)) => outcome,
                // Alertmanager sends it again soon only after a server error.
                Err(error) if error.is::<Stopping>() => {
                    return Err((StatusCode::SERVICE_UNAVAILABLE, "the agent is stopping\n"));
                }
                other => {
                    printable(&format!("ignored: {}", other.err().map(|error| error.to_string()).unwrap_or_default()))
                }
            };
            info!("alert {subject}: {outcome}");
            outcomes += &(printable(&format!("{subject}: {outcome}")) + "\n");
        }
        Ok(outcomes)
    }

    /// Only calls with the token count against the rate, so that nobody else can use it up.
    fn admit(&self, request: &Request) -> Result<(), (StatusCode, &'static str)> {
        let token = self.token.lock().expect("no holder panics");
        let token = token.as_ref().ok_or((StatusCode::NOT_FOUND, "the webhook is off; set webhook.token_file\n"))?;
        let offered = request.headers().get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        if !bool::from(offered.unwrap_or_default().ct_eq(token.as_bytes())) {
            return Err((StatusCode::UNAUTHORIZED, "the bearer token is wrong\n"));
        }
        let mut calls = self.calls.lock().expect("no holder panics");
        calls.retain(|call| call.elapsed() < Duration::from_secs(60));
        if calls.len() >= CALLS_PER_MINUTE {
            return Err((StatusCode::TOO_MANY_REQUESTS, "more than 60 calls in a minute\n"));
        }
        calls.push(Instant::now());
        Ok(())
    }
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
        let webhook = Webhook::new(link);
        webhook.set_token(Some("token".into()));
        drop(orders);
        let send = async |instance: &str| {
            let labels = json!({"alertname": "a", "job_id": "1.0", "slot": "slot1", "instance": instance});
            let body = json!({"alerts": [{"status": "firing", "labels": labels, "startsAt": "1970-01-01T00:00:00Z"}]});
            let request = Request::builder().header(AUTHORIZATION, "Bearer token").body(body.to_string().into());
            webhook.receive(request.unwrap()).await.map_err(|(status, _)| status)
        };
        assert_eq!(send("127.0.0.1:9765").await, Err(StatusCode::SERVICE_UNAVAILABLE));
        assert!(send("192.0.2.1:9765").await.unwrap().contains("192.0.2.1:9765, is not this node"));
    }
}
