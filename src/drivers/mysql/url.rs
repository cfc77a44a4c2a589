//! Reading a URL. No error repeats a part of it that could be a password.

use crate::drivers::password;
use mysql_async::{Opts, OptsBuilder, SslOpts, UrlError};
use std::path::PathBuf;
use url::Url;

const ESCAPE: &str = "Percent-encode any @ / ? # or % in the user, the password or a parameter";
/// These would do nothing, since mysql_async's pool is not used.
const POOL_PARAMETERS: &[&str] = &[
    "pool_min",
    "pool_max",
    "inactive_connection_ttl",
    "ttl_check_interval",
    "conn_ttl",
    "abs_conn_ttl",
    "abs_conn_ttl_jitter",
    "reset_connection",
];

pub(super) fn parse(text: &str) -> Result<Opts, String> {
    let mut url = split(text.trim())?;
    let (mut tls, mut prefers_socket, mut others) = (Tls::default(), false, Vec::new());
    for (name, value) in url.query_pairs().into_owned() {
        if !password::may_quote(&name) || password::is_in_name(&value) {
            return Err(password::misplaced("a parameter of the URL"));
        }
        match name.as_str() {
            // At once, since what follows may be the rest of it.
            "password" => return Err("the URL's parameter password is unknown".to_owned()),
            "ssl-mode" | "ssl_mode" | "sslmode" => tls.set_mode(&value)?,
            "ssl-ca" | "ssl_ca" => tls.authority = Some(value.into()),
            "require_ssl" => tls.require(flag(&name, &value)?),
            "verify_ca" => tls.verify_ca = Some(flag(&name, &value)?),
            "verify_identity" => tls.verify_identity = Some(flag(&name, &value)?),
            "built_in_roots" => tls.built_in_roots = Some(flag(&name, &value)?),
            "prefer_socket" => prefers_socket = flag(&name, &value)?,
            _ if POOL_PARAMETERS.contains(&name.as_str()) => {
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
    Ok(OptsBuilder::from_opts(opts).prefer_socket(prefers_socket).ssl_opts(tls.finish()?).into())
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

fn flag(name: &str, value: &str) -> Result<bool, String> {
    value.parse().map_err(|_| format!("the URL's parameter {name} must be true or false"))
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

/// What the parameters say about TLS, in either of their spellings.
#[derive(Default)]
struct Tls {
    is_required: bool,
    is_disabled: bool,
    /// `ssl-mode=required`, which encrypts and checks nothing.
    only_encrypts: bool,
    verify_ca: Option<bool>,
    verify_identity: Option<bool>,
    built_in_roots: Option<bool>,
    authority: Option<PathBuf>,
}

impl Tls {
    fn require(&mut self, is_required: bool) {
        self.is_required |= is_required;
        self.is_disabled |= !is_required;
    }

    fn set_mode(&mut self, mode: &str) -> Result<(), String> {
        let mode = mode.to_ascii_lowercase().replace('-', "_");
        let is_disabled = matches!(mode.as_str(), "disabled" | "disable");
        match mode.as_str() {
            "required" | "require" => self.only_encrypts = true,
            "verify_ca" => self.verify_identity = self.verify_identity.or(Some(false)),
            "verify_identity" | "verify_full" => {}
            _ if is_disabled => {}
            _ => {
                let modes = "disabled, required, verify_ca or verify_identity";
                return Err(format!("the URL's ssl-mode must be {modes}"));
            }
        }
        self.require(!is_disabled);
        Ok(())
    }

    fn finish(self) -> Result<Option<SslOpts>, String> {
        // To ask for a check of the certificate is to ask for TLS.
        let asks_for_checks = self.authority.is_some()
            || self.verify_ca == Some(true)
            || self.verify_identity == Some(true);
        match (self.is_required || asks_for_checks, self.is_disabled) {
            (false, _) => return Ok(None),
            (true, true) => return Err("the URL both asks for TLS and turns it off".to_owned()),
            (true, false) => {}
        }
        let verifies_ca = self.verify_ca.unwrap_or(asks_for_checks || !self.only_encrypts);
        let has_built_in_roots = self.built_in_roots.unwrap_or(self.authority.is_none());
        Ok(Some(
            SslOpts::default()
                .with_danger_accept_invalid_certs(!verifies_ca)
                .with_danger_skip_domain_validation(self.verify_identity == Some(false))
                .with_disable_built_in_roots(!has_built_in_roots)
                .with_root_certs(self.authority.into_iter().map(Into::into).collect()),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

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
            ("mysql://app:hunter2@db.test?pool_max=3", "Pool::builder"),
            ("mysql://app:hunter2@db.test?ssl-mode=preferred", "ssl-mode must be"),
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
        ] {
            let opts = parse(&format!("mysql://db.test/shop?{parameters}")).unwrap();
            let found = opts.ssl_opts().map(|tls| !tls.accept_invalid_certs());
            assert_eq!(found, Some(verifies), "{parameters}");
        }
    }
}
