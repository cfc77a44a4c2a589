//! Optional settings. TOML and the environment have no null, so "off" needs a word.

use serde::{Deserialize, Deserializer, Serializer, de};
use std::time::Duration;

pub(super) fn serialize<S: Serializer>(
    value: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match value {
        Some(duration) => humantime_serde::serialize(duration, serializer),
        None => serializer.serialize_str("never"),
    }
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    let parse = humantime_serde::re::humantime::parse_duration;
    text.map_or(Ok(None), |text| read(&text, "a duration such as \"5s\"", parse))
}

pub(super) fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a count, or \"never\"")]
    enum Written {
        Number(usize),
        Text(String),
    }

    // A binary format cannot say which of the two comes.
    if !deserializer.is_human_readable() {
        return Option::deserialize(deserializer);
    }
    match Option::deserialize(deserializer)? {
        None => Ok(None),
        Some(Written::Number(count)) => Ok(Some(count)),
        Some(Written::Text(text)) => read(&text, "a count", str::parse),
    }
}

fn read<T, E: de::Error, Cause: std::fmt::Display>(
    text: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Result<T, Cause>,
) -> Result<Option<T>, E> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("never") {
        return Ok(None);
    }
    let complain = |cause| format!("{text:?} is neither {expected} nor \"never\": {cause}");
    parse(text).map(Some).map_err(|cause| E::custom(complain(cause)))
}
