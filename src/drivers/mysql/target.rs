//! Where to connect, and as whom.

use super::catalog::Catalog;
use super::error::{Cause, MySqlError};
use super::session::SetUp;
use super::side_connection::SideConnection;
use super::url::Reading;
use crate::driver::Server;
use crate::drivers::credentials::{Credentials, CredentialsHook};
use crate::drivers::limits::Limits;
use crate::drivers::{defaults, password};
use mysql_async::{Conn, DriverError, Opts, OptsBuilder};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// mysql_async 0.37 excuses a wrong name only if rustls's error has this word, which newer versions
/// of rustls leave out. They quote the name that was expected, so asking for this one brings it back.
/// The chain is checked first, and any other error still stands.
const ANY_NAME: &str = "NotValidForName";

#[derive(Clone)]
pub(super) struct Target {
    /// Without the user's set-up, which mysql_async would not repeat after a reset.
    opts: Opts,
    is_tls_optional: bool,
    pub(super) limits: Limits,
    pub(super) set_up: SetUp,
    pub(super) credentials: Option<CredentialsHook>,
    pub(super) side: Arc<SideConnection<Conn>>,
    pub(super) catalog: Arc<Catalog>,
    /// The certificate is for another name, which the settings allow.
    has_other_name: Arc<AtomicBool>,
}

impl Target {
    pub(super) fn new(Reading { opts, is_tls_optional, limits }: Reading) -> Result<Self, String> {
        let names = [opts.user(), opts.db_name(), opts.socket()];
        if password::is_in_host(opts.ip_or_hostname())
            || names.into_iter().flatten().any(password::is_in_name)
        {
            return Err(password::misplaced("the host, the socket, the user or the database"));
        }
        if opts.ssl_opts().is_some() {
            if !cfg!(feature = "rustls") {
                return Err("TLS was asked for, and needs scopepool's `rustls` feature".to_owned());
            }
            if opts.socket().is_some() || opts.prefer_socket() {
                return Err("TLS was asked for, and cannot be had on a Unix socket".to_owned());
            }
        }
        let set_up = SetUp::new(opts.clone());
        // The resolver does not take the brackets that a URL puts around an IPv6 address.
        let host = opts.ip_or_hostname().trim_matches(['[', ']']).to_owned();
        let keepalive = opts.tcp_keepalive().unwrap_or(defaults::KEEPALIVE_IDLE);
        let mut attributes = opts.connect_attributes().cloned().unwrap_or_default();
        attributes.entry("program_name".to_owned()).or_insert_with(defaults::application_name);
        let bare = OptsBuilder::from_opts(opts)
            .tcp_keepalive(Some(keepalive))
            .connect_attributes(attributes)
            .ip_or_hostname(host)
            .after_connect(|_| Box::pin(async { Ok(()) }))
            .init(Vec::<String>::new())
            .setup(Vec::<String>::new());
        let (side, catalog, has_other_name) = Default::default();
        Ok(Self {
            opts: bare.into(),
            is_tls_optional,
            limits,
            set_up,
            credentials: None,
            side,
            catalog,
            has_other_name,
        })
    }

    pub(super) fn server(&self) -> Server {
        let mut server = Server::new("mysql");
        server.namespace = self.opts.db_name().map(str::to_owned);
        server.address = Some(self.opts.socket().unwrap_or(self.opts.ip_or_hostname()).to_owned());
        server.port = self.opts.socket().is_none().then(|| self.opts.tcp_port());
        server
    }

    pub(super) async fn connect(&self, opts: Opts) -> Result<Conn, MySqlError> {
        let Some(tls) = opts.ssl_opts().cloned() else { return Ok(Conn::new(opts).await?) };
        // The real name comes first, since a proxy may route by it.
        if !self.has_other_name.load(Ordering::Relaxed) {
            let error = match Conn::new(opts.clone()).await {
                Ok(raw) => return Ok(raw),
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if self.is_tls_optional =>
                {
                    return Ok(Conn::new(OptsBuilder::from_opts(opts).ssl_opts(None)).await?);
                }
                Err(error) => error,
            };
            for file in tls.root_certs() {
                // mysql_async's error for this looks like a network's.
                let unreadable = |cause| format!("cannot read `ssl-ca`, {file:?}: {cause}");
                file.read().await.map_err(unreadable).map_err(Cause::Certificate)?;
            }
            // Anyone can get a certificate from a public authority, so there the name must fit.
            let is_name_excused = tls.skip_domain_validation() && tls.disable_built_in_roots();
            if !(is_name_excused && error.to_string().contains("not valid for name")) {
                return Err(error.into());
            }
            self.has_other_name.store(true, Ordering::Relaxed);
        }
        let tls = tls.with_danger_tls_hostname_override(Some(ANY_NAME));
        Ok(Conn::new(OptsBuilder::from_opts(opts).ssl_opts(tls)).await?)
    }

    /// The settings for a connection that opens now.
    pub(super) async fn current_opts(&self) -> Result<Opts, MySqlError> {
        #[cfg(feature = "rustls")]
        if self.opts.ssl_opts().is_some() && rustls::crypto::CryptoProvider::get_default().is_none()
        {
            // mysql_async installs a default too, but panics if the build holds two to choose from.
            #[allow(
                deprecated,
                reason = "it lacks post-quantum key exchange, but builds anywhere"
            )]
            drop(rustls::crypto::ring::default_provider().install_default());
        }
        let Some(fetch) = &self.credentials else { return Ok(self.opts.clone()) };
        let Credentials { user, password } = fetch().await.map_err(Cause::Credentials)?;
        let user = user.as_deref().or(self.opts.user());
        Ok(OptsBuilder::from_opts(self.opts.clone()).user(user).pass(Some(password)).into())
    }
}

/// By hand, because that of `Opts` shows the password.
impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("host", &self.opts.ip_or_hostname())
            .field("port", &self.opts.tcp_port())
            .field("socket", &self.opts.socket())
            .field("user", &self.opts.user())
            .field("database", &self.opts.db_name())
            .field("tls", &self.opts.ssl_opts().is_some())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::Target;
    use crate::drivers::mysql::url::parse;

    #[test]
    fn tls_is_refused_unless_it_was_built_in() {
        let target = Target::new(parse("mysql://db.test?require_ssl=true").unwrap());
        assert_eq!(target.is_ok(), cfg!(feature = "rustls"));
    }

    #[test]
    fn an_ipv6_address_loses_its_brackets() {
        let target = Target::new(parse("mysql://[::1]:3307").unwrap()).unwrap();
        assert_eq!((target.opts.ip_or_hostname(), target.opts.tcp_port()), ("::1", 3307));
    }
}
