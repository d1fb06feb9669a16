//! The one job of `slotguard run`.

use super::interface::Scheduler;
use crate::{
    control::{self, Link, Request},
    model::{Abilities, Answer, Description, JobSpec, JobState, JobView, Order, Source, Starts, Watch},
    sensors::{Cgroup, Probes},
};

/// The cgroup that holds one cgroup for each `slotguard run`.
pub const RUN_PARENT: &str = "/slotguard";

pub struct Local {
    pub path: String,
    pub job: JobSpec,
}

impl Scheduler for Local {
    fn source(&self) -> Source {
        Source::Run
    }

    fn abilities(&self) -> Abilities {
        Abilities { advertises: true, starts: Starts::Launched, ..Abilities::default() }
    }

    fn watches(&self) -> Vec<Watch> {
        vec![Watch { prefix: self.path.clone(), level: self.path.matches('/').count(), name: None, only_jobs: false }]
    }

    fn describe(&self, path: &str, _: Option<&Cgroup>) -> Description {
        if path == self.path { Description::Known(self.job.clone()) } else { Description::NotAJob }
    }

    fn advertise(&mut self, link: &Link, _: &mut Probes) {
        tokio::spawn(report_to_agent(link.clone()));
    }
}

/// So that the job is listed and scraped with the others, and gets an admin's orders. There need be no agent.
async fn report_to_agent(link: Link) {
    let mut snapshots = link.snapshots.subscribe();
    while snapshots.changed().await.is_ok() {
        let job = snapshots.borrow_and_update().jobs.first().map(|job| JobView::clone(job));
        let Some(job) = job.filter(|job| job.state != JobState::Ended) else { continue };
        let Ok(Answer::Checks(checks)) = link.ask(Order::Checks { job: job.identity.clone() }).await else { continue };
        if let Ok(Answer::Orders(orders)) = control::call(&Request::Report { job: Box::new(job), checks }).await {
            for order in orders {
                let _ = link.ask(order).await;
            }
        }
    }
}
