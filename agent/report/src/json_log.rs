//! The log as JSON Lines.

use std::{fmt, time::SystemTime};

use mountwarden_trace::inert_json;
use serde::Serialize;
use serde_json::{Map, Value};
use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

/// Each field of an event becomes a key. One named `json` holds an object, whose keys are taken in.
pub(crate) struct JsonLines;

#[derive(Serialize)]
struct Line {
    time: String,
    level: String,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

impl<S, N> FormatEvent<S, N> for JsonLines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = Line {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            level: event.metadata().level().as_str().to_lowercase(),
            fields: Map::new(),
        };
        event.record(&mut line);
        writeln!(writer, "{}", inert_json(&serde_json::to_string(&line).map_err(|_| fmt::Error)?))
    }
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        match (field.name() == "json").then(|| serde_json::from_str(value)) {
            Some(Ok(Value::Object(object))) => self.fields.extend(object),
            _ => _ = self.fields.insert(field.name().into(), value.into()),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
