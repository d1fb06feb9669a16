//! The screen of `slotguard top`.

use std::collections::{BTreeMap, VecDeque};

use bytesize::ByteSize;
use ratatui::{
    Frame,
    layout::{Constraint, Layout},
    style::{Color, Style},
    text::{Line, Span},
    widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap},
};

use super::{cpu_map::mark, table, terminal};
use crate::model::{Cause, JobView, NodeView, printable};

const COLUMNS: [(&str, u16); 14] = [
    ("JOB", 9),
    ("OWNER", 7),
    ("CPU", 5),
    ("MEM", 6),
    ("TASKS", 5),
    ("FORK/s", 6),
    ("IO/s", 6),
    ("OPS/s", 6),
    ("NET/s", 6),
    ("DISK", 6),
    ("GPU", 4),
    ("LOCAL", 5),
    ("WAITS", 9),
    ("VERDICT", 12),
];
/// What a terminal that is too narrow for all goes without, in turn. The first is the sparkline.
const SPARED: [&str; 6] = ["", "GPU", "LOCAL", "FORK/s", "NET/s", "TASKS"];
const SPARKLINE: usize = 8;
const COLOURS: [Color; 6] =
    [Color::Cyan, Color::Green, Color::Yellow, Color::Magenta, Color::LightBlue, Color::LightGreen];

/// What the screen remembers of a job.
#[derive(Default)]
struct Trend {
    mark: usize,
    /// CPU seconds, forks, file bytes, operations and network bytes, and when they were seen.
    totals: [Option<(f64, f64)>; 5],
    rates: [Option<f64>; 5],
    cpu: VecDeque<f64>,
}

#[derive(Default)]
pub struct Screen {
    pub has_colour: bool,
    pub node: NodeView,
    pub trouble: Option<String>,
    pub detail: String,
    pub is_detail_full: bool,
    jobs: Vec<JobView>,
    trends: BTreeMap<Option<String>, Trend>,
    sorted_by: usize,
    is_reversed: bool,
    selected: Option<String>,
    rows: TableState,
}

fn cause_now(job: &JobView) -> Option<Cause> {
    job.idle.as_ref()?.now
}

impl Trend {
    /// A full node reads each job only now and then, so a total that stands still for a while is no rate of 0 yet.
    fn observe(&mut self, job: &JobView, now: f64, patience: f64) {
        let sample = &job.sample;
        let bytes = sample.io.read_bytes.zip(sample.io.write_bytes).map(|(read, written)| (read + written) as f64);
        let [forks, operations, network] = [sample.forks.processes, sample.operations(), sample.network.bytes()]
            .map(|count| count.map(|count| count as f64));
        for (index, total) in [sample.cpu_seconds, forks, bytes, operations, network].into_iter().enumerate() {
            match (self.totals[index], total) {
                (Some((old, then)), Some(total)) if total == old && now - then < patience => continue,
                (Some((old, then)), Some(total)) => self.rates[index] = Some((total - old).max(0.0) / (now - then)),
                _ => {}
            }
            self.totals[index] = total.map(|total| (total, now));
        }
        self.cpu.extend(self.rates[0].map(|cpus| cpus / f64::from(job.request.cpus.unwrap_or(1))));
        self.cpu.drain(..self.cpu.len().saturating_sub(SPARKLINE));
    }

    fn sparkline(&self) -> String {
        self.cpu.iter().map(|&share| terminal::height(share)).collect()
    }
}

impl Screen {
    pub fn new(has_colour: bool) -> Self {
        Self { has_colour, sorted_by: COLUMNS.len() - 1, ..Self::default() }
    }

    /// `now` is in seconds.
    pub fn update(&mut self, jobs: Vec<JobView>, now: f64) {
        self.trends.retain(|key, _| jobs.iter().any(|job| job.identity.global_id == *key));
        for job in &jobs {
            if !self.trends.contains_key(&job.identity.global_id) {
                let mark = (0..).find(|mark| self.trends.values().all(|trend| trend.mark != *mark)).unwrap_or(0);
                self.trends.insert(job.identity.global_id.clone(), Trend { mark, ..Trend::default() });
            }
            let patience = self.node.reading_interval_seconds + 1.5;
            self.trends.entry(job.identity.global_id.clone()).and_modify(|trend| trend.observe(job, now, patience));
        }
        self.jobs = jobs;
        self.sort(0);
    }

    pub fn reverse(&mut self) {
        self.is_reversed ^= true;
        self.sort(0);
    }

    /// Moves the sort by that many columns.
    pub fn sort(&mut self, step: isize) {
        self.sorted_by = (self.sorted_by as isize + step).rem_euclid(COLUMNS.len() as isize) as usize;
        let mut jobs = std::mem::take(&mut self.jobs);
        let text = |job: &JobView| {
            (
                job.identity.owner.clone().filter(|_| self.sorted_by == 1),
                job.identity.id.as_ref().map(String::len),
                job.identity.id.clone(),
            )
        };
        let number =
            |job: &JobView| self.numbers(job).get(self.sorted_by.wrapping_sub(2)).copied().flatten().unwrap_or(-1.0);
        jobs.sort_by(|a, b| number(b).total_cmp(&number(a)).then_with(|| text(a).cmp(&text(b))));
        if self.is_reversed {
            jobs.reverse();
        }
        self.jobs = jobs;
    }

    pub fn select(&mut self, step: isize) {
        let index = self.position().saturating_add_signed(step).min(self.jobs.len().saturating_sub(1));
        self.selected = self.jobs.get(index).and_then(|job| job.identity.global_id.clone());
    }

    pub fn selected(&self) -> Option<&JobView> {
        self.jobs.get(self.position())
    }

    fn position(&self) -> usize {
        self.jobs.iter().position(|job| job.identity.global_id == self.selected).unwrap_or(0)
    }

    /// The columns from CPU on.
    fn numbers(&self, job: &JobView) -> [Option<f64>; 12] {
        let ([cpu, forks, io, operations, network], sample) = (self.trends[&job.identity.global_id].rates, &job.sample);
        let counts = [sample.memory.used_bytes, sample.forks.live, sample.disk.bytes];
        let [memory, tasks, disk] = counts.map(|count| count.map(|count| count as f64));
        [
            cpu,
            memory,
            tasks,
            forks,
            io,
            operations,
            network,
            disk,
            sample.gpu.and_then(|gpu| gpu.utilization),
            sample.numa.locality,
            cause_now(job).map(|cause| cause as u8 as f64),
            job.verdict.as_ref().map(|verdict| verdict.action as u8 as f64),
        ]
    }

    fn tinted(&self, colour: Color) -> Style {
        if self.has_colour { Style::new().fg(colour) } else { Style::new() }
    }

    fn mark_of(&self, job: &JobView) -> Span<'static> {
        let index = self.trends[&job.identity.global_id].mark;
        Span::styled(mark(index).to_string(), self.tinted(COLOURS[index % COLOURS.len()]).bold())
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let area = frame.area();
        let mut head = vec![
            Line::from(format!("slotguard  {} mode  jobs: {}", self.node.mode.name(), self.jobs.len()))
                .style(Style::new().bold()),
        ];
        let notices = self.trouble.clone().map_or_else(|| table::notices(&self.node), |trouble| vec![trouble]);
        head.extend(notices.into_iter().map(|notice| Line::styled(notice, self.tinted(Color::Yellow))));
        head.extend(self.map(area.width.into()).into_iter().take(usize::from(area.height) / 4));
        let most_rows = if self.is_detail_full { 0 } else { (self.jobs.len() as u16 + 1).min(area.height * 2 / 5) };
        let heights = [
            Constraint::Length(head.len() as u16 + 1),
            Constraint::Length(most_rows),
            Constraint::Fill(1),
            Constraint::Length(1),
        ];
        let [top, middle, bottom, last] = Layout::vertical(heights).areas(area);
        frame.render_widget(Paragraph::new(head), top);
        self.rows.select(Some(self.position()));
        frame.render_stateful_widget(self.table(area.width), middle, &mut self.rows);
        let pane = Block::new().borders(Borders::TOP).title("explain ");
        frame.render_widget(Paragraph::new(&*self.detail).wrap(Wrap { trim: false }).block(pane), bottom);
        frame.render_widget(
            Line::styled("↑↓ job   ←→ sort   r reverse   Enter full explanation   q quit", Style::new().dim()),
            last,
        );
    }

    /// A character for each CPU: its owner's mark, or its borrower's underlined.
    fn map(&self, width: usize) -> Vec<Line<'static>> {
        let of_cpu = |cpu: &u32| {
            let borrower = self.jobs.iter().find(|job| job.borrowed_cpus.contains(cpu)).map(|job| self.mark_of(job));
            let owner = self.jobs.iter().find(|job| job.own_cpus.as_ref().is_some_and(|own| own.contains(cpu)));
            borrower
                .map(|mark| mark.patch_style(Style::new().underlined()))
                .or(owner.map(|job| self.mark_of(job)))
                .unwrap_or("·".into())
        };
        let mut lines: Vec<Line> = Vec::new();
        for domain in &self.node.domains {
            let cpus: Vec<Span> = domain.cpus.iter().map(of_cpu).collect();
            for part in cpus.chunks(width.saturating_sub(10).max(1)) {
                let spans = [&[format!("node {} ", domain.name()).into()], part, &["  ".into()]].concat();
                match lines.last_mut().filter(|line| line.width() + part.len() + 8 <= width) {
                    Some(line) => line.spans.extend(spans),
                    None => lines.push(spans.into()),
                }
            }
        }
        lines
    }

    fn table(&self, width: u16) -> Table<'static> {
        let title = |name: &'static str| {
            let line = Line::styled(
                name,
                if name == COLUMNS[self.sorted_by].0 { Style::new().underlined() } else { Style::new() },
            );
            if COLUMNS[2..COLUMNS.len() - 2].iter().any(|(number, _)| *number == name) {
                line.right_aligned()
            } else {
                line
            }
        };
        let mut columns = [&[(" ", 1)], &COLUMNS[..3], &[("", SPARKLINE as u16)], &COLUMNS[3..]].concat();
        let all = columns.clone();
        for spared in SPARED.into_iter().filter(|name| *name != COLUMNS[self.sorted_by].0) {
            if columns.iter().map(|(_, width)| width + 1).sum::<u16>() > width + 1 {
                columns.retain(|(name, _)| *name != spared);
            }
        }
        let header: Vec<Line> = columns.iter().map(|(name, _)| title(name)).collect();
        let mut widths: Vec<_> = columns.iter().map(|(_, width)| Constraint::Length(*width)).collect();
        widths[1] = Constraint::Min(COLUMNS[0].1);
        let is_shown = |index: usize| columns.contains(&all[index]);
        let rows: Vec<Row> = self.jobs.iter().map(|job| self.row(job, is_shown)).collect();
        Table::new(rows, widths)
            .header(Row::new(header).style(Style::new().bold()))
            .row_highlight_style(Style::new().reversed())
    }

    fn row(&self, job: &JobView, is_shown: impl Fn(usize) -> bool) -> Row<'static> {
        let [cpu, memory, tasks, forks, io, operations, network, disk, gpu, locality, ..] = self.numbers(job);
        let cell = |text: Option<String>| Line::from(text.unwrap_or("-".into())).right_aligned();
        let fixed = |number: Option<f64>, digits: usize| cell(number.map(|number| format!("{number:.digits$}")));
        let size =
            |bytes: Option<f64>| cell(bytes.map(|bytes| ByteSize(bytes as u64).display().iec_short().to_string()));
        let name = |text: &Option<String>| Line::from(printable(text.as_deref().unwrap_or("-")));
        let verdict = job.verdict.as_ref();
        let cells = [
            self.mark_of(job).into(),
            name(&job.identity.id),
            name(&job.identity.owner),
            fixed(cpu, 1),
            self.trends[&job.identity.global_id].sparkline().into(),
            size(memory),
            fixed(tasks, 0),
            fixed(forks, 0),
            size(io),
            fixed(operations, 0),
            size(network),
            size(disk),
            fixed(gpu, 2),
            fixed(locality, 2),
            cause_now(job).map_or("", Cause::name).into(),
            verdict.map(|verdict| verdict.rule.name().to_uppercase()).unwrap_or_default().into(),
        ];
        let colour = verdict.map(|verdict| if verdict.action.evicts() { Color::LightRed } else { Color::Yellow });
        let cells = cells.into_iter().enumerate().filter(|(index, _)| is_shown(*index)).map(|(_, cell)| cell);
        Row::new(cells).style(colour.map(|colour| self.tinted(colour).bold()).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use ratatui::{Terminal, backend::TestBackend};

    use super::*;
    use crate::model::{Action, DomainView, Rule, Verdict};

    #[test]
    fn fits_a_small_terminal_and_needs_no_colour() {
        let job = |id: &str, cpus: &str, cpu_seconds| {
            let mut job = JobView { own_cpus: cpus.parse().ok(), ..JobView::default() };
            job.identity.id = Some(id.into());
            job.identity.global_id = Some(id.into());
            job.sample.cpu_seconds = Some(cpu_seconds);
            job.verdict = (id == "2.0").then(|| Verdict {
                rule: Rule::named("memory_limit"),
                action: Action::Hold,
                reason: String::new(),
            });
            job
        };
        let mut screen = Screen::new(false);
        screen.node.domains =
            vec![DomainView { mems: "0".parse().unwrap(), cpus: "0-3".parse().unwrap(), free_cpus: None }];
        [0.0, 1.0].into_iter().for_each(|now| screen.update(vec![job("1.0", "0", now), job("2.0", "2-3", 0.0)], now));
        for (width, height) in [(120, 24), (80, 24), (3, 2)] {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            terminal.draw(|frame| screen.draw(frame)).unwrap();
            let text = terminal.backend().to_string();
            assert!(terminal.backend().buffer().content.iter().all(|cell| cell.fg == Color::Reset));
            assert!(
                width < 80
                    || (text.contains("node 0 A·BB")
                        && text.contains("1.0 █") == (width == 120)
                        && text.contains("OPS/s")
                        && text.contains("MEMORY_LIMIT")),
                "{text}"
            );
        }
        assert_eq!(screen.selected().unwrap().identity.id.as_deref(), Some("2.0"));
    }
}
