//! The settings that a caller declares.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const ROLE: &str = "role";
/// With the custom settings, these decide whose data a statement sees.
const IDENTITIES: [&str; 3] = [ROLE, "search_path", "database"];

/// Settings and a role for [`Pool::with_session`](crate::Pool::with_session). Clones are cheap.
///
/// ```
/// let session = scopepool::Session::new().set("app.tenant", "acme").role("tenant_user");
/// assert_eq!(session.get("app.tenant"), Some("acme"));
/// assert_eq!(format!("{session:?}"), r#"Session["app.tenant", "role"]"#);
/// ```
///
/// Names and values reach the server as data, never as SQL. `Debug` shows the names only.
///
/// A session has an *identity* if it sets a role, a search path or database, or a custom setting:
/// one whose name has a dot in it, or begins with `@`. A pool that has had one
/// [refuses work](crate::Builder::require_session) that does not say whose it is.
///
/// PostgreSQL takes any that `set_config` does, except `client_encoding`, `session_authorization` and the three
/// `transaction_*` settings. No server takes the role `none`, which would mean the login's own rights.
///
/// | On MySQL and MariaDB | Sets |
/// |---|---|
/// | `set("@tenant", ..)` | The user variable `@tenant`, as a string |
/// | `set("app.tenant", ..)`, or any name with a dot | The user variable `@app.tenant` |
/// | `set("time_zone", ..)`, or any other name | That system variable, for the session. `autocommit` and the client's character sets are refused |
/// | `role(..)` | That role alone. The account's own privileges stay, so grant it none |
#[derive(Clone, Default)]
pub struct Session {
    settings: Arc<Vec<(String, String)>>,
    /// It was merged with an empty one, which says "no tenant".
    is_for_nobody: bool,
    /// Only in a request's session from middleware: whether a tenant has been declared inside it.
    request: Option<Arc<AtomicBool>>,
}

impl Session {
    /// A session with no settings. Outside any other, it says that its work is for no tenant.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a setting, or replaces the one of that name. ASCII case does not matter in a name.
    #[must_use]
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let mut name = name.into();
        let settings = Arc::make_mut(&mut self.settings);
        name.make_ascii_lowercase();
        // The role is last, since it may lack the right to change the others.
        let place =
            settings.binary_search_by(|(it, _)| (it == ROLE, it).cmp(&(name == ROLE, &name)));
        match place {
            Ok(at) => settings[at].1 = value.into(),
            Err(at) => settings.insert(at, (name, value.into())),
        }
        self
    }

    /// Runs as this role. It is the setting named `role`.
    #[must_use]
    pub fn role(self, name: impl Into<String>) -> Self {
        self.set(ROLE, name)
    }

    /// The value of a setting.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.settings().find(|(it, _)| it.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// The names, in lower case, and the values. They are sorted by name, with any role last.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.settings.is_empty()
    }

    pub(crate) fn has_identity(&self) -> bool {
        self.settings().any(|(name, _)| IDENTITIES.contains(&name) || name.contains(['.', '@']))
    }

    /// Whether it names a tenant or says that there is none. A timeout alone does neither.
    pub(crate) fn says_whose(&self) -> bool {
        self.is_for_nobody || self.is_empty() || self.has_identity()
    }

    /// Makes it the session of one request.
    #[cfg(any(feature = "actix-web", feature = "tower"))]
    pub(crate) fn for_request(self) -> Self {
        Self { request: Some(Arc::default()), ..self }
    }

    pub(crate) fn is_for_request(&self) -> bool {
        self.request.is_some()
    }

    pub(crate) fn note_tenant_inside(&self) {
        if let Some(has_had) = &self.request {
            has_had.store(true, Ordering::Relaxed);
        }
    }

    /// Whether its request has turned out to be a tenant's, which it does not name.
    #[cfg(any(feature = "actix-web", feature = "tower"))]
    pub(crate) fn lacks_its_tenant(&self) -> bool {
        !self.has_identity() && self.request.as_ref().is_some_and(|it| it.load(Ordering::Relaxed))
    }

    /// This session with the settings of `inner` on top.
    pub(crate) fn under(&self, inner: &Self) -> Self {
        let is_for_nobody = [self, inner].iter().any(|it| it.is_for_nobody || it.is_empty());
        let request = self.request.clone().or_else(|| inner.request.clone());
        let outer = Self { is_for_nobody, request, settings: self.settings.clone() };
        inner.settings().fold(outer, |session, (name, value)| session.set(name, value))
    }
}

impl PartialEq for Session {
    fn eq(&self, other: &Self) -> bool {
        self.settings == other.settings
    }
}

impl Eq for Session {}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Session")?;
        f.debug_list().entries(self.settings().map(|(name, _)| name)).finish()
    }
}
