//! The management socket's parsers, with no daemon behind them.

use millrace_config::rpc::Request;

use super::envelope;
use super::framing::Framer;

/// The requests that a stream holds, up to its first error of framing.
pub fn requests(stream: &[u8]) -> Vec<Request> {
    let framed = |piece_len| {
        let (mut framer, mut found) = (Framer::default(), Vec::new());
        for mut piece in stream.chunks(piece_len) {
            while let Some(request) = framer.feed(&mut piece).transpose() {
                let Ok(request) = request else { return found };
                found.push(request);
            }
        }
        found
    };
    let texts = framed(usize::MAX);
    assert_eq!(texts, framed(3), "where the stream is cut makes no difference");
    let values = texts.iter().filter_map(|text| serde_json::from_slice(text).ok());
    values.filter_map(|value| envelope::parse(value).1.ok()).collect()
}
