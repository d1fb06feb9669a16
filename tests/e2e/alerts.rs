//! The alert rules, under the guest's `promtool`.

use slotguard_dashboards::{RULE_TESTS, RULES};
use slotguard_tests::shell::sh;

#[test]
fn each_alert_fires_when_it_should_and_only_then() {
    std::fs::write("/tmp/rules.yml", RULES).unwrap();
    std::fs::write("/tmp/rules.test.yml", RULE_TESTS).unwrap();
    assert!(sh("promtool test rules /tmp/rules.test.yml 2>&1 | cat").trim_end().ends_with("SUCCESS"));
}
