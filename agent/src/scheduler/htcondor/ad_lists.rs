//! Reads the lists of job ads that HTCondor prints or keeps, one job at a time.

use std::{
    borrow::Cow,
    cell::Cell,
    fmt,
    io::{self, BufRead, BufReader, Read},
};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{
    Deserialize,
    de::{Deserializer, IgnoredAny, MapAccess, Visitor},
};

use super::{ad::Ad, job_ads};
use crate::model::JobView;

const MAX_AD_BYTES: usize = 16 << 20;
const FORMS: &str = "it is neither a history file nor what `condor_history` prints with -json, -jsonl or -long";

/// Several lists of one form may follow each other, as from several access points.
pub fn each_job(input: impl Read, mut visit: impl FnMut(JobView)) -> Result<()> {
    // A name in an ad is whatever bytes its owner gave it.
    let text = DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(input);
    let progress = Progress::default();
    let mut reader = BufReader::with_capacity(1 << 16, Metered(text, &progress));
    let mut jobs = Jobs { visit: &mut visit, progress: &progress };
    let mut blank_lines = 0;
    let is_json = loop {
        let bytes = reader.fill_buf()?;
        match bytes.iter().find(|byte| !byte.is_ascii_whitespace()) {
            Some(first) => break b"[{".contains(first),
            None if bytes.is_empty() => return Ok(()),
            None => {
                let length = bytes.len();
                blank_lines += bytes.iter().filter(|&&byte| byte == b'\n').count();
                reader.consume(length);
            }
        }
    };
    if is_json { jobs.read_json(reader, blank_lines) } else { jobs.read_lines(reader, blank_lines) }
}

#[derive(Default)]
struct Progress {
    ads: Cell<u64>,
    bytes_since: Cell<usize>,
}

/// Keeps one endless ad from taking all memory.
struct Metered<'a, R>(R, &'a Progress);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.bytes_since.get() > MAX_AD_BYTES {
            return Err(io::Error::other("an ad is larger than 16 MiB"));
        }
        self.0.read(buffer).inspect(|bytes| self.1.bytes_since.update(|since| since + bytes))
    }
}

struct Jobs<'a> {
    visit: &'a mut dyn FnMut(JobView),
    progress: &'a Progress,
}

impl Jobs<'_> {
    /// Returns false if the ad is no job's. A list of epochs has ads about starts and transfers too, which are passed over.
    fn take(&mut self, ad: &Ad) -> bool {
        self.progress.bytes_since.set(0);
        if ad.text("EpochAdType").is_some_and(|kind| kind != "EPOCH") {
            return true;
        }
        let names_a_job = ["ClusterId", "GlobalJobId", "Owner"].iter().any(|name| ad.get(name).is_some());
        if !names_a_job || ad.text("MyType").is_some_and(|kind| !kind.eq_ignore_ascii_case("Job")) {
            return false;
        }
        (self.visit)(job_ads::view(ad));
        self.progress.ads.update(|ads| ads + 1);
        true
    }

    /// Each ad is parsed from memory, which is several times as fast as from a stream.
    fn read_json(&mut self, reader: impl Read, lines_before: usize) -> Result<()> {
        let mut window = Window { reader, bytes: Vec::new(), start: 0, lines_before };
        let mut is_in_a_list = false;
        loop {
            let whole = self.progress.ads.get();
            let rest = window.rest();
            let is_short = match rest.first() {
                None => true,
                Some(&byte)
                    if byte.is_ascii_whitespace()
                        || if is_in_a_list { b",]".contains(&byte) } else { byte == b'[' } =>
                {
                    is_in_a_list = byte == b'[' || (is_in_a_list && byte != b']');
                    window.start += 1;
                    false
                }
                Some(&byte) => {
                    ensure!(
                        byte == b'{',
                        "{FORMS}: a job's ad should begin at line {}, after {whole} ads",
                        window.line()
                    );
                    // Cut elsewhere, a number could pass for a wrong one.
                    let end = rest.iter().rposition(|&byte| byte == b'}').unwrap_or(0);
                    let mut ads = serde_json::Deserializer::from_slice(&rest[..=end]).into_iter();
                    match ads.next() {
                        Some(Ok(JsonAd(ad))) => {
                            let length = ads.byte_offset();
                            ensure!(self.take(&ad), "{FORMS}: the ad at line {} is no job's", window.line());
                            window.start += length;
                            false
                        }
                        Some(Err(error)) if !error.is_eof() => bail!(
                            "{FORMS}: in the ad that begins at line {}, after {whole} ads: {error}",
                            window.line()
                        ),
                        _ => true,
                    }
                }
            };
            if is_short && !window.read_more().with_context(|| format!("after {whole} ads"))? {
                let is_whole = window.rest().is_empty() && !is_in_a_list;
                ensure!(is_whole, "it is cut short after line {}, and {whole} whole ads", window.line());
                return Ok(());
            }
        }
    }

    /// A blank line ends each ad that a tool prints, and a line of stars each one in a history file.
    fn read_lines(&mut self, mut reader: impl BufRead, lines_before: usize) -> Result<()> {
        let (mut ad, mut line) = (Ad::default(), String::new());
        let (mut is_within_an_ad, mut is_a_history_file) = (false, false);
        for number in lines_before + 1.. {
            line.clear();
            let whole = self.progress.ads.get();
            let is_at_the_end = reader.read_line(&mut line).with_context(|| format!("after {whole} ads"))? == 0;
            let text = line.trim_ascii();
            let banner = text.strip_prefix("*** ");
            if banner.is_none() && !text.is_empty() {
                let is_a_heading = ["-- Schedd:", "-- Submitter:"].iter().any(|start| text.starts_with(start));
                ensure!(is_a_heading || ad.take_line(text, job_ads::is_read), "{FORMS}: line {number} is {text:.40?}");
                is_within_an_ad |= !is_a_heading;
                continue;
            }
            let is_cut_short = is_at_the_end && is_within_an_ad && is_a_history_file;
            ensure!(!is_cut_short, "it is cut short at line {number}, after {whole} whole ads");
            is_a_history_file = banner.is_some();
            // In a file of epochs, older versions give an ad's kind only in its banner.
            let kind = banner.and_then(|banner| banner.split(' ').next());
            let is_no_run =
                kind.is_some_and(|kind| kind != "EPOCH" && kind.bytes().all(|byte| byte.is_ascii_uppercase()));
            if std::mem::take(&mut is_within_an_ad) && !is_no_run {
                ensure!(self.take(&ad), "{FORMS}: the ad that ends at line {number} is no job's");
            }
            ad.0.clear();
            if is_at_the_end {
                break;
            }
        }
        Ok(())
    }
}

/// The part of the input that is in memory.
struct Window<R> {
    reader: R,
    bytes: Vec<u8>,
    /// What lies before has been read.
    start: usize,
    lines_before: usize,
}

impl<R: Read> Window<R> {
    fn rest(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    /// The number of the line on which the rest begins.
    fn line(&self) -> usize {
        self.lines_before + 1 + self.bytes[..self.start].iter().filter(|&&byte| byte == b'\n').count()
    }

    /// Returns false at the end of the input.
    fn read_more(&mut self) -> io::Result<bool> {
        self.lines_before = self.line() - 1;
        self.bytes.drain(..std::mem::take(&mut self.start));
        let wanted = self.bytes.len().max(1 << 18) as u64;
        Ok(self.reader.by_ref().take(wanted).read_to_end(&mut self.bytes)? > 0)
    }
}

/// An ad with only the attributes that are read.
struct JsonAd(Ad);

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for JsonAd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Ad::default()))
    }
}

impl<'de> Visitor<'de> for JsonAd {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a job's ad")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut attributes: A) -> Result<Self, A::Error> {
        while let Some(Name(name)) = attributes.next_key()? {
            if job_ads::is_read(&name) && self.0.get(&name).is_none() {
                self.0.0.push((name.into(), attributes.next_value()?));
            } else {
                attributes.next_value::<IgnoredAny>()?;
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const JSON: &str = r#"{"ClusterId": 8, "ProcId": 0, "Owner": "ada", "Cmd": "/home/ada/s\"m",
      "MemoryUsage": "\/Expr(ResidentSetSize / 1024)\/", "RemoteWallClockTime": 60.0, "ToE": {"How": ["x"]}}"#;
    const LONG: &str = "ClusterId = 8\nProcId = 0\nOwner = \"ada\"\nCmd = \"/home/ada/s\\\"m\"\n\
        MemoryUsage = ResidentSetSize / 1024\nRemoteWallClockTime = 60.0\nToE = [ How = \"x\" ]\n";

    fn jobs(bytes: impl AsRef<[u8]>) -> Result<Vec<JobView>> {
        let mut jobs = Vec::new();
        each_job(bytes.as_ref(), |job| jobs.push(job)).map(|()| jobs)
    }

    #[test]
    fn every_form_gives_the_same_jobs_however_it_was_saved() {
        let expected = jobs(format!("[{JSON},{JSON}]")).unwrap();
        assert_eq!((expected.len(), expected[0].program.as_deref()), (2, Some("s\"m")));
        let forms = [
            format!("[\n{JSON}\n]\n").repeat(2),
            format!("{JSON}\n").repeat(2),
            format!("\n\n-- Schedd: ap : <10.0.0.1:9618?...\n{LONG}\n{LONG}"),
            format!("{LONG}*** Offset = 0 ClusterId = 8\n").repeat(2),
            format!("{LONG}*** EPOCH ClusterId=8\nClusterId = 8\n*** INPUT ClusterId=8\n").repeat(2),
        ];
        for text in forms {
            let utf_16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            let latin_1 = text.replace("\"x\"", "\"#\"");
            let latin_1 = latin_1.bytes().map(|byte| if byte == b'#' { 0xed } else { byte }).collect();
            for bytes in [utf_16, latin_1, text.replace('\n', "\r\n").into(), text.trim_end().into()] {
                assert_eq!(jobs(bytes).unwrap(), expected, "{text}");
            }
        }
        assert_eq!([jobs("").unwrap(), jobs(" \n[]").unwrap()], [[], []]);
    }

    #[test]
    fn an_error_says_where() {
        let list = format!("[{JSON},\n{JSON}]");
        for (text, part) in [
            (&list[..list.len() - 40], "cut short after line 3, and 1 whole ads"),
            (&format!("{LONG}*** Offset = 0\nClusterId = 9\n"), "cut short at line 10, after 1 whole ads"),
            ("\n ID  OWNER  SUBMITTED\n", "line 2 is \"ID  OWNER"),
            (&format!("{LONG}\n-- Failed to fetch ads"), "line 9 is"),
            ("MyType = \"Machine\"\nOwner = \"ada\"\n\n", "the ad that ends at line 3 is no job's"),
            (r#"{"jobs": []}"#, "the ad at line 1 is no job's"),
            (r#"[{"MyType": "Machine", "GlobalJobId": "g"}]"#, "the ad at line 1 is no job's"),
            (&format!("{list}\n-- Failed"), "after 2 ads"),
            ("[1]", "a job's ad should begin at line 1"),
            (&format!("{}{{1}}", format!("{JSON}\n").repeat(5000)), "the ad that begins at line 10001, after 5000 ads"),
        ] {
            let error = jobs(text).unwrap_err().to_string();
            assert!(error.contains(part), "{error}");
        }
        for start in [&br#"[{"Cmd": ""#[..], b"Cmd = "] {
            let error = each_job(start.chain(io::repeat(b'a')), drop).unwrap_err();
            assert!(format!("{error:#}").contains("larger than 16 MiB"));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_list_cut_anywhere_is_an_error(cut in 1..JSON.len() + 2) {
            let list = format!("[{JSON}]");
            prop_assert!(jobs(&list[..cut]).is_err());
        }
    }
}
