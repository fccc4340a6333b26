//! Compares contenders in interleaved rounds, so that a change in the machine's load hits all.

use std::{env, fmt};

/// How many rounds to run: `BENCH_ROUNDS`, or 5.
pub fn rounds() -> usize {
    setting("BENCH_ROUNDS", 5)
}

/// How long to run one workload in one round: `BENCH_SECONDS`, or 3.
pub fn seconds() -> usize {
    setting("BENCH_SECONDS", 3)
}

/// One round of `millrace bench`, on the second core.
pub fn iops(url: &str, options: &str) -> f64 {
    let timing = format!("--runtime {} --ramp_time 300ms", seconds());
    let json = crate::sh(format!(
        "taskset -c 1 millrace bench '{url}' {options} {timing} --overwrite --json"
    ));
    let report: serde_json::Value = serde_json::from_str(&json).expect("a report");
    assert_eq!(report["errors"], 0);
    report["iops"].as_f64().expect("a figure")
}

fn setting(name: &str, default: usize) -> usize {
    let Ok(text) = env::var(name) else { return default };
    text.parse().ok().filter(|&n| n > 0).unwrap_or_else(|| panic!("{name} is a number above 0"))
}

type Round<'a> = Box<dyn FnMut() -> Vec<f64> + 'a>;

/// A table with a row for each workload and a column for each contender.
#[must_use]
pub struct Comparison<'a> {
    title: String,
    rows: Vec<String>,
    contenders: Vec<(String, Round<'a>)>,
}

impl<'a> Comparison<'a> {
    /// `title` heads the first column, and should name the unit.
    pub fn new(title: &str, rows: impl IntoIterator<Item = impl ToString>) -> Self {
        let rows = rows.into_iter().map(|row| row.to_string()).collect();
        Self { title: title.into(), rows, contenders: Vec::new() }
    }

    /// Adds a column. `round` measures every row once. Ratios are to the first contender.
    pub fn contender(mut self, name: &str, round: impl FnMut() -> Vec<f64> + 'a) -> Self {
        self.contenders.push((name.into(), Box::new(round)));
        self
    }

    /// Measures, prints a Markdown table, and returns the figures by contender and row.
    pub fn run(mut self) -> Vec<Vec<Spread>> {
        let count = self.contenders.len();
        let mut samples = vec![vec![Vec::new(); self.rows.len()]; count];
        for round in 0..rounds() {
            // Each round starts with another contender, so that none always runs warm.
            for index in (0..count).map(|turn| (turn + round) % count) {
                let (name, measure) = &mut self.contenders[index];
                let values = measure();
                assert_eq!(values.len(), self.rows.len(), "{name} must measure every row");
                eprintln!("round {}, {name}: {values:.1?}", round + 1);
                samples[index].iter_mut().zip(values).for_each(|(row, value)| row.push(value));
            }
        }
        let columns = samples.into_iter().map(|rows| rows.into_iter().map(Spread::of).collect());
        let columns: Vec<Vec<Spread>> = columns.collect();
        self.print(&columns);
        columns
    }

    fn print(&self, columns: &[Vec<Spread>]) {
        let names = self.contenders.iter().map(|(name, _)| format!(" {name} |"));
        println!("\n| {} |{}", self.title, names.collect::<String>());
        println!("|---|{}", "---|".repeat(columns.len()));
        for (row, name) in self.rows.iter().enumerate() {
            print!("| {name} | {} |", columns[0][row]);
            for column in &columns[1..] {
                print!(
                    " {}, **{:.2}x** |",
                    column[row],
                    column[row].median / columns[0][row].median
                );
            }
            println!();
        }
        println!("\nMedian (least to most) of {} interleaved rounds.", rounds());
    }
}

/// The median of some measurements, and their range.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let last = samples.len() - 1;
        let median = samples[last / 2].midpoint(samples[last.div_ceil(2)]);
        Self { median, least: samples[0], most: samples[last] }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { median, least, most } = self;
        let places = if *median < 100.0 { 2 } else { 0 };
        write!(f, "{median:.places$} ({least:.places$} to {most:.places$})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn median_of_odd_and_even_counts() {
        assert_eq!(Spread::of(vec![9.0, 1.0, 2.0]), Spread { median: 2.0, least: 1.0, most: 9.0 });
        assert_eq!(Spread::of(vec![9.0, 1.0, 2.0, 4.0]).median, 3.0);
    }
}
