//! Lays a report out for a terminal of 80 columns.

use super::{
    document::{Bar, Block, Section},
    prose::{page, paragraph, submit_lines},
    table, tracks,
};
use crate::{
    model::{Cause, MOST_STEPS, Timeline, printable},
    units::time_in_words,
};

const LONGEST_BAR: f64 = 30.0;
/// The labels of bars are padded to the longest, within these widths.
const LABEL_WIDTHS: [usize; 2] = [32, 39];
const HEIGHTS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn text(sections: &[Section]) -> String {
    let section = |Section { title, blocks }: &Section| {
        title.iter().map(|title| format!("{title}\n")).chain(blocks.iter().map(block)).collect()
    };
    page(sections.iter().map(section))
}

fn block(block: &Block) -> String {
    match block {
        Block::Paragraph(text) => paragraph(text, "", ""),
        Block::Note(text) => paragraph(text, "", "  "),
        Block::Table(rows) => table::of_rows(rows.iter()),
        Block::Bars(bars) => {
            let longest = bars.iter().map(|bar| bar.label.chars().count()).max().unwrap_or(0);
            bars.iter().map(|it| bar(it, longest.clamp(LABEL_WIDTHS[0], LABEL_WIDTHS[1]))).collect()
        }
        Block::Numbered(items) => {
            items.iter().zip(1..).map(|(item, number)| paragraph(item, &format!("  {number}. "), "     ")).collect()
        }
        Block::Lines(lines) => submit_lines(lines),
        Block::Timeline { timeline, seconds } => plots(timeline, *seconds),
        Block::Histograms(_) => String::new(),
    }
}

fn bar(Bar { label, share, .. }: &Bar, width: usize) -> String {
    let bar = "#".repeat((share * LONGEST_BAR).round() as usize);
    format!("  {:3.0}%  {:width$}  {bar}", 100.0 * share, printable(label)).trim_end().to_owned() + "\n"
}

/// `share` is of the full height.
pub fn height(share: f64) -> char {
    HEIGHTS[(share * 7.0).round().clamp(0.0, 7.0) as usize]
}

/// A line for each track, with the value at its top. A blank is unknown.
fn plots(timeline: &Timeline, seconds: f64) -> String {
    let columns = (MOST_STEPS / timeline.steps().max(1)).max(1);
    let line = |label: &str, top: &str, marks: &mut dyn Iterator<Item = char>| {
        let marks: String = marks.flat_map(|mark| std::iter::repeat_n(mark, columns)).collect();
        format!("{label:8}{top:>10} {marks}").trim_end().to_owned() + "\n"
    };
    let plot = |(track, values, top): (_, &[Option<f32>], f32)| {
        let mut marks = values.iter().map(|value| value.map_or(' ', |value| height((value / top).into())));
        line(tracks::label(track), &tracks::value(track, top), &mut marks)
    };
    let mut text: String = tracks::drawn(timeline).map(plot).collect();
    let legend: Vec<_> = tracks::legend(timeline).map(|(cause, words)| format!("{} {words}", cause.letter())).collect();
    if !legend.is_empty() {
        text += &line("Waiting", "", &mut timeline.waiting.iter().map(|cause| cause.map_or('.', Cause::letter)));
    }
    text += &format!(
        "{:19}0{:>width$}\n",
        "",
        time_in_words(seconds),
        width = (columns * timeline.steps()).saturating_sub(1)
    );
    let indent = " ".repeat(19);
    text.extend((!legend.is_empty()).then(|| paragraph(&legend.join(", "), &indent, &indent)));
    text
}
