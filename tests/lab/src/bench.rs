//! Compares contenders in interleaved rounds, so that a change in the machine's load hits all.

use std::{env, fmt};

use crate::{Fio, FioJob};

/// How many rounds to run: `BENCH_ROUNDS`, or 7.
pub fn rounds() -> usize {
    setting("BENCH_ROUNDS", 7)
}

/// How long to run one workload in one round: `BENCH_SECONDS`, or 1.
pub fn seconds() -> usize {
    setting("BENCH_SECONDS", 1)
}

/// Whether to run a part of a benchmark: all of them, unless `BENCH_PARTS` lists some.
pub fn wanted(part: &str) -> bool {
    env::var("BENCH_PARTS").map_or(true, |parts| parts.split(',').any(|listed| listed == part))
}

/// The report of one round of `millrace bench`, on the second core.
pub fn report(url: &str, options: &str) -> serde_json::Value {
    let timing = format!("--runtime {} --ramp_time 200ms", seconds());
    let json = crate::sh(format!("taskset -c 1 millrace bench '{url}' {options} {timing} --json"));
    let report: serde_json::Value = serde_json::from_str(&json).expect("a report");
    assert_eq!(report["errors"], 0);
    report
}

/// For a disk that may be overwritten.
pub fn iops(url: &str, options: &str) -> f64 {
    report(url, &format!("{options} --overwrite"))["iops"].as_f64().expect("a figure")
}

/// A fio job's options, as `millrace bench` takes them.
pub fn as_options(job: &str) -> String {
    job.split(' ').map(|option| format!("--{option} ")).collect()
}

/// One round of each job, in one run of fio.
pub fn fio_round(fio: Fio, jobs: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<FioJob> {
    let timing = format!("time_based runtime={} ramp_time=200ms norandommap", seconds());
    jobs.into_iter().fold(fio.options(timing), Fio::job).run()
}

pub fn fio_iops(fio: Fio, jobs: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<f64> {
    fio_round(fio, jobs).iter().map(|job| job.iops).collect()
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

    /// Adds a column. `round` measures every row once. Its ratio is the median of its ratios to the first
    /// contender in each round.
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
        self.print(&samples);
        samples.into_iter().map(|rows| rows.into_iter().map(Spread::of).collect()).collect()
    }

    fn print(&self, samples: &[Vec<Vec<f64>>]) {
        let names = self.contenders.iter().map(|(name, _)| format!(" {name} |"));
        println!("\n| {} |{}", self.title, names.collect::<String>());
        println!("|---|{}", "---|".repeat(samples.len()));
        for (row, name) in self.rows.iter().enumerate() {
            let base = &samples[0][row];
            print!("| {name} | {} |", Spread::of(base.clone()));
            for column in &samples[1..] {
                let ratios = column[row].iter().zip(base).map(|(own, base)| own / base);
                let ratio = Spread::of(ratios.collect()).median;
                print!(" {}, **{ratio:.2}x** |", Spread::of(column[row].clone()));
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
