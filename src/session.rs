//! The settings that a caller declares.

use std::fmt;
use std::sync::Arc;

const ROLE: &str = "role";

/// Settings and a role for [`Pool::with_session`](crate::Pool::with_session). Clones are cheap.
///
/// ```
/// let session = scopepool::Session::new().set("app.tenant", "acme").role("tenant_user");
/// assert_eq!(session.get("app.tenant"), Some("acme"));
/// assert_eq!(format!("{session:?}"), r#"Session["app.tenant", "role"]"#);
/// ```
///
/// Names and values reach the server as data, never as SQL. `Debug` shows the names only.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Session(Arc<Vec<(String, String)>>);

impl Session {
    /// A session with no settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a setting, or replaces the one of that name. ASCII case does not matter in a name.
    #[must_use]
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let (mut name, settings) = (name.into(), Arc::make_mut(&mut self.0));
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
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// This session with the settings of `inner` on top.
    pub(crate) fn under(&self, inner: &Self) -> Self {
        inner.settings().fold(self.clone(), |session, (name, value)| session.set(name, value))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Session")?;
        f.debug_list().entries(self.settings().map(|(name, _)| name)).finish()
    }
}
