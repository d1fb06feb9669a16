//! An effect that counts only once its result has come back, and is tried until it succeeds.

use std::time::Duration;

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Tracked<T> {
    wanted: T,
    /// The value that is in force. `None` while that is unknown, as after a failure.
    applied: Option<T>,
    applied_at: Duration,
    /// When to send the wanted value. `None` if nothing needs sending.
    due_at: Option<Duration>,
    sent: Option<(T, Duration)>,
    failure: Option<String>,
    pause: Duration,
    /// The next success may be of a try that came too early, so one more try must follow it.
    is_needed_again: bool,
}

impl<T: Clone + PartialEq> Tracked<T> {
    pub fn new(wanted: T) -> Self {
        let (applied_at, due_at) = (Duration::ZERO, Some(Duration::ZERO));
        let (pause, is_needed_again) = (FIRST_PAUSE, false);
        Self { wanted, applied: None, applied_at, due_at, sent: None, failure: None, pause, is_needed_again }
    }

    pub fn wanted(&self) -> &T {
        &self.wanted
    }

    pub fn applied(&self) -> Option<&T> {
        self.applied.as_ref()
    }

    /// The value that has been sent and has no result yet. It may have taken effect already.
    pub fn outstanding(&self) -> Option<&T> {
        self.sent.as_ref().map(|(value, _)| value)
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Since when the wanted value has been in force.
    pub fn in_force_since(&self) -> Option<Duration> {
        (self.sent.is_none() && self.due_at.is_none()).then_some(self.applied_at)
    }

    /// Whether a result is awaited, or a first try is due.
    pub fn is_under_way(&self) -> bool {
        self.failure.is_none() && self.in_force_since().is_none()
    }

    pub fn want(&mut self, wanted: T) {
        if self.wanted != wanted {
            self.wanted = wanted;
            self.due_at = Some(Duration::ZERO);
            self.pause = FIRST_PAUSE;
        }
    }

    /// Sends the value again after a pause, since someone has undone it or it must go on.
    pub fn repeat(&mut self) {
        if self.in_force_since().is_some() {
            self.due_at = Some(self.applied_at + FIRST_PAUSE);
        }
    }

    /// Sends the value again at once, since it must follow what has just happened, whatever has been sent before.
    pub fn renew(&mut self) {
        self.is_needed_again = self.sent.is_some() || self.failure.is_some();
        self.due_at = Some(Duration::ZERO);
    }

    /// Returns the value to send now. One try is outstanding at a time, until its result is overdue.
    pub fn take_due(&mut self, now: Duration) -> Option<T> {
        if let Some((value, _)) = self.sent.clone().filter(|(_, sent_at)| now >= *sent_at + ANSWER_WITHIN) {
            self.finish(value, Err(format!("no answer in {ANSWER_WITHIN:?}")), now);
        }
        if self.sent.is_some() {
            return None;
        }
        self.due_at.take_if(|due_at| *due_at <= now)?;
        Some(self.sent.insert((self.wanted.clone(), now)).0.clone())
    }

    pub fn finish(&mut self, value: T, result: Result<(), String>, now: Duration) {
        self.sent.take_if(|(sent, _)| *sent == value);
        let is_wanted = value == self.wanted;
        self.due_at = match &result {
            _ if !is_wanted => Some(Duration::ZERO),
            Ok(()) => std::mem::take(&mut self.is_needed_again).then_some(Duration::ZERO),
            Err(_) => Some(now + self.pause),
        };
        self.pause = if result.is_ok() { FIRST_PAUSE } else { (self.pause * 2).min(LONGEST_PAUSE) };
        self.applied = result.is_ok().then_some(value);
        self.applied_at = now;
        self.failure = result.err();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_shown_and_tried_again_ever_less_often() {
        let mut tracked = Tracked::new('a');
        let mut is_tried = |second: &u64| {
            let now = Duration::from_secs(*second);
            tracked.take_due(now).inspect(|&value| tracked.finish(value, Err("full".into()), now)).is_some()
        };
        assert_eq!((0..100).filter(&mut is_tried).collect::<Vec<_>>(), [0, 1, 3, 7, 15, 31, 61, 91]);
        assert_eq!((tracked.applied(), tracked.failure()), (None, Some("full")));
    }

    #[test]
    fn a_late_result_does_not_pass_for_that_of_a_later_write() {
        let (mut tracked, at) = (Tracked::new('a'), Duration::from_secs);
        tracked.take_due(at(0));
        tracked.want('b');
        assert_eq!([9, 10].map(|second| tracked.take_due(at(second))), [None, Some('b')]);
        tracked.want('a');
        tracked.finish('a', Ok(()), at(11));
        assert_eq!((tracked.in_force_since(), tracked.take_due(at(20))), (None, Some('a')));
    }

    #[test]
    fn a_value_is_under_way_until_its_result_and_is_sent_once_more_if_renewed_too_late_for_a_try() {
        let (mut tracked, at) = (Tracked::new('a'), Duration::from_secs);
        assert!(tracked.is_under_way() && tracked.outstanding().is_none());
        assert_eq!((tracked.take_due(at(1)), tracked.outstanding()), (Some('a'), Some(&'a')));
        tracked.finish('a', Ok(()), at(2));
        assert_eq!(
            (tracked.is_under_way(), tracked.in_force_since(), tracked.applied()),
            (false, Some(at(2)), Some(&'a'))
        );

        let mut successes_after_a_renewal = |earlier_result: Option<Result<(), String>>| {
            tracked.renew();
            tracked.take_due(at(3));
            earlier_result.into_iter().for_each(|result| tracked.finish('a', result, at(3)));
            tracked.renew();
            let mut succeed = || {
                tracked.take_due(at(3)).or(tracked.outstanding().copied())?;
                tracked.finish('a', Ok(()), at(3));
                Some(())
            };
            std::iter::from_fn(&mut succeed).take(9).count()
        };
        assert_eq!([Some(Ok(())), None, Some(Err("busy".into()))].map(&mut successes_after_a_renewal), [1, 2, 2]);
    }

    #[test]
    fn a_repeat_comes_a_second_after_the_last_success_and_a_stale_result_calls_for_a_write_at_once() {
        let (mut tracked, at) = (Tracked::new('a'), Duration::from_secs);
        tracked.take_due(at(5));
        tracked.finish('a', Ok(()), at(5));
        tracked.repeat();
        assert_eq!([5, 6].map(|second| tracked.take_due(at(second))), [None, Some('a')]);
        tracked.want('b');
        tracked.finish('a', Ok(()), at(6));
        assert_eq!(tracked.take_due(at(6)), Some('b'));
    }
}
