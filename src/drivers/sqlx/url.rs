//! Reading a URL as sqlx does, less what would put a password into a log.

use super::environment::from_passfile;
use crate::drivers::password;
use sqlx_core::Url;
use sqlx_core::connection::ConnectOptions;
use sqlx_postgres::PgConnectOptions;

/// sqlx logs any other parameter, with its value.
const KNOWN: &[&str] = &[
    "application_name",
    "dbname",
    "host",
    "hostaddr",
    "options",
    "password",
    "port",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "ssl-mode",
    "ssl-root-cert",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "statement-cache-capacity",
    "user",
];
const ESCAPE: &str = "it seems to have an unescaped character in its password or user name: \
                      write `@` as %40, `/` as %2F, `?` as %3F and `#` as %23";

/// Also says whether `pgbouncer=true` is there.
pub(super) fn parse(text: &str) -> Result<(PgConnectOptions, bool), String> {
    let (mut url, is_behind_pooler) = clean(text)?;
    let has_password = url.password().is_some()
        || url.query_pairs().any(|(key, _)| key == "password")
        || std::env::var("PGPASSWORD").is_ok();
    if has_password {
        return Ok((options(&url, is_behind_pooler)?, is_behind_pooler));
    }
    // This keeps sqlx out of the password file, whose malformed lines it would log.
    url.query_pairs_mut().append_pair("password", "");
    let options = options(&url, is_behind_pooler)?;
    let password = from_passfile(&options).unwrap_or_default().unwrap_or_default();
    Ok((options.password(&password), is_behind_pooler))
}

/// The URL with only what sqlx knows, and whether `pgbouncer=true` was there.
pub(super) fn clean(text: &str) -> Result<(Url, bool), String> {
    let mut url = Url::parse(text).map_err(|cause| match text.contains("://") {
        true => cause.to_string(),
        false => SCHEME.to_owned(),
    })?;
    if !matches!(url.scheme(), "postgres" | "postgresql") || url.cannot_be_a_base() {
        return Err(SCHEME.to_owned());
    }
    let is_known = |key: &str| KNOWN.contains(&key) || key.starts_with("options[");
    let pairs: Vec<_> = url.query_pairs().into_owned().collect();
    // Otherwise a piece of the password would pass for a host, a port, a database or a parameter.
    let mut unknown = pairs.iter().filter(|(key, _)| !is_known(key) && key != "sslpassword");
    let is_in_query = url.query().is_some_and(|query| query.contains('@'))
        && unknown.any(|(key, value)| key.contains('@') || value.contains('@'));
    if is_in_query || url.path().contains('@') || url.fragment().is_some_and(|it| it.contains('@'))
    {
        return Err(ESCAPE.to_owned());
    }

    let runs_on = |(key, value): &(String, String)| {
        !key.ends_with("password") && !key.starts_with("options") && value.contains("password=")
    };
    if pairs.iter().any(runs_on) {
        return Err("a parameter runs on into the password: separate them with `&`".to_owned());
    }

    url.set_query(None);
    let (mut is_behind_pooler, mut may_be_password) = (false, false);
    for (key, value) in &pairs {
        if is_known(key) {
            url.query_pairs_mut().append_pair(key, value);
        } else if key == "pgbouncer" {
            is_behind_pooler = value.eq_ignore_ascii_case("true") || value == "1";
        } else {
            let is_name = key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
            let name =
                if may_be_password || !is_name { "one that may hold a password" } else { key };
            tracing::warn!(target: "scopepool", "sqlx ignores a parameter of the URL: {name}");
        }
        may_be_password = key.ends_with("password") || (may_be_password && !is_known(key));
    }
    Ok((url, is_behind_pooler))
}

pub(super) fn options(url: &Url, is_behind_pooler: bool) -> Result<PgConnectOptions, String> {
    let options = PgConnectOptions::from_url(url).map_err(|cause| cause.to_string())?;
    let has_password = url.password().is_some()
        || url.query_pairs().any(|(key, value)| key == "password" && !value.is_empty());
    if password::is_in_host(options.get_host())
        || password::is_in_user(options.get_username(), has_password)
        || options.get_database().is_some_and(password::is_in_name)
    {
        return Err(password::misplaced("the host, the user or the database"));
    }
    // PgBouncer refuses this start-up parameter, which no server since version 12 needs.
    Ok(if is_behind_pooler { options.extra_float_digits(None) } else { options })
}

const SCHEME: &str =
    "it must begin with postgres:// or postgresql://, since sqlx reads no key=value pairs";
