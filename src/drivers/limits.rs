//! The parameters by which other tools' URLs set a pool up.

use crate::Config;
use std::time::Duration;

/// Gives `None` for a value that it cannot read.
type Setter = fn(&mut Config, &str) -> Option<()>;

const COUNT: &str = "a whole number above zero";
const SECONDS: &str = "a number of seconds";
const MILLIS: &str = "a number of milliseconds";
const DURATION: &str = "a duration such as 30m";

/// Those of Prisma, pgx, node's mysql2 and mysql_async, with what each takes.
const PARAMETERS: &[(&str, &str, Setter)] = &[
    ("connection_limit", COUNT, max_size),
    ("connectionLimit", COUNT, max_size),
    ("pool_max", COUNT, max_size),
    ("pool_max_conns", COUNT, max_size),
    ("pool_min", "a whole number", min_idle),
    ("pool_min_conns", "a whole number", min_idle),
    ("pool_timeout", SECONDS, |to, it| set(&mut to.checkout_timeout, or_for_ever(seconds(it)))),
    ("connect_timeout", SECONDS, |to, it| set(&mut to.connect_timeout, or_for_ever(seconds(it)))),
    ("connectTimeout", MILLIS, |to, it| set(&mut to.connect_timeout, or_for_ever(millis(it)))),
    ("socket_timeout", SECONDS, |to, it| set(&mut to.statement_timeout, seconds(it))),
    ("statement_timeout", MILLIS, |to, it| set(&mut to.statement_timeout, millis(it))),
    ("max_connection_lifetime", SECONDS, |to, it| set(&mut to.max_lifetime, seconds(it))),
    ("max_idle_connection_lifetime", SECONDS, |to, it| set(&mut to.idle_timeout, seconds(it))),
    ("pool_max_conn_lifetime", DURATION, |to, it| set(&mut to.max_lifetime, duration(it))),
    ("pool_max_conn_idle_time", DURATION, |to, it| set(&mut to.idle_timeout, duration(it))),
];

/// What one URL has said.
#[derive(Clone, Default)]
pub(super) struct Limits(Vec<(Setter, String)>);

impl Limits {
    /// The same name, if it is one of these parameters.
    pub(super) fn key(name: &str) -> Option<&'static str> {
        PARAMETERS.iter().map(|(key, ..)| *key).find(|key| *key == name)
    }

    pub(super) fn add(&mut self, name: &str, value: &str) -> Result<(), String> {
        for (key, expected, setter) in PARAMETERS.iter().filter(|(key, ..)| *key == name) {
            setter(&mut Config::default(), value).ok_or(format!("`{key}` must be {expected}"))?;
            self.0.push((*setter, value.to_owned()));
        }
        Ok(())
    }

    pub(super) fn apply(&self, config: &mut Config) {
        for (setter, value) in &self.0 {
            setter(config, value);
        }
    }
}

fn set<T>(setting: &mut T, value: Option<T>) -> Option<()> {
    *setting = value?;
    Some(())
}

fn max_size(config: &mut Config, text: &str) -> Option<()> {
    set(&mut config.max_size, text.parse().ok().filter(|size| *size > 0))
}

fn min_idle(config: &mut Config, text: &str) -> Option<()> {
    set(&mut config.min_idle, text.parse().ok())
}

/// To all those tools, zero means no limit.
type Limit = Option<Duration>;

fn duration(text: &str) -> Option<Limit> {
    humantime::parse_duration(text).ok().map(|limit| Some(limit).filter(|it| !it.is_zero()))
}

fn seconds(text: &str) -> Option<Limit> {
    duration(text).or_else(|| duration(&format!("{text}s")))
}

fn millis(text: &str) -> Option<Limit> {
    duration(text).or_else(|| duration(&format!("{text}ms")))
}

fn or_for_ever(limit: Option<Limit>) -> Option<Duration> {
    Some(limit?.unwrap_or(Duration::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str, value: &str) -> Result<Config, String> {
        let (mut limits, mut config) = (Limits::default(), Config::default());
        limits.add(name, value)?;
        limits.apply(&mut config);
        Ok(config)
    }

    #[test]
    fn each_tools_unit_is_kept_and_zero_means_no_limit() {
        let secs = Duration::from_secs;
        assert_eq!(read("pool_timeout", "7").unwrap().checkout_timeout, secs(7));
        assert_eq!(read("pool_timeout", "0").unwrap().checkout_timeout, Duration::MAX);
        assert_eq!(read("connectTimeout", "3000").unwrap().connect_timeout, secs(3));
        assert_eq!(read("pool_max_conn_lifetime", "1h30m").unwrap().max_lifetime, Some(secs(5400)));
        assert_eq!(read("max_connection_lifetime", "0").unwrap().max_lifetime, None);
    }

    #[test]
    fn a_value_that_cannot_be_read_is_refused_by_its_key() {
        for (name, value) in [("pool_max", "0"), ("pool_timeout", "-1"), ("pool_min", "few")] {
            assert!(read(name, value).unwrap_err().starts_with(&format!("`{name}` must be")));
        }
    }
}
