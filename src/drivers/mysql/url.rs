//! Reading a URL. No error repeats a part of it that could be a password.

use super::tls::Tls;
use crate::drivers::limits::Limits;
use crate::drivers::password;
use mysql_async::{Opts, OptsBuilder, UrlError};
use url::Url;

const ESCAPE: &str = "Percent-encode any @ / ? # or % in the user, the password or a parameter";
/// These would do nothing, since mysql_async's pool is not used.
const POOL_PARAMETERS: &[&str] = &[
    "inactive_connection_ttl",
    "ttl_check_interval",
    "conn_ttl",
    "abs_conn_ttl",
    "abs_conn_ttl_jitter",
    "reset_connection",
];

/// Parameters that change nothing, with the values that are met anyway. An empty list takes any.
const MET_ANYWAY: &[(&str, &[&str])] = &[
    ("charset", UTF8),
    ("characterEncoding", UTF8),
    ("encoding", UTF8),
    ("allowPublicKeyRetrieval", &["true"]),
    ("allowMultiQueries", &["true"]),
    ("multiStatements", &["true"]),
    ("multipleStatements", &["true"]),
    // The pool always replaces a lost connection, and never hides that state went with it.
    ("autoReconnect", &[]),
    ("reconnect", &[]),
    // These say how other languages' clients convert values.
    ("parseTime", &[]),
    ("serverTimezone", &[]),
    ("useUnicode", &[]),
];
const UTF8: &[&str] = &["utf8mb4", "utf8", "UTF-8", "utf8mb4,utf8"];

/// All that a URL says.
pub(super) struct Reading {
    pub(super) opts: Opts,
    /// A server that has no TLS will do, though `opts` asks for it.
    pub(super) is_tls_optional: bool,
    pub(super) limits: Limits,
}

pub(super) fn parse(text: &str) -> Result<Reading, String> {
    let mut url = split(text.trim())?;
    let (mut tls, mut limits) = (Tls::default(), Limits::default());
    let (mut prefers_socket, mut setup, mut others) = (false, Vec::new(), Vec::new());
    for (name, value) in url.query_pairs().into_owned() {
        if !password::may_quote(&name) || password::is_in_name(&value) {
            return Err(password::misplaced("a parameter of the URL"));
        }
        match name.as_str() {
            // At once, since what follows may be the rest of it.
            "password" => return Err("the URL's parameter password is unknown".to_owned()),
            "prefer_socket" => prefers_socket = flag(&name, &value)?,
            "collation" => setup.push(set_collation(&value)?),
            name if tls.read(name, &value)? => {}
            name if Limits::key(name).is_some() => limits.add(name, &value)?,
            name if let Some((_, met)) = MET_ANYWAY.iter().find(|(key, _)| *key == name) => {
                if !met.is_empty() && !met.iter().any(|it| it.eq_ignore_ascii_case(&value)) {
                    return Err(format!("the URL's parameter {name} can only be {} here", met[0]));
                }
            }
            name if POOL_PARAMETERS.contains(&name) => {
                return Err(format!(
                    "the URL's parameter {name} is for mysql_async's own pool. Use Pool::builder's settings instead"
                ));
            }
            _ => others.push((name, value)),
        }
    }
    url.query_pairs_mut().clear().extend_pairs(others);
    let opts = Opts::from_url(url.as_str()).map_err(explain)?;
    if opts.user().is_some_and(|user| password::is_in_user(user, opts.pass().is_some())) {
        return Err(password::misplaced("the URL's user"));
    }
    let (tls, is_tls_optional) = tls.finish()?;
    // A Unix socket has no TLS to offer.
    let tls = tls.filter(|_| !is_tls_optional || (opts.socket().is_none() && !prefers_socket));
    let opts =
        OptsBuilder::from_opts(opts).prefer_socket(prefers_socket).setup(setup).ssl_opts(tls);
    Ok(Reading { opts: opts.into(), is_tls_optional, limits })
}

fn set_collation(name: &str) -> Result<String, String> {
    let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    match is_word && name.starts_with("utf8mb4_") {
        true => Ok(format!("SET NAMES utf8mb4 COLLATE {name}")),
        false => Err("the URL's collation must be one of utf8mb4's".to_owned()),
    }
}

fn split(text: &str) -> Result<Url, String> {
    let is_known =
        |scheme: &str| ["mysql", "mariadb"].iter().any(|known| scheme.eq_ignore_ascii_case(known));
    let Some((_, rest)) = text.split_once("://").filter(|(scheme, _)| is_known(scheme)) else {
        return Err("the URL must begin with mysql:// or mariadb://".to_owned());
    };
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // Otherwise a piece of the password would pass for a host, a database or a parameter.
    if tail.contains(['@', '#']) {
        return Err(format!("the URL has a reserved character out of place. {ESCAPE}"));
    }
    if authority.rsplit('@').next().is_some_and(|hosts| hosts.contains(',')) {
        return Err("the URL names several hosts. Name one, such as a load balancer".to_owned());
    }
    let url = Url::parse(&format!("mysql://{rest}"))
        .map_err(|cause| format!("the URL cannot be read: {cause}"))?;
    if url.host_str().is_none_or(str::is_empty) {
        return Err("the URL names no host".to_owned());
    }
    Ok(url)
}

pub(super) fn flag(name: &str, value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err(format!("the URL's parameter {name} must be true or false")),
    }
}

fn explain(error: UrlError) -> String {
    match error {
        UrlError::InvalidParamValue { param, .. } => {
            format!("the URL's parameter {param} has an invalid value")
        }
        UrlError::UnknownParameter { param } => format!("the URL's parameter {param} is unknown"),
        other => format!("the URL cannot be read: {other}"),
    }
}

#[cfg(test)]
mod tests {
    fn parse(url: &str) -> Result<mysql_async::Opts, String> {
        super::parse(url).map(|reading| reading.opts)
    }

    #[test]
    fn either_scheme_is_read_despite_whitespace_and_escapes() {
        for scheme in ["mysql", "mariadb", "MySQL"] {
            let opts = parse(&format!(" {scheme}://app:p%40ss%2F%23@db.test/shop\n")).unwrap();
            assert_eq!((opts.ip_or_hostname(), opts.tcp_port()), ("db.test", 3306));
            assert_eq!((opts.user(), opts.pass()), (Some("app"), Some("p@ss/#")));
            assert_eq!(opts.db_name(), Some("shop"));
        }
    }

    #[test]
    fn a_socket_is_preferred_only_on_request() {
        assert!(!parse("mysql://db.test").unwrap().prefer_socket());
        assert!(parse("mysql://db.test?prefer_socket=true").unwrap().prefer_socket());
    }

    #[test]
    fn errors_name_the_cause_and_never_the_password() {
        for (url, cause) in [
            ("postgres://app:hunter2@db.test", "must begin with"),
            ("hunter2:x@db.test", "must begin with"),
            ("mysql://app:1/hunter2@db.test/shop", "Percent-encode"),
            ("mysql://app:1?hunter2@db.test/shop", "Percent-encode"),
            ("mysql://app:1#hunter2@db.test/shop", "Percent-encode"),
            ("mysql://app:hunter2@db.test:port/shop", "invalid port"),
            ("mysql://app:hunter2", "invalid port"),
            ("mysql:///shop", "no host"),
            ("mysql://app:hunter2@a.test,b.test/shop", "several hosts"),
            ("mysql://db.test?password=hunter2", "password is unknown"),
            ("mysql://db.test?tcp_nodelay=hunter2", "tcp_nodelay has an invalid value"),
            ("mysql://app:hunter2@db.test?conn_ttl=3", "Pool::builder"),
            ("mysql://app:hunter2@db.test?ssl-mode=maybe", "ssl-mode must be"),
            ("mysql://app:hunter2@db.test?sslaccept=strict&useSSL=false", "turns it off"),
            ("mysql://app:hunter2@db.test?sslMode=VERIFY_IDENTITY&verify_ca=false", "turns it off"),
            ("mysql://app:hunter2@db.test?ssl={\"ciphers\":\"hunter2\"}", "can only have"),
            ("mysql://app:hunter2@db.test?ssl={\"minVersion\":\"TLSv1.3\"}", "cannot be met"),
            ("mysql://app:hunter2@db.test?ssl={hunter2", "not valid JSON"),
            ("mysql://app:hunter2@db.test?charset=latin1", "charset can only be utf8mb4"),
            ("mysql://app:hunter2@db.test?collation=utf8mb4_bin;hunter2", "one of utf8mb4's"),
            ("mysql://app:hunter2@db.test?allowPublicKeyRetrieval=false", "can only be true"),
            ("mysql://app:hunter2@db.test?ssl-mode=required&require_ssl=false", "turns it off"),
        ] {
            let error = parse(url).map(drop).unwrap_err();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{url}: {error}");
        }
    }

    #[test]
    fn each_way_to_ask_for_tls_turns_it_on() {
        for (parameters, verifies) in [
            ("require_ssl=true", true),
            ("require_ssl=true&verify_ca=false", false),
            ("verify_ca=true", true),
            ("verify_identity=true", true),
            ("ssl-mode=REQUIRED", false),
            ("ssl-mode=REQUIRED&ssl-ca=ca.pem", true),
            ("sslmode=verify-full", true),
            ("ssl-ca=ca.pem", true),
            ("sslaccept=strict", true),
            ("sslaccept=accept_invalid_certs", false),
            (r#"ssl={"rejectUnauthorized":true}"#, true),
            ("ssl=%7B%22minVersion%22%3A%22TLSv1.2%22%7D", true),
            (r#"ssl={"rejectUnauthorized":false}"#, false),
            ("useSSL=true", false),
            ("useSSL=true&verifyServerCertificate=true", true),
            ("sslMode=VERIFY_IDENTITY&enabledTLSProtocols=TLSv1.2,TLSv1.3", true),
            ("ssl-mode=required&sslaccept=strict", true),
            ("ssl-mode=preferred&tls=true", true),
            ("tls=skip-verify", false),
        ] {
            let opts = parse(&format!("mysql://db.test/shop?{parameters}")).unwrap();
            let found = opts.ssl_opts().map(|tls| !tls.accept_invalid_certs());
            assert_eq!(found, Some(verifies), "{parameters}");
        }
    }

    #[test]
    fn a_parameter_that_checks_only_the_authority_weakens_no_other() {
        let checks_name = |parameters: &str| {
            let opts = parse(&format!("mysql://db.test/shop?ssl-ca=ca.pem&{parameters}")).unwrap();
            !opts.ssl_opts().unwrap().skip_domain_validation()
        };
        for weak in ["ssl_verify_cert=true", "verifyServerCertificate=true", "ssl-mode=verify_ca"] {
            assert!(!checks_name(weak) && !checks_name(&format!("{weak}&useSSL=true")), "{weak}");
            for strong in ["tls=true", "ssl=true", "require_ssl=true", "ssl={}", "sslaccept=strict"]
            {
                assert!(checks_name(&format!("{weak}&{strong}")), "{weak}, then {strong}");
                assert!(checks_name(&format!("{strong}&{weak}")), "{strong}, then {weak}");
            }
        }
        assert!(!checks_name("require_ssl=true&verify_identity=false"));
    }
}
