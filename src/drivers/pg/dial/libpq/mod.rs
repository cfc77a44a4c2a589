//! The environment, read as libpq reads it, for each PostgreSQL driver's `from_env`.
//!
//! An error names a variable and never shows a password.

mod passfile;

pub(super) use passfile::{Passfile, Wanted};

use crate::{Error, ErrorKind};
use std::env::{self, VarError};

pub(crate) const URL: &str = "DATABASE_URL";

/// Each variable that stands for a parameter of a connection string.
pub(super) const PARAMETERS: &[(&str, &str)] = &[
    ("PGAPPNAME", "application_name"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGDATABASE", "dbname"),
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGLOADBALANCEHOSTS", "load_balance_hosts"),
    ("PGOPTIONS", "options"),
    ("PGPASSWORD", "password"),
    ("PGPORT", "port"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGUSER", "user"),
];

/// Each variable that stands for a setting of the session.
pub(crate) const SETTINGS: &[(&str, &str)] =
    &[("PGDATESTYLE", "DateStyle"), ("PGGEQO", "geqo"), ("PGTZ", "TimeZone")];

/// With none of these, the likeliest cause is a forgotten variable, and not a wish for the local server.
const NAME_A_TARGET: &[&str] = &["PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER"];

/// Variables that would change the server or the protection, and the values that ask for nothing.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("PGGSSENCMODE", &["disable", "prefer"]),
    ("PGMINPROTOCOLVERSION", &["3.0"]),
    ("PGREQUIREAUTH", &[]),
    ("PGREQUIREPEER", &[]),
    ("PGREQUIRESSL", &["0"]),
    ("PGSERVICE", &[]),
    ("PGSSLCERTMODE", &["allow"]),
    ("PGSSLCRL", &[]),
    ("PGSSLCRLDIR", &[]),
    ("PGSSLMAXPROTOCOLVERSION", &[]),
    ("PGSSLMINPROTOCOLVERSION", &[]),
    ("PGSSLSNI", &["1"]),
];

/// A variable's value. An empty one is unset, and a line end, as from a mounted secret, is dropped.
pub(crate) fn variable(name: &str) -> Result<Option<String>, String> {
    match env::var(name) {
        Ok(value) => {
            let value = value.trim_end_matches(['\r', '\n']);
            Ok((!value.is_empty()).then(|| value.to_owned()))
        }
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(format!("{name} is not UTF-8")),
    }
}

/// `DATABASE_URL`, once it is known that the environment names a server and can be obeyed.
pub(crate) fn url() -> Result<Option<String>, String> {
    check_variables()?;
    let url = variable(URL)?.map(|url| url.trim().to_owned()).filter(|url| !url.is_empty());
    if url.is_none() && NAME_A_TARGET.iter().all(|name| variable(name) == Ok(None)) {
        return Err(format!("{URL} is not set, and nor is any of {}", NAME_A_TARGET.join(", ")));
    }
    Ok(url)
}

/// Fails if one cannot be obeyed.
pub(crate) fn check_variables() -> Result<(), String> {
    UNSUPPORTED.iter().try_for_each(|(name, harmless)| refuse(name, harmless, ""))
}

/// Fails if a variable has any value but the `harmless` ones. `by` says who cannot obey it.
pub(crate) fn refuse(name: &str, harmless: &[&str], by: &str) -> Result<(), String> {
    match variable(name)? {
        Some(value) if !harmless.contains(&value.as_str()) => {
            let hint = if name == "PGREQUIRESSL" { ", and set PGSSLMODE=require" } else { "" };
            Err(format!("{name} is not supported{by}. Unset it{hint}"))
        }
        _ => Ok(()),
    }
}

/// The user that logs in if none is named.
pub(super) fn system_user() -> Result<String, String> {
    whoami::username().map_err(|_| "the system has no name for this user: set PGUSER".to_owned())
}

pub(crate) fn error(cause: String) -> Error {
    Error::new(
        ErrorKind::Config,
        format!("cannot take PostgreSQL's settings from the environment: {cause}"),
    )
}
