//! One line for each event on standard error. Under journald it starts with the priority and has no time.

use std::{fmt, time::SystemTime};

use tracing::{Event, Level, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

use crate::model::printable;

enum Style {
    Journal,
    Timed,
    Command,
}

pub fn start(is_daemon: bool) {
    let (style, level) = match (is_daemon, std::env::var_os("JOURNAL_STREAM")) {
        (true, Some(_)) => (Style::Journal, LevelFilter::INFO),
        (true, None) => (Style::Timed, LevelFilter::INFO),
        (false, _) => (Style::Command, LevelFilter::WARN),
    };
    let level = std::env::var("SLOTGUARD_LOG").ok().and_then(|name| name.parse().ok()).unwrap_or(level);
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).event_format(style).init();
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Style {
    fn format_event(&self, context: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> fmt::Result {
        let level = *event.metadata().level();
        let priority =
            [(Level::ERROR, 3), (Level::WARN, 4), (Level::INFO, 6)].into_iter().find(|(known, _)| *known == level);
        match self {
            Self::Journal => write!(writer, "<{}>", priority.map_or(7, |(_, priority)| priority))?,
            Self::Timed => write!(writer, "{} {level} ", humantime::format_rfc3339_millis(SystemTime::now()))?,
            Self::Command => write!(writer, "slotguard: ")?,
        }
        let mut line = String::new();
        context.format_fields(Writer::new(&mut line), event)?;
        writeln!(writer, "{}", printable(&line))
    }
}
