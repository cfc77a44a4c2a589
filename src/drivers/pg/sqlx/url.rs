//! sqlx's ways to name a server, in libpq's terms.

use crate::drivers::pg::dial::{Target, Values, escape_option, libpq};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode, utf8_percent_encode};
use sqlx_core::Url;
use sqlx_core::connection::ConnectOptions;
use sqlx_postgres::PgConnectOptions;

/// Reads a URL, and takes what it leaves out from the `PG*` variables. Errors call it by its `name`.
pub(super) fn read(url: Option<&str>, name: &str) -> Result<(Target, PgConnectOptions), String> {
    let mut options = PgConnectOptions::new_without_pgpass();
    let url = url.map(|url| translate(url, &mut options)).transpose()?;
    let target = Target::with_variables(url.as_deref(), name, true, |values| {
        // sqlx prefers the local socket only if there is one.
        if !values.contains_key("hostaddr") && !options.get_host().is_empty() {
            values.entry("host").or_insert_with(|| options.get_host().into());
        }
        Ok(())
    })?;
    if let Some(capacity) = target.hints.statement_cache {
        options = options.statement_cache_capacity(capacity);
    }
    Ok((target, without_secrets(options)))
}

fn translate(text: &str, options: &mut PgConnectOptions) -> Result<String, String> {
    let url = with_escaped_password(text).unwrap_or_else(|| text.to_owned());
    let Some((start, query)) = url.split_once('?').filter(|(start, _)| start.contains("://"))
    else {
        return Ok(url);
    };
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (mut pairs, mut settings) = (Vec::new(), Vec::from_iter(libpq::variable("PGOPTIONS")?));
    for pair in query.replace('+', "%20").split('&') {
        let (key, value) = pair.split_once('=').unwrap_or_default();
        match decode(key).as_str() {
            "options" => settings.push(decode(value)),
            key if let Some(name) =
                key.strip_prefix("options[").and_then(|it| it.strip_suffix(']')) =>
            {
                settings
                    .push(format!("-c {}", escape_option(&format!("{name}={}", decode(value)))));
            }
            "statement-cache-capacity" => {
                let capacity = value.parse().map_err(|_| format!("`{key}` must be a number"))?;
                *options = options.clone().statement_cache_capacity(capacity);
            }
            // sqlx does not know it, so it must not lower what would hold without it.
            "ssl" if matches!(&*decode(value).to_ascii_lowercase(), "false" | "0" | "disable") => {}
            "ssl-ca" => pairs.push(format!("sslrootcert={value}")),
            key @ ("ssl-mode" | "ssl-root-cert" | "ssl-cert" | "ssl-key") => {
                pairs.push(format!("{}={value}", key.replace('-', "")));
            }
            _ => pairs.push(pair.to_owned()),
        }
    }
    pairs.push(format!("options={}", utf8_percent_encode(&settings.join(" "), NON_ALPHANUMERIC)));
    Ok(format!("{start}?{}", pairs.join("&")))
}

/// sqlx lets a password have `@` and `%` unescaped.
fn with_escaped_password(text: &str) -> Option<String> {
    let mut url = Url::parse(text).ok()?;
    let password = Vec::from_iter(percent_decode_str(url.password()?));
    url.set_password(Some(&percent_encode(&password, NON_ALPHANUMERIC).to_string())).ok()?;
    Some(url.into())
}

pub(super) fn of_options(options: PgConnectOptions) -> (Target, PgConnectOptions) {
    let host = match options.get_socket() {
        Some(directory) => directory.display().to_string(),
        None => options.get_host().trim_matches(['[', ']']).to_owned(),
    };
    let is_socket = host.starts_with('/');
    let port = options.get_port().to_string();
    let given = [
        ("host", Some(host.as_str())),
        ("port", Some(port.as_str())),
        ("user", Some(options.get_username())),
        ("dbname", options.get_database()),
        ("application_name", options.get_application_name()),
        ("options", options.get_options()),
    ];
    let mut values = Values::from_iter(given.map(|(key, it)| (key, it.unwrap_or_default().into())));
    // The rest has no getter. Making the URL panics on names that a URL cannot hold, so they are replaced.
    let url = options.clone().socket("socket").username("user").to_url_lossy();
    values.insert("password", percent_decode_str(url.password().unwrap_or_default()).collect());
    for (key, value) in url.query_pairs() {
        let keys = ["hostaddr", "sslmode", "sslrootcert", "sslcert", "sslkey"];
        if let Some(key) = keys.into_iter().find(|it| *it == key && !is_socket) {
            values.insert(key, value.strip_prefix("file: ").unwrap_or(&value).into());
        }
    }
    values.retain(|_, value| !value.is_empty());
    (Target::from_values_or_refusing(values), without_secrets(options))
}

/// sqlx keeps its settings for logging and caching, and nothing with which to log in.
fn without_secrets(options: PgConnectOptions) -> PgConnectOptions {
    options.password("").ssl_client_key("")
}
