//! Sizes as people type them.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer};

const PREFIXES: [&str; 7] = ["", "K", "M", "G", "T", "P", "E"];

/// A count of bytes: `4096`, `4k`, `10G`, `10 GiB` or `1.5TiB`. Every unit is a power of 1024.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("{text:?} is not a size; write it like 4096, 256MiB or 10G");
        let trimmed = text.trim();
        let number = trimmed.trim_end_matches(char::is_alphabetic);
        let unit = trimmed[number.len()..].to_ascii_uppercase();
        let number = number.trim_end();

        let prefix = unit.strip_suffix("IB").or(unit.strip_suffix(['I', 'B'])).unwrap_or(&unit);
        let power = PREFIXES.iter().position(|known| *known == prefix).ok_or_else(malformed)?;
        if power > 0 && unit == format!("{prefix}B") {
            return Err(format!(
                "{text:?} could count in thousands or in 1024s; write {number}{prefix}iB, or the \
                 number of bytes"
            ));
        }
        if power == 0 && unit.starts_with('I') {
            return Err(malformed());
        }

        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| malformed())?;
        if power == 0 && !fraction.is_empty() {
            return Err(malformed());
        }
        let places = u32::try_from(fraction.len()).ok();
        let divisor = places.and_then(|places| 10u128.checked_pow(places)).ok_or_else(malformed)?;
        let scaled = u128::from(digits) << (10 * power);
        if scaled % divisor != 0 {
            return Err(format!("{text:?} is not a whole number of bytes; use a smaller unit"));
        }
        let bytes = u64::try_from(scaled / divisor).ok().filter(|&bytes| bytes < 1 << 63);
        bytes.map(Self).ok_or_else(|| format!("{text:?} is too large; sizes end below 8EiB"))
    }
}

impl fmt::Display for ByteSize {
    /// Exact, in the largest unit that divides it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.trailing_zeros() as usize / 10 {
            power if power == 0 || self.0 == 0 => write!(f, "{}", self.0),
            power => write!(f, "{}{}iB", self.0 >> (10 * power), PREFIXES[power]),
        }
    }
}

text_type!(@output ByteSize, "Bytes: 4096, \"256MiB\" or \"10G\".", ["string", "integer"]);

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(SizeVisitor)
    }
}

struct SizeVisitor;

impl de::Visitor<'_> for SizeVisitor {
    type Value = ByteSize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a size, such as 4096 or \"256MiB\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<ByteSize, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<ByteSize, E> {
        self.visit_str(&bytes.to_string())
    }

    fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<ByteSize, E> {
        self.visit_str(&bytes.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_agree() {
        for text in ["10G", "10g", "10 GiB", "10gib", " 10Gi ", "10240M", "10737418240", "10.0G"] {
            assert_eq!(text.parse(), Ok(ByteSize(10 << 30)), "{text}");
        }
        assert_eq!("1.5TiB".parse(), Ok(ByteSize(3 << 39)));
        assert_eq!("512 B".parse(), Ok(ByteSize(512)));
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in ["", "G", "-1", "1.1K", "8E", "10 gigs", "1,5G", "1e3", "4.000", "5i", "10GB"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
        assert!("10GB".parse::<ByteSize>().unwrap_err().contains("write 10GiB"));
    }

    #[test]
    fn prints_what_it_reads() {
        for bytes in [0, 1, 1023, 1024, 1536, 3 << 39, 1 << 62] {
            assert_eq!(ByteSize(bytes).to_string().parse(), Ok(ByteSize(bytes)));
        }
    }
}
