//! The driver's settings from the environment.
//!
//! sqlx reads most of libpq's variables by itself. But it passes over a value that it cannot parse,
//! even of `PGSSLMODE`, takes an empty one for a value, and logs malformed lines of the password
//! file. So the variables are checked here and added to the URL, and sqlx never opens that file.

use super::{Sqlx, url};
use crate::Error;
use crate::drivers::libpq::{self, PARAMETERS, Passfile, SETTINGS, URL, Wanted};
use sqlx_core::Url;
use sqlx_postgres::{PgConnectOptions, PgSslMode};
use std::env;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::path::Path;

const BY_SQLX: &str = " by sqlx";

impl Sqlx {
    /// Reads `DATABASE_URL` as [`from_url`](Self::from_url) does. What that leaves out, or everything
    /// if it is not set, comes from libpq's `PG*` variables and then from the password file, which is
    /// read once.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), naming the variable and without the password:
    /// if no variable names a server, or one is malformed or asks for what sqlx cannot do.
    pub fn from_env() -> Result<Self, Error> {
        let (options, is_behind_pooler) = read().map_err(libpq::error)?;
        Ok(Self::from_config(options).transaction_pooling(is_behind_pooler))
    }
}

fn read() -> Result<(PgConnectOptions, bool), String> {
    let text = libpq::url()?;
    let in_url = |cause| format!("{URL}: {cause}");
    let (mut url, is_behind_pooler) =
        url::clean(text.as_deref().unwrap_or("postgres://")).map_err(in_url)?;
    for &(name, setting) in SETTINGS {
        // sqlx overrules the first two at each login.
        libpq::refuse(name, if setting == "TimeZone" { &["UTC"] } else { &[] }, BY_SQLX)?;
    }
    for &(name, key) in PARAMETERS {
        if !is_given(&url, key)
            && let Some(value) = parameter(name, key)?
        {
            url.query_pairs_mut().append_pair(key, &value);
        }
    }
    let has_password = is_given(&url, "password");
    if !has_password {
        url.query_pairs_mut().append_pair("password", "");
    }
    let options = url::options(&url, is_behind_pooler).map_err(in_url)?;
    let mut options = with_defaults(options, &url)?;
    if !has_password && let Some(password) = from_passfile(&options)? {
        options = options.password(&password);
    }
    Ok((options, is_behind_pooler))
}

fn is_given(url: &Url, key: &str) -> bool {
    let before_query = match key {
        "host" => url.host_str().is_some_and(|host| !host.is_empty()),
        "port" => url.port().is_some(),
        "user" => !url.username().is_empty(),
        "password" => url.password().is_some(),
        "dbname" => !url.path().trim_start_matches('/').is_empty(),
        _ => false,
    };
    // sqlx also spells them `ssl-mode`, `ssl-root-cert` and so on.
    let is_key =
        |name: &str| name.replace('-', "") == key || (name, key) == ("ssl-ca", "sslrootcert");
    before_query || url.query_pairs().any(|(name, value)| is_key(&name) && !value.is_empty())
}

/// What to add to the URL for a variable.
fn parameter(name: &str, key: &str) -> Result<Option<String>, String> {
    let is_file = matches!(key, "sslrootcert" | "sslcert" | "sslkey");
    let Some(value) = libpq::variable(name)? else {
        return match is_file && env::var_os(name).is_some() {
            true => Err(format!("{name} is empty, which sqlx takes for a file's name. Unset it")),
            false => Ok(None),
        };
    };
    let complaint = match key {
        "channel_binding" => {
            return libpq::refuse(name, &["disable", "prefer"], BY_SQLX).map(|()| None);
        }
        "sslnegotiation" => return libpq::refuse(name, &["postgres"], BY_SQLX).map(|()| None),
        "target_session_attrs" => return libpq::refuse(name, &["any"], BY_SQLX).map(|()| None),
        "connect_timeout" => {
            tracing::warn!(target: "scopepool", "sqlx ignores {name}: use `connect_timeout` on `Pool::builder`");
            return Ok(None);
        }
        // There is one host, and sqlx has read the options, or a certificate's own text, already.
        "load_balance_hosts" | "options" => return Ok(None),
        _ if is_file && value.trim_start().starts_with("-----BEGIN") => return Ok(None),
        "host" | "hostaddr" | "port" if value.contains(',') => {
            "lists several servers, and sqlx takes one"
        }
        "hostaddr" if value.parse::<IpAddr>().is_err() => "must be an IP address",
        "port" if value.parse::<NonZeroU16>().is_err() => "must be from 1 to 65535",
        "sslmode" if value.parse::<PgSslMode>().is_err() => {
            "must be disable, allow, prefer, require, verify-ca or verify-full"
        }
        "sslrootcert" if value == "system" => {
            "must be a file for sqlx. Unset it, and set PGSSLMODE=verify-full"
        }
        "password" => return Ok(Some(value)),
        _ if value.contains("password=") => "runs on into a password",
        _ => return Ok(Some(value)),
    };
    Err(format!("{name} {complaint}"))
}

/// Puts right what sqlx has guessed, or taken from variables that are set and empty.
fn with_defaults(mut options: PgConnectOptions, url: &Url) -> Result<PgConnectOptions, String> {
    if options.get_username().trim().is_empty() {
        options = options.username(&libpq::system_user()?);
    }
    if options.get_database().is_some_and(|name| name.trim().is_empty()) {
        let user = options.get_username().to_owned();
        options = options.database(&user);
    }
    if !is_given(url, "host") {
        // sqlx would prefer a local socket to `hostaddr`.
        let address = url.query_pairs().filter(|(key, _)| key == "hostaddr").last();
        let socket = format!(".s.PGSQL.{}", options.get_port());
        let has_socket = |directory: &&str| Path::new(directory).join(&socket).exists();
        let local = ["/var/run/postgresql", "/tmp"].into_iter().find(has_socket);
        let host = address.as_ref().map(|(_, address)| &**address).or(local);
        options = options.host(host.unwrap_or("localhost"));
    }
    Ok(options)
}

pub(super) fn from_passfile(options: &PgConnectOptions) -> Result<Option<String>, String> {
    let Some(file) = Passfile::from_env()? else { return Ok(None) };
    let host = match options.get_socket() {
        Some(directory) => directory.display().to_string(),
        None => options.get_host().trim_matches(['[', ']']).to_owned(),
    };
    let wanted = Wanted {
        host,
        port: options.get_port(),
        dbname: options.get_database().map(str::to_owned),
        user: options.get_username().to_owned(),
    };
    let password = file.password(&wanted).inspect_err(|cause| file.warn(cause)).unwrap_or(None);
    let password = password.map(String::from_utf8).transpose();
    password.map_err(|_| "the password in PGPASSFILE or ~/.pgpass is not UTF-8".to_owned())
}
