//! `millrace top`.

use std::io::{IsTerminal, stdout};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::ensure;
use millrace_config::rpc::{Activity, Status};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use ratatui::{DefaultTerminal, Frame};

use super::Client;
use super::tables::{self, Table};

const KEY_POLL: Duration = Duration::from_millis(50);
const SIDEWAYS_STEP: u16 = 16;

pub fn run(client: &Client, interval_ms: u16) -> anyhow::Result<()> {
    ensure!(
        stdout().is_terminal(),
        "top needs a terminal; use `millrace status --json` in a script"
    );
    let first = client.status(0)?;
    let (sender, updates) = mpsc::sync_channel(1);
    let client = client.clone();
    std::thread::spawn(move || {
        loop {
            let update = client.status(interval_ms);
            let failed = update.is_err();
            if sender.send(update).is_err() {
                return;
            }
            if failed {
                std::thread::sleep(Duration::from_millis(interval_ms.into()));
            }
        }
    });
    let outcome = watch(&mut ratatui::try_init()?, Ok(first), &updates);
    ratatui::restore();
    outcome
}

type Update = anyhow::Result<Status>;

fn watch(
    terminal: &mut DefaultTerminal,
    mut latest: Update,
    updates: &mpsc::Receiver<Update>,
) -> anyhow::Result<()> {
    let (mut down, mut right) = (0u16, 0u16);
    loop {
        terminal.draw(|frame| draw(frame, &mut latest, (&mut down, right)))?;
        let event = loop {
            if let Ok(update) = updates.try_recv() {
                latest = update;
                break None;
            }
            if event::poll(KEY_POLL)? {
                break Some(event::read()?);
            }
        };
        let Some(Event::Key(key)) = event else { continue };
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Down => down = down.saturating_add(1),
            KeyCode::Up => down = down.saturating_sub(1),
            KeyCode::Right => right = right.saturating_add(SIDEWAYS_STEP),
            KeyCode::Left => right = right.saturating_sub(SIDEWAYS_STEP),
            _ => {}
        }
    }
}

fn draw(frame: &mut Frame, latest: &mut Update, (down, right): (&mut u16, u16)) {
    let lines = match latest {
        Ok(status) => lines(status, usize::from(frame.area().width.saturating_add(right))),
        Err(error) => vec![Line::from(error.to_string()).red()],
    };
    let hidden = u16::try_from(lines.len()).unwrap_or(u16::MAX).saturating_sub(frame.area().height);
    *down = hidden.min(*down);
    frame.render_widget(Paragraph::new(lines).scroll((*down, right)), frame.area());
}

/// The busiest come first.
fn lines(status: &mut Status, width: usize) -> Vec<Line<'static>> {
    let busier = |one: &Activity, other: &Activity| other.iops.total_cmp(&one.iops);
    status.hosts.sort_by(|one, other| busier(&one.activity, &other.activity));
    status.bdevs.sort_by(|one, other| busier(&one.activity, &other.activity));
    status.exports.sort_by(|one, other| busier(&one.activity, &other.activity));
    let all: [Table; 4] = [
        tables::pollers(&status.pollers),
        tables::hosts(&status.hosts),
        tables::exports(&status.exports),
        tables::bdevs(&status.bdevs),
    ];
    let mut lines =
        vec![Line::from(vec![tables::headline(status).bold(), "   arrows scroll, q quits".dim()])];
    for text in all.iter().filter(|table| !table.is_empty()).map(Table::to_string) {
        let mut rows = text.lines();
        lines.push(Line::default());
        lines.extend(rows.next().map(|header| Line::from(format!("{header:width$}")).reversed()));
        lines.extend(rows.map(|row| Line::from(row.to_owned())));
    }
    lines
}
