//! Lays a report out as one web page, which loads nothing and runs no script. maud escapes all text.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    document::{Bar, Block, Histogram, Section},
    tracks,
};
use crate::{
    model::{Timeline, printable},
    units::time_in_words,
};

pub fn page(title: &str, sections: &[Section]) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (printable(title)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (printable(title)) }
                @for Section { title, blocks } in sections {
                    section {
                        @if let Some(title) = title { h2 { (title) } }
                        @for part in blocks { (block(part)) }
                    }
                }
            }
        }
    };
    page.into_string() + "\n"
}

fn block(block: &Block) -> Markup {
    html! {
        @match block {
            Block::Paragraph(text) | Block::Note(text) => p { (printable(text)) },
            Block::Table(rows) => table {
                tr { @for cell in &rows[0] { th { (cell) } } }
                @for row in &rows[1..] { tr { @for cell in row { td { (printable(cell)) } } } }
            },
            Block::Bars(bars) => @for Bar { kind, label, share } in bars {
                figure class=(kind) {
                    figcaption { span { (printable(label)) } span { (format!("{:.0}%", 100.0 * share)) } }
                    svg.bar viewBox="0 0 1 1" preserveAspectRatio="none" aria-hidden="true" {
                        rect width=(format!("{share:.3}")) height="1" {}
                    }
                }
            },
            Block::Numbered(items) => ol { @for item in items { li { (printable(item)) } } },
            Block::Lines(lines) => pre { (lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")) },
            Block::Timeline { timeline, seconds } => (plots(timeline, *seconds)),
            Block::Histograms(histograms) => @for Histogram { label, most, counts } in histograms {
                @let top = counts.iter().copied().max().unwrap_or(0).max(1);
                // A single outlier must stay visible among thousands.
                @let height = |count: u32| if count == 0 { 0.0 } else { (count as f32 / top as f32).max(0.06) };
                (columns(label, &format!("up to {top} in a bar"), counts.iter().map(|&count| Some(height(count)))))
                (axis(most))
            },
        }
    }
}

/// Each height is a share of the plot's, and an unknown one leaves a gap.
fn columns(label: &str, scale: &str, heights: impl ExactSizeIterator<Item = Option<f32>>) -> Markup {
    html! {
        figure {
            figcaption { span { (label) } span { (scale) } }
            svg viewBox={ "0 0 " (heights.len()) " 1" } preserveAspectRatio="none" shape-rendering="crispEdges" role="img" aria-label=(label) {
                @for (position, height) in heights.enumerate() {
                    @let drawn = height.unwrap_or(1.0);
                    rect.gap[height.is_none()] x=(position) y=(format!("{:.3}", 1.0 - drawn)) width="1" height=(format!("{drawn:.3}")) {}
                }
            }
        }
    }
}

fn axis(end: &str) -> Markup {
    html! { div.axis { span { "0" } span { (end) } } }
}

fn plots(timeline: &Timeline, seconds: f64) -> Markup {
    let has_waits = tracks::legend(timeline).next().is_some();
    html! {
        @for (track, values, top) in tracks::drawn(timeline) {
            @let scale = format!("up to {}", tracks::value(track, top));
            (columns(tracks::label(track), &scale, values.iter().map(|value| value.map(|value| value / top))))
        }
        @if has_waits {
            figure {
                figcaption { span { "Waiting" } }
                svg.strip viewBox={ "0 0 " (timeline.steps()) " 1" } preserveAspectRatio="none" shape-rendering="crispEdges" role="img" aria-label="Waiting" {
                    @for (position, cause) in timeline.waiting.iter().enumerate() {
                        @if let Some(cause) = cause { rect class=(cause.name()) x=(position) width="1" height="1" {} }
                    }
                }
            }
        }
        (axis(&time_in_words(seconds)))
        @if has_waits {
            p.legend { @for (cause, words) in tracks::legend(timeline) { span class=(cause.name()) { (words) } " " } }
        }
    }
}
