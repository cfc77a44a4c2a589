//! Turns a connection string's parameters into a `Config` and TLS parameters.

use std::collections::BTreeMap;
use std::error::Error;

use tokio_postgres::Config;
use tokio_postgres::config::Host;

use super::hosts::Wanted;
use super::parameters::{SETTINGS, key_of};
use super::syntax;
use super::tls::{Mode, TlsParameters};
use crate::drivers::limits::Limits;
use crate::drivers::password;

/// The parameters that have a value.
pub(crate) type Values = BTreeMap<&'static str, Vec<u8>>;

/// All that a connection string says.
pub(super) struct Reading {
    pub(super) config: Config,
    pub(super) tls: TlsParameters,
    pub(super) wanted: Wanted,
    pub(super) hints: Hints,
}

/// What it says of other things than the login.
#[derive(Clone, Default)]
pub(in crate::drivers) struct Hints {
    /// Whether a proxy pools by transaction.
    pub(in crate::drivers) is_behind_pooler: Option<bool>,
    pub(in crate::drivers) statement_cache: Option<usize>,
    pub(in crate::drivers) limits: Limits,
}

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
        if let Some(key) = key_of(&parameter)? {
            values.insert(key, parameter.value);
        }
    }
    values.retain(|_, value| !value.is_empty());
    Ok(values)
}

pub(super) fn interpret(mut values: Values) -> Result<Reading, String> {
    if let Some((key, _)) = values.iter().find(|(_, value)| value.contains(&0)) {
        return Err(format!("`{key}` contains a zero byte"));
    }
    let password = values.remove("password");
    let text = |(key, value)| Ok((key, as_text(key, value, password.is_some())?));
    let mut texts: Texts = values.into_iter().map(text).collect::<Result<_, String>>()?;
    let tls = take_tls(&mut texts)?;
    let wanted = texts.remove("target_session_attrs").map_or(Ok(Wanted::Any), Wanted::parse)?;
    let pgbouncer = texts.remove("pgbouncer");
    let is_behind_pooler = pgbouncer.map(|it| flag("pgbouncer", &it)).transpose()?;
    move_settings_to_options(&mut texts, is_behind_pooler == Some(true))?;
    let statement_cache = texts.remove("statement_cache_size").map(|it| it.parse()).transpose();
    let statement_cache = statement_cache.or(Err("`statement_cache_size` must be a number"))?;
    if let Some(fallback) = texts.remove("fallback_application_name")
        && texts.get("options").is_none_or(|options| !options.contains("application_name"))
    {
        texts.entry("application_name").or_insert(fallback);
    }

    let (mut for_config, mut limits) = (String::new(), Limits::default());
    for (key, value) in texts {
        // libpq's `connect_timeout` is for each host, and not for the pool.
        if key != "connect_timeout" && Limits::key(key).is_some() {
            limits.add(key, &value)?;
        } else {
            let escaped = value.replace('\\', r"\\").replace('\'', r"\'");
            for_config.push_str(&format!("{key}='{escaped}' "));
        }
    }
    // Its errors name the key and never the value.
    let mut config = for_config
        .parse::<Config>()
        .map_err(|error| error.source().unwrap_or(&error).to_string())?;
    if let Some(password) = password {
        config.password(password);
    }
    Ok(Reading { config, tls, wanted, hints: Hints { is_behind_pooler, statement_cache, limits } })
}

/// Values that are known to be UTF-8, and to hold no password.
type Texts = BTreeMap<&'static str, String>;

fn as_text(key: &str, value: Vec<u8>, has_password: bool) -> Result<String, String> {
    let value = String::from_utf8(value).map_err(|_| format!("`{key}` is not UTF-8"))?;
    if key != "options" && value.contains("password=") {
        return Err(format!(
            "`{key}` runs on into the password: separate them with `&` or a space"
        ));
    }
    let holds_password = match key {
        "host" => value.split(',').any(password::is_in_host),
        "user" => password::is_in_user(&value, has_password),
        "options" | "application_name" | "fallback_application_name" => {
            password::is_in_text(&value)
        }
        _ => password::is_in_name(&value),
    };
    if holds_password { Err(password::misplaced(&format!("`{key}`"))) } else { Ok(value) }
}

/// Several parameters can ask for TLS, and the strongest of them counts.
fn take_tls(texts: &mut Texts) -> Result<TlsParameters, String> {
    let (mut modes, mut has_waiver, mut is_off_by_default) = (Vec::new(), false, false);
    for key in ["sslmode", "ssl", "requiressl", "sslaccept"] {
        let Some(value) = texts.remove(key).map(|it| it.to_ascii_lowercase()) else { continue };
        match (key, value.as_str()) {
            // node-postgres's name for encryption with no check of the certificate.
            ("sslmode" | "ssl", "no-verify") => {
                has_waiver = true;
                modes.push(Mode::Require);
            }
            ("ssl" | "requiressl", "true" | "1") => modes.push(Mode::Require),
            ("ssl", "false" | "0") => is_off_by_default = true,
            ("requiressl", "false" | "0") | ("sslaccept", "accept_invalid_certs") => {}
            ("sslaccept", "strict") => modes.push(Mode::VerifyFull),
            ("sslmode", mode) => modes.push(Mode::parse(mode)?),
            ("ssl", mode) if let Ok(mode) = Mode::parse(mode) => modes.push(mode),
            ("sslaccept", _) => {
                return Err("`sslaccept` must be strict or accept_invalid_certs".into());
            }
            _ => return Err(format!("`{key}` must be true or false")),
        }
    }
    let mode = modes.iter().copied().max().or(is_off_by_default.then_some(Mode::Disable));
    if (modes.contains(&Mode::Disable) && mode >= Some(Mode::Require))
        || (has_waiver && mode > Some(Mode::Require))
    {
        return Err("`sslmode` turns off what `ssl`, `requiressl` or `sslaccept` asks for".into());
    }
    Ok(TlsParameters {
        mode,
        root_cert: texts.remove("sslrootcert"),
        cert: texts.remove("sslcert"),
        key: texts.remove("sslkey"),
        reads_default_root: !has_waiver,
        is_of_sqlx: false,
    })
}

/// As options of the login, they are what a reset returns to.
fn move_settings_to_options(texts: &mut Texts, is_behind_pooler: bool) -> Result<(), String> {
    // Behind a pooler `public` is let pass: it is the default, and Prisma writes it into every URL.
    let schema = texts.remove("schema").filter(|it| !is_behind_pooler || it != "public");
    if let Some(schema) = schema {
        texts.entry("search_path").or_insert(format!("\"{}\"", schema.replace('"', "\"\"")));
    }
    for &key in SETTINGS {
        // There the pool's own `statement_timeout` takes its place.
        if is_behind_pooler && key == "statement_timeout" {
            continue;
        }
        let Some(value) = texts.remove(key) else { continue };
        if is_behind_pooler {
            let named = if key == "search_path" { "`schema` or `search_path`" } else { key };
            return Err(format!(
                "{named} cannot be kept behind a transaction pooler. \
                 Use `ALTER ROLE .. SET {key}` on the server"
            ));
        }
        let options = texts.entry("options").or_default();
        *options = format!("{options} -c {key}={}", escape_option(&value)).trim_start().to_owned();
    }
    Ok(())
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

fn flag(key: &str, value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err(format!("`{key}` must be true or false")),
    }
}

/// The server splits `options` at spaces.
pub(crate) fn escape_option(value: &str) -> String {
    let escape = |c: char| (c == '\\' || c.is_ascii_whitespace() || c == '\x0b').then_some('\\');
    value.chars().flat_map(|c| escape(c).into_iter().chain([c])).collect()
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
            ("host=h gssencmode=disable client_encoding=utf-8 sslsni=1 workaround=x", "host=h"),
            ("ApplicationName=a connectTimeout=3", "application_name=a connect_timeout=3"),
            ("fallback_application_name=f", "application_name=f"),
            ("fallback_application_name=f application_name=a", "application_name=a"),
            ("options=-ca=1 statement_timeout=5s", "options='-ca=1 -c statement_timeout=5s'"),
            ("currentSchema='a, b'", r"options='-c search_path=a,\\ b'"),
        ];
        for (text, plain) in cases {
            assert_eq!(read(text).unwrap().config, plain.parse().unwrap(), "{text}");
        }
    }

    #[test]
    fn a_password_may_be_any_bytes() {
        let config = read("postgres://u:%FF@h").unwrap().config;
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
        assert_eq!(read(url).unwrap().tls, expected);
    }

    #[test]
    fn the_strongest_demand_for_tls_counts() {
        for (text, mode) in [
            ("sslmode=no-verify", Mode::Require),
            ("ssl=require", Mode::Require),
            ("ssl=true sslmode=prefer", Mode::Require),
            ("ssl=true sslmode=verify-ca", Mode::VerifyCa),
            ("ssl=false sslmode=require", Mode::Require),
            ("ssl=false", Mode::Disable),
            ("requiressl=1", Mode::Require),
            ("sslaccept=strict sslmode=require", Mode::VerifyFull),
            ("sslaccept=accept_invalid_certs sslmode=verify-ca", Mode::VerifyCa),
        ] {
            assert_eq!(read(text).unwrap().tls.mode, Some(mode), "{text}");
        }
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
            ("postgres://u:XX@h?gssencmode=require", "`gssencmode` can only be"),
            ("postgres://u:XX@h?client_encoding=LATIN1", "`client_encoding` can only be"),
            ("postgres://u:XX@h?ssl_min_protocol_version=TLSv1.3", "can only be TLSv1.2"),
            ("postgres://u:XX@h?require_auth=scram-sha-256", "`require_auth` asks for"),
            ("postgres://u:XX@h?ssl=true&sslmode=disable", "turns off"),
            ("postgres://u:XX@h?sslaccept=strict&sslmode=no-verify", "turns off"),
            ("postgres://u:XX@h?target_session_attrs=XX", "`target_session_attrs` must be"),
            ("postgres://u:XX@h?connection_limit=XX", "`connection_limit` must be"),
            ("postgres://u:XX@h?pgbouncer=true&lock_timeout=1", "SET lock_timeout"),
        ];
        for (text, cause) in cases {
            let error = read(text).map(drop).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
            assert!(!error.contains("XX"), "{text}: {error}");
        }
    }
}
