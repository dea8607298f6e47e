//! The time of an event.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The end of the year 9999, after which RFC 3339 has no dates.
const LATEST: u64 = 253_402_300_799_999_999;

/// A moment of the wall clock, in microseconds since 1970. It is written as RFC 3339, in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// The present.
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// The moment so many microseconds after the start of 1970.
    pub fn from_micros(micros: u64) -> Self {
        Self(micros.min(LATEST))
    }

    /// The microseconds since the start of 1970.
    pub fn micros(self) -> u64 {
        self.0
    }

    /// The moment that is `span` earlier.
    #[must_use]
    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let micros = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        Self::from_micros(micros.try_into().unwrap_or(LATEST))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH + Duration::from_micros(time.0)
    }
}

/// With microseconds, or as `{:.3}` with milliseconds and as `{:.0}` with neither.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = match f.precision() {
            Some(0) => humantime::format_rfc3339_seconds,
            Some(1..=3) => humantime::format_rfc3339_millis,
            _ => humantime::format_rfc3339_micros,
        };
        write!(f, "{}", format((*self).into()))
    }
}

/// A time with no offset is in UTC.
impl FromStr for Timestamp {
    type Err = jiff::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let moment = text
            .parse::<jiff::Timestamp>()
            .or_else(|error| format!("{text}Z").parse().map_err(|_| error))?;
        Ok(SystemTime::from(moment).into())
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_counts_and_none_is_utc() {
        let read = |text: &str| text.parse::<Timestamp>().unwrap().to_string();
        for text in ["T12:00:04.5Z", "T17:30:04.5+05:30", "T04:00:04.5-0800", " 12:00:04.5"] {
            assert_eq!(read(&format!("2026-01-02{text}")), "2026-01-02T12:00:04.500000Z");
        }
        assert!("2026-01-02T12:00:04.5 CET".parse::<Timestamp>().is_err());
    }
}
