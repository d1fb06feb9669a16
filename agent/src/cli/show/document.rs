//! A report as parts, which a terminal and a web page each lay out in their own way. No text in it has been escaped.

use crate::model::Timeline;

pub struct Section {
    pub title: Option<String>,
    pub blocks: Vec<Block>,
}

pub enum Block {
    Paragraph(String),
    /// A paragraph that is one of a list.
    Note(String),
    /// The first row is the header.
    Table(Vec<Vec<String>>),
    Bars(Vec<Bar>),
    Numbered(Vec<String>),
    /// Lines that are kept as they are, so that they can be copied.
    Lines(Vec<String>),
    Timeline {
        timeline: Box<Timeline>,
        seconds: f64,
    },
    /// Only a web page draws these.
    Histograms(Vec<Histogram>),
}

/// A share of the whole. `kind` is the name of what it was spent on.
pub struct Bar {
    pub kind: String,
    pub label: String,
    pub share: f64,
}

/// How many jobs lie in each equal part of the range from zero to `most`.
pub struct Histogram {
    pub label: &'static str,
    pub most: String,
    pub counts: Vec<u32>,
}

impl Block {
    fn is_empty(&self) -> bool {
        match self {
            Self::Paragraph(text) | Self::Note(text) => text.is_empty(),
            Self::Table(rows) => rows.len() <= 1,
            Self::Bars(bars) => bars.is_empty(),
            Self::Numbered(items) | Self::Lines(items) => items.is_empty(),
            Self::Histograms(histograms) => histograms.is_empty(),
            Self::Timeline { .. } => false,
        }
    }

    pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self::Table([header.map(String::from)].into_iter().chain(rows).map(Vec::from).collect())
    }
}

impl Section {
    /// `None` if it has nothing to say.
    pub fn of(blocks: impl IntoIterator<Item = Block>) -> Option<Self> {
        let blocks: Vec<_> = blocks.into_iter().filter(|block| !block.is_empty()).collect();
        (!blocks.is_empty()).then_some(Self { title: None, blocks })
    }

    pub fn titled(title: impl Into<String>, blocks: impl IntoIterator<Item = Block>) -> Option<Self> {
        Some(Self { title: Some(title.into()), ..Self::of(blocks)? })
    }
}
