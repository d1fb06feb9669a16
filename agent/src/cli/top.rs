use std::{
    io::IsTerminal,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};

use super::{
    explain,
    show::{explanation, screen::Screen},
};
use crate::{control, scheduler};

const REFRESH: Duration = Duration::from_secs(1);

/// Watch the jobs live
#[derive(clap::Args)]
#[command(after_help = "NO_COLOR turns the colours off.\n\nExample:\n  slotguard top")]
pub struct Arguments {}

pub async fn execute() -> Result<ExitCode> {
    ensure!(std::io::stdout().is_terminal(), "`top` needs a terminal; `slotguard status` prints the same jobs");
    let mut screen = Screen::new(std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()));
    refresh(&mut screen, Duration::ZERO).await?;
    let outcome = show(&mut ratatui::try_init()?, &mut screen).await;
    ratatui::restore();
    outcome.map(|()| ExitCode::SUCCESS)
}

async fn refresh(screen: &mut Screen, now: Duration) -> Result<()> {
    screen.node = control::call(&control::Request::Node).await?;
    screen.update(control::running_jobs().await?, now.as_secs_f64());
    Ok(())
}

async fn show(terminal: &mut DefaultTerminal, screen: &mut Screen) -> Result<()> {
    let (start, mut next_refresh, mut entries) = (Instant::now(), Instant::now() + REFRESH, Vec::new());
    loop {
        if Instant::now() >= next_refresh {
            screen.trouble = refresh(screen, start.elapsed()).await.err().map(|error| format!("{error:#}"));
            next_refresh = Instant::now() + REFRESH;
        }
        screen.detail = match screen.selected() {
            Some(job) => explanation::of_job(
                &scheduler::with_advice(job.clone()),
                &explain::checks(&control::Agent::Local, job).await,
                &entries,
            ),
            None => "No jobs are running.".into(),
        };
        terminal.draw(|frame| screen.draw(frame))?;
        let has_event = event::poll(next_refresh.saturating_duration_since(Instant::now()))?;
        let Some(Event::Key(key)) = has_event.then(event::read).transpose()? else { continue };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Up | KeyCode::Char('k') => screen.select(-1),
            KeyCode::Down | KeyCode::Char('j') => screen.select(1),
            KeyCode::Left | KeyCode::Char('<') => screen.sort(-1),
            KeyCode::Right | KeyCode::Char('>') => screen.sort(1),
            KeyCode::Char('r') => screen.reverse(),
            KeyCode::Enter => {
                screen.select(0);
                screen.is_detail_full ^= true;
            }
            _ => {}
        }
        // The journal is too large to read every second.
        entries = match screen.selected().filter(|_| screen.is_detail_full) {
            Some(job) => explain::entries_from(&control::Agent::Local, job).await.unwrap_or_default(),
            None => Vec::new(),
        };
    }
}
