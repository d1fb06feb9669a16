//! Sizes and times as people write them.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error};
use toml::Value;

/// `2G` is binary, as in HTCondor, systemd and the kernel. `2GB` is decimal, and a bare number is bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let trimmed = text.trim();
    let binary = if trimmed.ends_with(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T', 'p', 'P']) { "iB" } else { "" };
    format!("{trimmed}{binary}")
        .parse::<ByteSize>()
        .map(|size| size.as_u64())
        .map_err(|_| format!("{text:?} is not a size; write it like 512MiB or 2G"))
}

/// A size as a sentence would have it: `4 GiB`, `1.5 GiB`, `203 MiB`.
pub fn round_size(bytes: u64) -> String {
    let (fine, coarse) = (ByteSize(bytes).to_string(), format!("{:.0}", ByteSize(bytes).display()));
    if fine.find('.') == Some(1) && !fine.contains(".0") { fine } else { coarse }
}

/// To the second, or from an hour on to the minute.
pub fn time_in_words(seconds: f64) -> String {
    let seconds = seconds.min(1e10) as u64;
    humantime::format_duration(Duration::from_secs(if seconds < 3600 { seconds } else { seconds / 60 * 60 }))
        .to_string()
}

pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => parse_size(&text).map_err(Error::custom),
        other => Err(Error::custom(format!("{other} needs a unit and quotes, like \"512MiB\""))),
    }
}

pub fn some_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    size(deserializer).map(Some)
}

/// A share from 0% to 100%, as a fraction.
pub fn percentage<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let number = value.as_str().and_then(|text| text.trim().strip_suffix('%')?.trim().parse::<f64>().ok());
    let share = number.filter(|number| (0.0..=100.0).contains(number)).map(|number| number / 100.0);
    share.ok_or_else(|| Error::custom(format!("{value} is not a share from \"0%\" to \"100%\", with its quotes")))
}

pub fn positive_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    Some(size(deserializer)?).filter(|&bytes| bytes > 0).ok_or_else(|| Error::custom("must be more than 0"))
}

/// A size in each second, with or without `/s`.
pub fn rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let value = match Value::deserialize(deserializer)? {
        Value::String(text) => Value::String(text.trim().trim_end_matches("/s").into()),
        other => other,
    };
    size(value).map_err(|error| Error::custom(error.message()))
}

pub fn bandwidth<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match rate(deserializer)? {
        ..4096 => Err(Error::custom("less than 4KiB/s is too slow to work with")),
        bytes => Ok(bytes),
    }
}

pub fn some_bandwidth<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    bandwidth(deserializer).map(Some)
}

pub fn interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    time_within(1, 1, deserializer)
}

/// How long a rule's condition must hold.
pub fn period<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    time_within(1, 365, deserializer)
}

/// A time that may be zero.
pub fn delay<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    time_within(0, 365, deserializer)
}

fn time_within<'de, D: Deserializer<'de>>(seconds: u64, days: u64, deserializer: D) -> Result<Duration, D::Error> {
    let text = match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        other => return Err(Error::custom(format!("{other} needs a unit and quotes, like \"90s\""))),
    };
    match parse_time(&text).map_err(Error::custom)? {
        time if (seconds..=days * 86_400).contains(&time.as_secs()) => Ok(time),
        _ => Err(Error::custom(format!("{text:?} is not between {seconds}s and {days}d"))),
    }
}

/// `M` alone is refused: it means months to the parser, and minutes to most who type it.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let time =
        humantime::parse_duration(text).map_err(|error| format!("{text:?} is not a time like \"90s\": {error}"))?;
    if text.split(|character: char| !character.is_alphabetic()).any(|unit| unit == "M") {
        let [minutes, months] = ["m", " months"].map(|unit| text.replace(" M", "M").replace('M', unit));
        return Err(format!("{text:?} is ambiguous: write {minutes:?} or {months:?}"));
    }
    Ok(time)
}

/// Keeps a figure short in an ad or in the journal.
pub fn to_a_hundredth(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_size_means_the_same_however_it_is_typed(count in 1_u64..9999, unit in " ?[gG]([iI][bB])?") {
            prop_assert_eq!(parse_size(&format!("{count}{unit}")), Ok(count << 30));
        }

        #[test]
        fn any_text_is_a_size_or_is_named_in_the_error(text in "[0-9eE.+ -]{0,24}[a-zA-Z]{0,3}") {
            if let Err(error) = parse_size(&text) {
                prop_assert!(error.contains(text.trim()), "{error}");
            }
        }
    }

    #[test]
    fn a_capital_m_is_neither_minutes_nor_months() {
        for text in ["10M", "10 M"] {
            assert!(parse_time(text).unwrap_err().ends_with(r#"write "10m" or "10 months""#), "{text}");
        }
        assert!(parse_time("1h30M").unwrap_err().contains(r#""1h30m""#));
        assert_eq!(["10m", "10 months"].map(|text| parse_time(text).unwrap().as_secs() / 600), [1, 43_833]);
    }

    #[test]
    fn sizes_mean_what_an_htcondor_admin_expects() {
        for (text, bytes) in [
            ("2g", 2 << 30),
            ("2G", 2 << 30),
            ("2 GiB", 2 << 30),
            (" 2 g ", 2 << 30),
            ("1.5K", 1536),
            ("2GB", 2_000_000_000),
            ("4096", 4096),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for bad in ["", "G", "-1G", "2 gigs", "1,5G"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}
