//! A target from `DATABASE_URL`, with libpq's variables for what that leaves out.

use std::sync::Arc;

use tokio::task::spawn_blocking;
use tokio_postgres::Config;

use super::Target;
use super::conninfo::{self, Values};
use super::hosts::Host;
use super::libpq::{self, PARAMETERS, Passfile, SETTINGS, URL, Wanted};

impl Target {
    pub(crate) fn from_env() -> Result<Self, String> {
        Self::completed(libpq::url()?.as_deref(), URL)
    }

    /// Fills in what `url` leaves out, as libpq does.
    pub(crate) fn completed(url: Option<&str>, name: &str) -> Result<Self, String> {
        Self::with_variables(url, name, false, add_settings)
    }

    /// Takes what `url` leaves out from the variables, then from `finish`, and then from the password
    /// file. Errors call the URL by its `name`.
    pub(crate) fn with_variables(
        url: Option<&str>,
        name: &str,
        is_of_sqlx: bool,
        finish: impl FnOnce(&mut Values) -> Result<(), String>,
    ) -> Result<Self, String> {
        let mut values = match url {
            Some(url) => conninfo::values(url)
                .map_err(|cause| format!("{name}: {}", conninfo::blame(url, cause)))?,
            None => Values::new(),
        };
        let given: Vec<_> = values.keys().copied().collect();
        let taken = fill(&mut values, is_of_sqlx)?;
        finish(&mut values)?;
        let mut target = Self::from_values(values, is_of_sqlx).map_err(|cause| {
            let from_url = given.iter().map(|&key| (name, key));
            let cause = match url {
                Some(url) => conninfo::blame(url, cause),
                None => cause,
            };
            format!("{}: {cause}", suspects(&cause, from_url.chain(taken).collect()))
        })?;
        if target.config.get_password().is_none() {
            target.passfile = Passfile::from_env()?.map(Arc::new);
        }
        Ok(target)
    }

    /// The password file is read for each login, so a changed password needs no restart.
    pub(super) async fn password_for(&self, host: &Host, config: &Config) -> Option<Vec<u8>> {
        let file = self.passfile.as_ref().filter(|_| config.get_password().is_none())?;
        let user = config.get_user().map(str::to_owned);
        let ((host, port), dbname) = (host.address(), config.get_dbname().map(str::to_owned));
        let reader = Arc::clone(file);
        let reading = spawn_blocking(move || {
            let user = user.or_else(|| libpq::system_user().ok())?;
            Some(reader.password(&Wanted { host, port, dbname, user }))
        });
        reading.await.ok()??.inspect_err(|cause| file.warn(cause)).ok()?
    }
}

/// Adds what the variables say and `values` does not. It returns each variable used, with its key.
fn fill(
    values: &mut Values,
    is_of_sqlx: bool,
) -> Result<Vec<(&'static str, &'static str)>, String> {
    let mut taken = Vec::new();
    for &(name, key) in PARAMETERS {
        // sqlx does not know `ssl`, so there that can only add to the variable.
        let has_ssl = key == "sslmode" && values.contains_key("ssl") && !is_of_sqlx;
        let is_given = values.contains_key(key) || has_ssl;
        if !is_given && let Some(value) = libpq::variable(name)? {
            values.insert(key, value.into());
            taken.push((name, key));
        }
    }
    Ok(taken)
}

/// They go last, since in libpq they overrule `options`.
fn add_settings(values: &mut Values) -> Result<(), String> {
    for &(name, setting) in SETTINGS {
        if let Some(value) = libpq::variable(name)?.filter(|it| !it.eq_ignore_ascii_case("default"))
        {
            let option = format!(" -c {setting}={}", conninfo::escape_option(&value));
            values.entry("options").or_default().extend(option.bytes());
        }
    }
    Ok(())
}

/// The variables behind the keys that an error names, or all that were used if it names none.
fn suspects(cause: &str, mut sources: Vec<(&str, &str)>) -> String {
    let is_named = |(_, key): &(&str, &str)| {
        cause.contains(&format!("`{key}`")) || cause.contains(&format!("`{key}="))
    };
    if sources.iter().any(is_named) {
        sources.retain(is_named);
    }
    let mut names: Vec<_> = sources.into_iter().map(|(name, _)| name).collect();
    names.dedup();
    names.join(", ")
}
