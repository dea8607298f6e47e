//! The time of an event.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A moment of the wall clock since 1970, in whole microseconds. It is written as RFC 3339, in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(jiff::Timestamp);

impl Timestamp {
    /// The current time.
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// The moment so many microseconds after the start of 1970.
    pub fn from_micros(micros: u64) -> Self {
        let micros = micros.min(jiff::Timestamp::MAX.as_microsecond().unsigned_abs());
        Self(jiff::Timestamp::UNIX_EPOCH + Duration::from_micros(micros))
    }

    /// The microseconds since the start of 1970.
    pub fn micros(self) -> u64 {
        self.0.as_microsecond().unsigned_abs()
    }

    /// The moment that is `span` earlier.
    #[must_use]
    pub fn before(self, span: Duration) -> Self {
        SystemTime::from(self).checked_sub(span).map_or_else(Self::default, Self::from)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let micros = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        Self::from_micros(micros.try_into().unwrap_or(u64::MAX))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        time.0.into()
    }
}

/// With microseconds, or as `{:.3}` with milliseconds and as `{:.0}` with neither.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.*}", f.precision().unwrap_or(6), self.0)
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

    #[test]
    fn digits_are_cut_off_and_the_ends_of_time_saturate() {
        let time = Timestamp::from_micros(1_999_999);
        assert_eq!(format!("{time:.0} {time:.3}"), "1970-01-01T00:00:01Z 1970-01-01T00:00:01.999Z");
        assert_eq!(time.before(Duration::MAX).to_string(), "1970-01-01T00:00:00.000000Z");
        let last = Timestamp::from_micros(u64::MAX);
        assert_eq!(last.to_string().parse::<Timestamp>().unwrap(), last);
    }
}
