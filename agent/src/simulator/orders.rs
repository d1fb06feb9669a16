//! What alerts, admins and `slotguard run` can ask for, and what they are refused.

use std::time::Duration;

use super::{
    scenarios::{node, rule, start},
    simulation::Simulation,
    workload::{Program, Stage},
};
use crate::model::{Action, Alert, Answer, Control, Entry, Event, Identity, JobState, JobView, Order, Source};

fn ask(node: &mut Simulation, order: Order) -> Result<Answer, String> {
    let ticket = node.order(order);
    node.advance();
    node.world.answers[&ticket].clone()
}

fn alert_about(node: &mut Simulation, job: usize) -> Alert {
    let Identity { id, slot, global_id, started_at, .. } = node.run(job).spec.identity.clone();
    Alert {
        name: "Test".into(),
        job_id: id.unwrap(),
        slot: slot.unwrap(),
        global_id,
        job_started_at: started_at,
        fired_at: 0,
    }
}

#[test]
fn an_alert_evicts_only_the_run_that_it_names_and_only_once() {
    let mut node = node("webhook.hold = true");
    let job = start(&mut node, Program::Computes, 1, 0);
    let alert = alert_about(&mut node, job);
    let started = alert.job_started_at.unwrap();
    for other in [
        Alert { job_id: "9.0".into(), ..alert.clone() },
        Alert { slot: "slot9@node".into(), ..alert.clone() },
        Alert { global_id: Some("other#0.0".into()), ..alert.clone() },
        Alert { job_started_at: Some(started - 1), ..alert.clone() },
        Alert { job_started_at: None, fired_at: started, ..alert.clone() },
    ] {
        assert!(ask(&mut node, Order::Alert(other.clone())).is_err(), "{other:?}");
    }
    node.run(job).was_ordered_out = true;
    let later = Alert { job_started_at: None, global_id: None, fired_at: started + 1, ..alert.clone() };
    assert_eq!(ask(&mut node, Order::Alert(later)), Ok(Answer::Done("hold".into())));
    assert!(ask(&mut node, Order::Alert(alert)).is_err_and(|why| why.contains("already")));
    node.pass(8);
    assert_eq!((node.run(job).stage, &*node.entries(job, Event::Verdict)[0].actor), (Stage::Done, "alertmanager"));
}

#[test]
fn in_watch_mode_an_alert_is_only_recorded_and_an_admins_order_is_carried_out() {
    let mut node = Simulation::new(1, "");
    let job = start(&mut node, Program::Computes, 1, 0);
    node.run(job).was_ordered_out = true;
    let alert = alert_about(&mut node, job);
    assert_eq!(ask(&mut node, Order::Alert(alert)), Ok(Answer::Done("recorded only, in watch mode".into())));
    node.pass(8);
    assert_eq!((rule(&node, job), node.view(job).eviction), (Some(("admin", Action::Requeue)), None));
    let ticket = node.evict(job, true);
    node.pass(3);
    assert_eq!(node.world.answers[&ticket], Ok(Answer::Done("it will be frozen, and ended at once (requeue)".into())));
    assert_eq!(node.run(job).stage, Stage::Done);
}

#[test]
fn a_pardon_takes_the_order_back_from_the_scheduler() {
    let mut node = node("");
    node.world.pool.retirement = Some(Duration::from_secs(3600));
    let job = start(&mut node, Program::Computes, 1, 0);
    node.evict(job, false);
    node.pass(20);
    assert_eq!((node.world.pool.orders.len(), node.view(job).retiring), (1, true));
    let ticket = node.pardon(job);
    node.advance();
    assert!(
        matches!(&node.world.answers[&ticket], Ok(Answer::Done(text)) if text.contains("has begun its retirement"))
    );
    assert_eq!((node.world.pool.orders.len(), node.view(job).eviction), (0, None));
}

#[test]
fn a_units_job_gets_its_grace_before_slotguard_kills_it() {
    let mut node = node("eviction.grace = '5s'");
    node.world.kernel.kills_take = Duration::from_secs(60);
    let job = node.submit(Program::Computes, 1, None);
    node.pass(3);
    node.evict(job, false);
    let signals =
        |node: &Simulation| [Control::Terminate, Control::Kill].map(|it| node.cgroup(job).written.contains_key(&it));
    node.pass(4);
    assert_eq!(signals(&node), [true, false]);
    node.pass(3);
    assert_eq!(signals(&node), [true, true]);
}

#[test]
fn the_job_of_a_run_gets_its_orders_with_its_next_report_and_is_dropped_when_it_falls_silent() {
    let mut node = node("");
    let identity = Identity { global_id: Some("run-1#1".into()), source: Source::Run, ..Identity::default() };
    let report = |state| Order::Report {
        job: JobView { identity: identity.clone(), state, ..JobView::default() }.into(),
        checks: Vec::new(),
    };
    let pardon = Order::Pardon { job: identity.clone(), by: "root".into() };
    assert_eq!(ask(&mut node, report(JobState::Running)), Ok(Answer::Orders(Vec::new())));
    assert_eq!(node.world.snapshot.jobs.len(), 1);
    assert!(ask(&mut node, pardon.clone()).is_ok());
    assert_eq!(ask(&mut node, report(JobState::Running)), Ok(Answer::Orders(vec![pardon.clone()])));
    node.pass(4);
    assert_eq!(node.world.snapshot.jobs.len(), 1);
    node.pass(3);
    assert_eq!(node.world.snapshot.jobs.len(), 0);
    assert!(ask(&mut node, report(JobState::Ended)).is_ok() && ask(&mut node, pardon).is_err());
}

#[test]
fn each_order_of_an_admins_is_journalled_and_none_softens_an_earlier_one() {
    let mut node = node("rules.hung.after = '8s'");
    node.world.pool.retirement = Some(Duration::from_secs(3600));
    let job = start(&mut node, Program::Sleeps, 1, 0);
    node.pass(12);
    node.run(job).was_ordered_out = true;
    let identity = node.run(job).spec.identity.clone();
    for action in [Action::Requeue, Action::Hold, Action::Requeue] {
        let order = Order::Evict {
            job: identity.clone(),
            by: "root".into(),
            reason: "test".into(),
            action,
            at_once: false,
            is_remote: false,
        };
        assert!(ask(&mut node, order).is_ok());
    }
    let verdicts =
        |entries: Vec<&Entry>| entries.iter().map(|entry| entry.verdict.as_ref().unwrap().action).collect::<Vec<_>>();
    assert_eq!(
        verdicts(node.entries(job, Event::Verdict)),
        [Action::Report, Action::Requeue, Action::Hold, Action::Hold]
    );
    assert_eq!((node.view(job).verdicts.len(), node.view(job).eviction), (2, Some(Action::Hold)));
}
