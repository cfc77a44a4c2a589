//! Which parameters a connection string may have, in libpq's spelling and in other tools'.

use super::syntax::Parameter;
use crate::drivers::limits::Limits;
use crate::drivers::password;

/// Those that say how to connect.
const SUPPORTED: &[&str] = &[
    "application_name",
    "channel_binding",
    "connect_timeout",
    "dbname",
    "fallback_application_name",
    "host",
    "hostaddr",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_retries",
    "load_balance_hosts",
    "options",
    "password",
    "pgbouncer",
    "port",
    "requiressl",
    "schema",
    "ssl",
    "sslaccept",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslnegotiation",
    "sslrootcert",
    "statement_cache_size",
    "target_session_attrs",
    "tcp_user_timeout",
    "user",
];

/// The server's settings that pgx and node-postgres take from a URL.
pub(super) const SETTINGS: &[&str] =
    &["idle_in_transaction_session_timeout", "lock_timeout", "search_path", "statement_timeout"];

const ALIASES: &[(&str, &str)] = &[
    ("ApplicationName", "application_name"),
    ("channelBinding", "channel_binding"),
    // JDBC counts seconds here, as libpq does.
    ("connectTimeout", "connect_timeout"),
    ("currentSchema", "search_path"),
    ("keepalives_count", "keepalives_retries"),
    ("sslMode", "sslmode"),
];

/// Those that change nothing, with the values that are met anyway. An empty list takes any.
const MET_ANYWAY: &[(&str, &[&str])] = &[
    ("client_encoding", &["UTF8", "UTF-8", "unicode", "auto"]),
    ("gssencmode", &["disable", "prefer"]),
    ("ssl_min_protocol_version", &["TLSv1.2", "TLSv1.1", "TLSv1"]),
    ("sslcertmode", &["allow"]),
    ("sslcompression", &["0"]),
    ("sslsni", &["1"]),
    ("uselibpqcompat", &[]),
    // JDBC's tuning of its own client.
    ("prepareThreshold", &[]),
    ("reWriteBatchedInserts", &[]),
    // Supabase's tags for where the string was copied from.
    ("supa", &[]),
    ("workaround", &[]),
];

/// Protections of libpq's that the driver does not have.
const CANNOT_BE_MET: &[&str] =
    &["require_auth", "requirepeer", "ssl_max_protocol_version", "sslcrl", "sslcrldir"];

/// The name under which a parameter is read, or `None` if it changes nothing.
pub(super) fn key_of(parameter: &Parameter) -> Result<Option<&'static str>, String> {
    let given = parameter.key.as_str();
    let key = ALIASES.iter().find(|(alias, _)| *alias == given).map_or(given, |(_, key)| key);
    let known = SUPPORTED.iter().chain(SETTINGS).copied().find(|known| *known == key);
    if let Some(key) = known.or(Limits::key(key)) {
        return Ok(Some(key));
    }
    if let Some((_, met)) = MET_ANYWAY.iter().find(|(name, _)| *name == key) {
        let is_given = |value: &&str| parameter.value.eq_ignore_ascii_case(value.as_bytes());
        return match met.is_empty() || parameter.value.is_empty() || met.iter().any(is_given) {
            true => Ok(None),
            false => Err(format!("`{key}` can only be {} here", met.join(" or "))),
        };
    }
    Err(if CANNOT_BE_MET.contains(&key) {
        format!("`{key}` asks for a protection that this driver does not have")
    } else if parameter.may_be_password {
        "the parameter after the password is unknown; \
         if it is part of the password, quote the password, or in a URL write `&` as %26"
            .into()
    } else if password::may_quote(key) {
        format!("unknown parameter `{key}`")
    } else {
        "expected a `postgres://` URL or `key=value` pairs".into()
    })
}
