//! What a connection has of its declared session, and what it takes to give it the next one.
//!
//! A setting goes back to the value that it replaced, and not to the server's default. An
//! `on_connect` hook may have chosen that value, and the default role may have more rights.

use crate::Session;
use crate::driver::Effect;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

pub(super) const ROLE: &str = "role";

/// One setting, and the value to give it. `None` stands for a setting that had no value.
pub(super) type Change = (String, Option<String>);

#[derive(Default)]
pub(super) struct Declared {
    wanted: Session,
    /// Stands for the settings that decide what a statement's text means. Zero if there are none.
    meaning: u64,
    replaced: Vec<Replaced>,
    /// The server may not have `wanted`.
    is_due: bool,
    /// That is because it has changed, and not for a mere doubt.
    has_changed: bool,
    /// It was last applied in a transaction, whose rollback would undo that.
    is_tentative: bool,
    /// The latest use may have changed settings by itself.
    is_suspect: bool,
}

struct Replaced {
    name: String,
    value: Option<String>,
    /// It has been put back, though a rollback could undo that.
    is_back: bool,
}

impl Declared {
    /// Takes the session of the next use. `gives_meaning` tells the settings that a prepared
    /// statement depends on.
    pub(super) fn declare(&mut self, session: &Session, gives_meaning: impl Fn(&str) -> bool) {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        self.is_due |= std::mem::take(&mut self.is_suspect) && self.has_settings();
        if self.wanted != *session {
            (self.wanted, self.is_due, self.has_changed) = (session.clone(), true, true);
            let settings = session.settings().filter(|(name, _)| gives_meaning(name));
            self.meaning = settings.fold(0, |hash, setting| HASHER.hash_one((hash, setting)));
        }
    }

    /// Takes note of a use that is about to begin.
    pub(super) fn expect(&mut self, next: Effect) {
        self.is_suspect |= next != Effect::Plain;
    }

    /// Whether [`declare`](Self::declare) would change nothing.
    #[cfg(feature = "postgres")]
    pub(super) fn is_current(&self, session: &Session) -> bool {
        self.wanted == *session && !(self.is_suspect && self.has_settings())
    }

    pub(super) fn has_settings(&self) -> bool {
        self.wanted.settings().next().is_some()
    }

    /// The name under which a statement is cached. Each meaning has its own, so that a tenant's
    /// statement is neither used for another nor prepared again.
    pub(super) fn cache_key(&self, sql: &str) -> Option<String> {
        (self.meaning != 0).then(|| format!("{sql}\n/* {:016x} */", self.meaning))
    }

    #[cfg(any(feature = "diesel", feature = "sqlx"))]
    pub(super) fn meaning(&self) -> u64 {
        self.meaning
    }

    pub(super) fn is_due(&self) -> bool {
        self.is_due && (self.has_settings() || self.replaced.iter().any(|it| !it.is_back))
    }

    #[cfg(feature = "sqlx")]
    pub(super) fn has_changed(&self) -> bool {
        self.has_changed
    }

    /// What to send, in order. The role goes back first, since the declared one may lack the right
    /// to change the rest.
    pub(super) fn changes(&self) -> Vec<Change> {
        let open = || self.replaced.iter().filter(|it| !it.is_back);
        let role = open().filter(|it| it.name == ROLE);
        let others = open().filter(|it| it.name != ROLE && self.wanted.get(&it.name).is_none());
        let back = role.chain(others).map(|it| (it.name.clone(), it.value.clone()));
        let wanted = self.wanted.settings().map(|(name, value)| (name.into(), Some(value.into())));
        back.chain(wanted).collect()
    }

    /// Takes the value that a setting had just before one of the changes.
    pub(super) fn note_earlier(&mut self, name: &str, value: Option<String>) {
        self.replaced.retain(|it| it.name != name || !it.is_back);
        if !self.replaced.iter().any(|it| it.name == name) {
            self.replaced.push(Replaced { name: name.to_owned(), value, is_back: false });
        }
    }

    /// The server has taken all of the changes.
    pub(super) fn note_applied(&mut self, is_tentative: bool) {
        (self.is_due, self.has_changed, self.is_tentative) = (false, false, is_tentative);
        self.replaced.iter_mut().for_each(|it| it.is_back = self.wanted.get(&it.name).is_none());
        self.replaced.retain(|it| is_tentative || !it.is_back);
    }

    #[cfg(feature = "mysql")]
    pub(super) fn value(&self, name: &str) -> Option<&str> {
        self.wanted.get(name)
    }

    #[cfg(feature = "mysql")]
    pub(super) fn has_replaced(&self, name: &str) -> bool {
        self.replaced.iter().any(|it| it.name == name)
    }
}

/// PostgreSQL's settings follow its transactions.
#[cfg(any(feature = "postgres", feature = "sqlx"))]
impl Declared {
    /// Whether a rollback would leave the server without the session.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_due() || self.is_tentative
    }

    /// A transaction or a savepoint may have been rolled back.
    pub(super) fn note_rollback(&mut self) {
        if self.is_tentative {
            (self.is_due, self.has_changed) = (true, true);
            self.replaced.iter_mut().for_each(|it| it.is_back = false);
        }
    }

    /// No transaction is open. Settings that were `local` to the last one have gone with it.
    pub(super) fn note_idle(&mut self, is_local: bool) {
        if std::mem::take(&mut self.is_tentative) {
            self.is_due |= is_local;
            self.replaced.retain(|it| !is_local && !it.is_back);
        }
    }
}

/// Why no server can be given this setting as it was meant, if that is so.
pub(super) fn refusal(name: &str, value: &str) -> Option<&'static str> {
    (name == ROLE && value.eq_ignore_ascii_case("none"))
        .then_some("the server would take \"none\" for the login's own rights")
}

/// The words of an error about a setting. They leave out its value, unless that is a role's name.
pub(super) fn explain(name: &str, value: Option<&str>, cause: &str) -> String {
    // MySQL quotes only the start of a long value.
    let start = value.filter(|_| name != ROLE).map(|value| &value[..value.floor_char_boundary(32)]);
    let quoted = |quote| Some(cause.find(&format!("{quote}{}", start?))? + 1);
    let cause = match quoted('"').into_iter().chain(quoted('\'')).min() {
        Some(at) if start != Some("") => format!("{}...", &cause[..at]),
        _ => cause.to_owned(),
    };
    format!("the declared setting {name:?} could not be applied, so nothing was run: {cause}")
}
