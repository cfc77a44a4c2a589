//! What a URL asks of TLS, in the spellings of MySQL's client, JDBC, Prisma, node, Go and mysql_async.
//!
//! The strongest demand counts, and one that another parameter turns off is refused.

use mysql_async::SslOpts;
use serde_json::{Map, Value};
use std::path::PathBuf;

const CONTRADICTION: &str = "the URL both asks for TLS, or a check of it, and turns it off";

#[derive(Default)]
pub(super) struct Tls {
    /// Whether TLS is demanded or forbidden.
    is_on: Option<bool>,
    /// A parameter has asked for TLS in a way that checks the certificate and the name unless told otherwise.
    checks_by_default: bool,
    is_preferred: bool,
    verify_ca: Option<bool>,
    verify_identity: Option<bool>,
    /// `verify_ca` as a mode, which leaves the name out unless that is asked for too.
    excuses_name: bool,
    built_in_roots: Option<bool>,
    authority: Option<PathBuf>,
}

impl Tls {
    /// Takes a parameter, and says whether it is one of these.
    pub(super) fn read(&mut self, name: &str, value: &str) -> Result<bool, String> {
        let word = value.to_ascii_lowercase().replace('-', "_");
        let flag = || super::url::flag(name, value);
        match (name, word.as_str()) {
            ("ssl-mode" | "ssl_mode" | "sslmode" | "sslMode", mode) => self.set_mode(mode)?,
            // To Prisma, `sslcert` is the server's authority.
            ("ssl-ca" | "ssl_ca" | "sslca" | "sslcert", _) => self.authority = Some(value.into()),
            ("ssl", _) if value.trim_start().starts_with('{') => self.read_object(value)?,
            ("tls", "skip_verify") | ("sslaccept", "accept_invalid_certs") => {
                say(&mut self.is_on, true)?;
                say(&mut self.verify_ca, false)?;
            }
            ("tls", "preferred") => self.is_preferred = true,
            ("sslaccept", "strict") => self.set_mode("verify_identity")?,
            ("sslaccept", _) => {
                return Err("the URL's sslaccept must be strict or accept_invalid_certs".to_owned());
            }
            ("require_ssl" | "ssl" | "tls", _) => {
                say(&mut self.is_on, flag()?)?;
                self.checks_by_default = true;
            }
            ("useSSL", _) => say(&mut self.is_on, flag()?)?,
            ("requireSSL", _) if flag()? => say(&mut self.is_on, true)?,
            ("requireSSL", _) => {}
            ("verifyServerCertificate" | "ssl_verify_cert", _) if flag()? => {
                self.set_mode("verify_ca")?;
            }
            ("verify_ca" | "verifyServerCertificate" | "ssl_verify_cert", _) => {
                say(&mut self.verify_ca, flag()?)?;
            }
            ("verify_identity" | "ssl_verify_identity", _) => {
                say(&mut self.verify_identity, flag()?)?;
            }
            ("built_in_roots", _) => self.built_in_roots = Some(flag()?),
            ("enabledTLSProtocols" | "tlsVersions", list) if list.contains("tlsv1.2") => {}
            ("enabledTLSProtocols" | "tlsVersions", _) => return Err(only_from_1_2(name)),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn set_mode(&mut self, mode: &str) -> Result<(), String> {
        match mode {
            "disabled" | "disable" => return say(&mut self.is_on, false),
            "preferred" | "prefer" => {
                self.is_preferred = true;
                return Ok(());
            }
            "required" | "require" => {}
            "verify_ca" => {
                say(&mut self.verify_ca, true)?;
                self.excuses_name = true;
            }
            "verify_identity" | "verify_full" => say(&mut self.verify_identity, true)?,
            _ => {
                let modes = "disabled, preferred, required, verify_ca or verify_identity";
                return Err(format!("the URL's ssl-mode must be {modes}"));
            }
        }
        say(&mut self.is_on, true)
    }

    /// node's mysql2 takes the options of its TLS library as JSON.
    fn read_object(&mut self, json: &str) -> Result<(), String> {
        let object: Map<String, Value> =
            serde_json::from_str(json).or(Err("the URL's parameter ssl is not valid JSON"))?;
        self.checks_by_default = true;
        for (key, value) in &object {
            match (key.as_str(), value) {
                ("rejectUnauthorized", Value::Bool(true)) => self.set_mode("verify_identity")?,
                ("rejectUnauthorized", Value::Bool(false)) => say(&mut self.verify_ca, false)?,
                ("minVersion", _)
                    if ["TLSv1", "TLSv1.1", "TLSv1.2"].iter().any(|it| value == it) => {}
                ("minVersion", _) => return Err(only_from_1_2("minVersion")),
                _ => {
                    let known = "rejectUnauthorized, as true or false, and minVersion";
                    return Err(format!("the URL's parameter ssl can only have {known}"));
                }
            }
        }
        say(&mut self.is_on, true)
    }

    /// The options, and whether a server that has no TLS will do all the same.
    pub(super) fn finish(mut self) -> Result<(Option<SslOpts>, bool), String> {
        if self.verify_identity == Some(true) {
            say(&mut self.verify_ca, true)?;
        }
        // To ask for a check of the certificate is to ask for TLS.
        if self.authority.is_some() || self.verify_ca == Some(true) {
            say(&mut self.is_on, true)?;
        }
        let is_optional = self.is_on.is_none() && self.is_preferred && cfg!(feature = "rustls");
        if self.is_on != Some(true) && !is_optional {
            return Ok((None, false));
        }
        let verifies_ca =
            self.verify_ca.unwrap_or(self.checks_by_default || self.authority.is_some());
        let has_built_in_roots = self.built_in_roots.unwrap_or(self.authority.is_none());
        let verifies_name =
            self.verify_identity.unwrap_or(self.checks_by_default || !self.excuses_name);
        let options = SslOpts::default()
            .with_danger_accept_invalid_certs(!verifies_ca)
            .with_danger_skip_domain_validation(!verifies_name)
            .with_disable_built_in_roots(!has_built_in_roots)
            .with_root_certs(self.authority.into_iter().map(Into::into).collect());
        Ok((Some(options), is_optional))
    }
}

fn say(choice: &mut Option<bool>, value: bool) -> Result<(), String> {
    if choice.replace(value) == Some(!value) { Err(CONTRADICTION.to_owned()) } else { Ok(()) }
}

fn only_from_1_2(name: &str) -> String {
    format!("the URL's {name} cannot be met: the driver takes both TLS 1.2 and 1.3")
}
