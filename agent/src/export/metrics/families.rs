//! Collects series in any order, and writes them family by family.

use std::collections::BTreeMap;

use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

use super::help::HELP;

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
pub struct Families {
    added: BTreeMap<&'static str, Vec<Metric>>,
    /// Each family's pieces, in the order of `HELP`.
    encoded: BTreeMap<usize, Vec<String>>,
}

impl Families {
    pub fn encode_added(&mut self) {
        for (position, &(name, help)) in HELP.iter().enumerate() {
            let Some(series) = self.added.remove(name) else { continue };
            let mut family = MetricFamily::default();
            family.set_metric(series);
            family.set_name(format!("slotguard_{name}"));
            family.set_help(help.into());
            family.set_field_type(if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE });
            let text = TextEncoder::new().encode_to_string(&[family]).expect("the family has a name and a series");
            let pieces = self.encoded.entry(position).or_default();
            // Only its first piece keeps the lines of help and type.
            let lines_to_skip = if pieces.is_empty() { 0 } else { 2 };
            pieces.extend(text.splitn(lines_to_skip + 1, '\n').last().map(String::from));
        }
        debug_assert!(self.added.is_empty(), "no help for {:?}", self.added.keys());
    }

    pub fn add(&mut self, name: &'static str, labels: Labels, value: Option<f64>) {
        let Some(value) = value else { return };
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(pair).collect());
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        self.added.entry(name).or_default().push(metric);
    }

    pub fn into_text(mut self) -> String {
        self.encode_added();
        self.encoded.into_values().flatten().collect::<Vec<_>>().concat()
    }
}
