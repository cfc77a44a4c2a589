//! Turns a connection string's parameters into a `Config` and TLS parameters.

use std::collections::BTreeMap;
use std::error::Error;

use tokio_postgres::Config;
use tokio_postgres::config::Host;

use super::syntax::{self, Parameter};
use super::tls::{Mode, TlsParameters};
use crate::drivers::password;

/// The parameters that mean something here.
const SUPPORTED: &[&str] = &[
    "application_name",
    "channel_binding",
    "connect_timeout",
    "dbname",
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
    "schema",
    "ssl",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslnegotiation",
    "sslrootcert",
    "supa",
    "target_session_attrs",
    "tcp_user_timeout",
    "user",
];

/// Parameters of Prisma, pgx and JDBC, and the setting that does the same here.
const ELSEWHERE: &[(&str, &str)] = &[
    ("connection_limit", "`max_size` on `Pool::builder`"),
    ("currentSchema", "`schema`"),
    ("max_connection_lifetime", "`max_lifetime` on `Pool::builder`"),
    ("max_idle_connection_lifetime", "`idle_timeout` on `Pool::builder`"),
    ("pool_max_conn_idle_time", "`idle_timeout` on `Pool::builder`"),
    ("pool_max_conn_lifetime", "`max_lifetime` on `Pool::builder`"),
    ("pool_max_conns", "`max_size` on `Pool::builder`"),
    ("pool_min_conns", "`min_idle` on `Pool::builder`"),
    ("pool_timeout", "`checkout_timeout` on `Pool::builder`"),
    ("search_path", "`options=-c search_path=..`"),
    ("socket_timeout", "`statement_timeout` on `Pool::builder`"),
    ("sslaccept", "`sslmode`"),
    ("statement_cache_size", "`statement_cache` on the driver"),
];

/// The parameters that have a value.
pub(crate) type Values = BTreeMap<&'static str, Vec<u8>>;

/// The last part says whether a proxy pools by transaction, if the text does.
type Reading = (Config, TlsParameters, Option<bool>);

pub(super) fn read(text: &str) -> Result<Reading, String> {
    let text = text.trim();
    // Most likely an unset variable, which should not mean "the local server".
    if text.is_empty() {
        return Err("the connection string is empty".into());
    }
    values(text).and_then(interpret).map_err(|cause| blame(text, cause))
}

/// Replaces an error that may quote a piece of a badly escaped password.
pub(super) fn blame(text: &str, cause: String) -> String {
    if syntax::has_late_at_sign(text) { syntax::ESCAPE_THE_PASSWORD.into() } else { cause }
}

pub(super) fn values(text: &str) -> Result<Values, String> {
    // As in libpq, the last mention of a key wins, and an empty value unsets it.
    let mut values = Values::new();
    for parameter in syntax::split(text)? {
        values.insert(supported_key(&parameter)?, parameter.value);
    }
    values.retain(|_, value| !value.is_empty());
    Ok(values)
}

pub(super) fn interpret(values: Values) -> Result<Reading, String> {
    let mut tls = TlsParameters { reads_default_root: true, ..TlsParameters::default() };
    let (mut password, mut schema, mut is_behind_pooler) = (None, None, None);
    let (mut for_config, has_password) = (String::new(), values.contains_key("password"));
    for (key, value) in values {
        if value.contains(&0) {
            return Err(format!("`{key}` contains a zero byte"));
        }
        if key == "password" {
            password = Some(value);
            continue;
        }
        let value = String::from_utf8(value).map_err(|_| format!("`{key}` is not UTF-8"))?;
        if key != "options" && value.contains("password=") {
            return Err(format!(
                "`{key}` runs on into the password: separate them with `&` or a space"
            ));
        }
        let holds_password = match key {
            "host" => value.split(',').any(password::is_in_host),
            "user" => password::is_in_user(&value, has_password),
            "options" | "application_name" => password::is_in_text(&value),
            _ => password::is_in_name(&value),
        };
        if holds_password {
            return Err(password::misplaced(&format!("`{key}`")));
        }
        match key {
            "pgbouncer" => is_behind_pooler = Some(flag(key, &value)?),
            "schema" => schema = Some(value),
            // Supabase's tag for where the string was copied from.
            "supa" => {}
            // libpq takes it from JDBC. `sslmode` sorts after it, and so has the last word.
            "ssl" => {
                tls.mode = Some(if flag(key, &value)? { Mode::Require } else { Mode::Disable })
            }
            "sslmode" => tls.mode = Some(Mode::parse(&value)?),
            "sslrootcert" => tls.root_cert = Some(value),
            "sslcert" => tls.cert = Some(value),
            "sslkey" => tls.key = Some(value),
            _ => {
                let escaped = value.replace('\\', r"\\").replace('\'', r"\'");
                for_config.push_str(&format!("{key}='{escaped}' "));
            }
        }
    }

    // Its errors name the key and never the value.
    let mut config = for_config
        .parse::<Config>()
        .map_err(|error| error.source().unwrap_or(&error).to_string())?;
    if let Some(password) = password {
        config.password(password);
    }
    match schema {
        // It is the default, and Prisma writes it into every URL.
        Some(schema) if is_behind_pooler == Some(true) && schema == "public" => {}
        Some(_) if is_behind_pooler == Some(true) => return Err(SCHEMA_BEHIND_POOLER.into()),
        Some(schema) => {
            let options = config.get_options().unwrap_or_default();
            let options = format!("{options} -c search_path={}", as_option(&schema));
            config.options(options.trim_start());
        }
        None => {}
    }
    Ok((config, tls, is_behind_pooler))
}

/// Settings that were built in code may have been read from a mistyped string too.
pub(super) fn check_names(config: &Config) -> Result<(), String> {
    let is_in_host = |host: &Host| match host {
        Host::Tcp(name) => password::is_in_host(name),
        #[cfg(unix)]
        Host::Unix(path) => password::is_in_name(&path.to_string_lossy()),
    };
    let mut names = config.get_user().into_iter().chain(config.get_dbname());
    match config.get_hosts().iter().any(is_in_host) || names.any(password::is_in_name) {
        true => Err(password::misplaced("`host`, `user` or `dbname`")),
        false => Ok(()),
    }
}

const SCHEMA_BEHIND_POOLER: &str = "`schema` cannot be kept behind a transaction pooler. \
    Use `ALTER ROLE .. SET search_path` on the server";

fn flag(key: &str, value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err(format!("`{key}` must be true or false")),
    }
}

/// Quotes a name, and then escapes it for `options`.
fn as_option(name: &str) -> String {
    escape_option(&format!("\"{}\"", name.replace('"', "\"\"")))
}

/// The server splits `options` at spaces.
pub(crate) fn escape_option(value: &str) -> String {
    let escape = |c: char| (c == '\\' || c.is_ascii_whitespace() || c == '\x0b').then_some('\\');
    value.chars().flat_map(|c| escape(c).into_iter().chain([c])).collect()
}

fn supported_key(parameter: &Parameter) -> Result<&'static str, String> {
    let key = match parameter.key.as_str() {
        // libpq's name for it.
        "keepalives_count" => "keepalives_retries",
        key => key,
    };
    match SUPPORTED.iter().find(|&&supported| supported == key) {
        Some(supported) => Ok(supported),
        None if let Some((key, setting)) = ELSEWHERE.iter().find(|(other, _)| *other == key) => {
            Err(format!("`{key}` is not read here: use {setting}"))
        }
        None if parameter.may_be_password => Err("the parameter after the password is unknown; \
            if it is part of the password, quote the password, or in a URL write `&` as %26"
            .into()),
        None if password::may_quote(key) => Err(format!("unknown parameter `{key}`")),
        None => Err("expected a `postgres://` URL or `key=value` pairs".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_gives_the_same_config_as_plain_pairs() {
        let cases = [
            ("postgres://u:p@h:1/d", "user=u password=p host=h port=1 dbname=d"),
            (" postgresql://h/d\r\n", "host=h dbname=d"),
            ("postgres://u:a%40b%2F%25@h", "user=u password=a@b/% host=h"),
            ("postgres://u:a:b#c+d@h", "user=u password=a:b#c+d host=h"),
            ("postgres://[::1]:1,[::2]/d", "host=::1,::2 port=1,5432 dbname=d"),
            ("postgres://a,b?port=7", "host=a,b port=7"),
            ("postgres://%2Frun%2Fpg:7/d", "host=/run/pg port=7 dbname=d"),
            ("postgres://u@/d?host=/run/pg", "user=u host=/run/pg dbname=d"),
            ("postgres://a:7?host=b&", "host=b port=7"),
            ("postgres://h:1?user=me@corp", "host=h port=1 user=me@corp"),
            ("postgres://?options=-c%20a%3D%27b%5C", r"options='-c a=\'b\\'"),
            ("postgres://", ""),
            ("host = h\n\tport = 1\n", "host=h port=1"),
            (r"password='a \'b\' \\'", r"password=a\ \'b\'\ \\"),
            ("password=a://b user=''", "password=a://b"),
            ("host=a host=b keepalives_count=2", "host=b keepalives_retries=2"),
        ];
        for (text, plain) in cases {
            assert_eq!(read(text).unwrap().0, plain.parse().unwrap(), "{text}");
        }
    }

    #[test]
    fn a_password_may_be_any_bytes() {
        let (config, ..) = read("postgres://u:%FF@h").unwrap();
        assert_eq!(config.get_password(), Some(&[0xFF][..]));
    }

    #[test]
    fn tls_parameters_are_taken_out() {
        let url = "postgres://h?sslmode=verify-ca&sslrootcert=%2Fa&sslcert=b&sslkey=c";
        let expected = TlsParameters {
            mode: Some(Mode::VerifyCa),
            root_cert: Some("/a".into()),
            cert: Some("b".into()),
            key: Some("c".into()),
            reads_default_root: true,
            is_of_sqlx: false,
        };
        assert_eq!(read(url).unwrap().1, expected);
    }

    #[test]
    fn errors_name_the_cause_and_no_piece_of_the_password() {
        let cases = [
            (" \n", "empty"),
            ("mysql://u:XX@h", "`mysql`"),
            ("u:XX://XX@h", "scheme"),
            ("postgres:/u:XX@h/d?sslmode=require", "`postgres://` URL"),
            ("postgres://u:XX@h?colour=red", "`colour`"),
            ("password='XX' colour=red", "`colour`"),
            ("postgres://u:XX@h:99999", "`port`"),
            ("postgres://u:XX", "`port`"),
            ("postgres://u:XX@[::1", "IPv6"),
            ("postgres://u:XX@::1", "IPv6"),
            ("postgres://u:XX@h?sslmode=on", "`sslmode`"),
            ("postgres://u:XX@XX@h", "unescaped"),
            ("postgres://u:XX/XX@h", "unescaped"),
            ("postgres://u:12/XX@h", "unescaped"),
            ("postgres://u:12?XX=XX@h", "unescaped"),
            ("postgres://u:XX@XX?XX=XX@h", "unescaped"),
            ("postgres://u:XX%XX@h", "`%` in its password"),
            ("postgres://u:XX%00@h", "zero byte"),
            ("postgres://h?password=XX&XX", "%26"),
            ("postgres://h?password=XX&XX=XX", "%26"),
            ("password=XX XX", "single quotes"),
            ("password=XX XX=XX", "quote the password"),
            ("password='XX'XX=XX'", "quote the password"),
            ("password='XX", "closing quote"),
            ("user= password=XX", "no value"),
        ];
        for (text, cause) in cases {
            let error = read(text).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
            assert!(!error.contains("XX"), "{text}: {error}");
        }
    }
}
