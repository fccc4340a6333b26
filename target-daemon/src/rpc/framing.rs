//! Splits a stream into JSON values. SPDK's client ends a request with no newline.

pub const MAX_REQUEST_BYTES: usize = 1 << 20;
pub const MAX_DEPTH: usize = 32;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FramingError {
    #[error("a request must be a JSON object, or an array of them")]
    NotARequest,
    #[error("the request is larger than 1 MiB; split it")]
    TooLarge,
    #[error("the request is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("this is not JSON")]
    NotJson,
}

/// Looks at each byte once, however the stream is cut up.
#[derive(Default)]
pub struct Framer {
    request: Vec<u8>,
    /// What closes each open object and array.
    closers: Vec<u8>,
    state: State,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Structure,
    String,
    Escape,
}

impl Framer {
    /// Takes bytes from the front of `input`, up to the end of a request, which it returns.
    pub fn feed(&mut self, input: &mut &[u8]) -> Result<Option<Vec<u8>>, FramingError> {
        while let Some(&byte) = input.split_off_first() {
            if !self.is_within_request() && byte.is_ascii_whitespace() {
                continue;
            }
            if self.request.len() == MAX_REQUEST_BYTES {
                return Err(FramingError::TooLarge);
            }
            self.request.push(byte);
            match (self.state, byte) {
                (State::Structure, b'{' | b'[') if self.closers.len() == MAX_DEPTH => {
                    return Err(FramingError::TooDeep);
                }
                (State::Structure, b'{') => self.closers.push(b'}'),
                (State::Structure, b'[') => self.closers.push(b']'),
                (_, b'"' | b'-' | b'0'..=b'9') if !self.is_within_request() => {
                    return Err(FramingError::NotARequest);
                }
                _ if !self.is_within_request() => return Err(FramingError::NotJson),
                (State::Structure, b'}' | b']') => {
                    self.closers.pop_if(|closer| *closer == byte).ok_or(FramingError::NotJson)?;
                }
                (State::Structure, b'"') | (State::Escape, _) => self.state = State::String,
                (State::String, b'"') => self.state = State::Structure,
                (State::String, b'\\') => self.state = State::Escape,
                (State::String, b'\n') => return Err(FramingError::NotJson),
                _ => {}
            }
            if !self.is_within_request() {
                return Ok(Some(std::mem::take(&mut self.request)));
            }
        }
        Ok(None)
    }

    pub fn is_within_request(&self) -> bool {
        !self.closers.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_found_wherever_the_stream_is_cut() {
        let requests = [r#"{"a": "}\"\\", "b": [1, {}]}"#, "[{},\n{}]", "{}"];
        let stream = format!(" {}{}\r\n{}\n", requests[0], requests[1], requests[2]);
        for piece_len in 1..stream.len() {
            let (mut framer, mut found) = (Framer::default(), Vec::new());
            for mut piece in stream.as_bytes().chunks(piece_len) {
                while let Some(request) = framer.feed(&mut piece).unwrap() {
                    found.push(String::from_utf8(request).unwrap());
                }
            }
            assert_eq!(found, requests);
            assert!(!framer.is_within_request());
        }
    }
}
