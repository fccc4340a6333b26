//! Any bytes through every parser. Each module has `run`, which panics on a fault, and `seeds`,
//! which are sound inputs. libFuzzer mutates them at length, and the tests here briefly.

pub mod local;
pub mod nfs;
pub mod scsi;
pub mod srp;
pub mod text;

#[expect(dead_code, reason = "the SCSI tests use the rest")]
#[path = "../../scsi/tests/it/host.rs"]
mod host;
#[path = "../../scsi/tests/it/judge.rs"]
mod judge;
#[cfg(test)]
mod seeded;

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use millrace_reactor::{DEFAULT_PINNED_BYTES, Reactor};

/// Makes a module a fuzz target. Built without libFuzzer, it replays the files that it is given.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(
            init: $crate::sow(stringify!($name), $crate::$name::seeds()),
            |input: &[u8]| $crate::$name::run(input)
        );

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            std::env::args().skip(1).try_for_each(|path| Ok($crate::$name::run(&std::fs::read(path)?)))
        }
    };
}

/// Puts a target's seeds where cargo-fuzz keeps its corpus.
pub fn sow(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).expect("a folder for the corpus");
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).expect("room for a seed");
    }
}

/// Parts one message of an input from the next.
const GAP: &[u8] = b"\xfe\xfd";
const MAX_MESSAGES: usize = 12;

fn messages(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let next = move || {
        let end = input.windows(GAP.len()).position(|it| it == GAP).unwrap_or(input.len());
        let message = (!input.is_empty()).then(|| &input[..end]);
        input = input.get(end + GAP.len()..).unwrap_or_default();
        message
    };
    std::iter::from_fn(next).take(MAX_MESSAGES)
}

/// On a reactor that lasts from one input to the next, and to the end of the process.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    thread_local! {
        static REACTOR: &'static RefCell<Reactor> =
            Box::leak(Box::new(RefCell::new(Reactor::new(DEFAULT_PINNED_BYTES).expect("a reactor"))));
    }
    REACTOR.with(|reactor| reactor.borrow_mut().block_on(work))
}

/// Sends `bytes`, ends the stream, and gives all that comes back.
async fn converse(socket: impl std::os::fd::AsFd, bytes: &[u8]) -> Vec<u8> {
    // An input is far smaller than the socket's buffer, and the server may have hung up already.
    let _ = rustix::net::send(&socket, bytes, rustix::net::SendFlags::NOSIGNAL);
    let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Write);
    let buf = millrace_reactor::buffer(64 << 10).await.expect("a buffer");
    let mut answer = Vec::new();
    while let Ok(len @ 1..) = millrace_reactor::ring::recv(&socket, &buf).await {
        answer.extend(buf.slice(..len).to_vec());
    }
    answer
}
