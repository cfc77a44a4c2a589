//! What a connection has of its declared session, and what it takes to give it the next one.
//!
//! A setting goes back to the value that it replaced, and not to the server's default. An
//! `on_connect` hook may have chosen that value, and the default role may have more rights.
//!
//! Everything is sent again after a rollback of the transaction in which it was sent.

use crate::Session;
#[cfg(feature = "mysql")]
use crate::driver::Effect;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

pub(super) const ROLE: &str = "role";
pub(super) const NOT_APPLIED: &str = "could not be applied, so nothing was run";

#[derive(Clone)]
pub(super) struct Change {
    pub(super) name: String,
    /// `None` puts back a setting that had no value.
    pub(super) value: Option<String>,
    /// It is to last only until the transaction ends.
    pub(super) is_local: bool,
}

#[derive(Default)]
pub(super) struct Declared {
    wanted: Session,
    /// Stands for the settings that decide what a statement's text means. Zero if there are none.
    meaning: u64,
    /// The same, for all of them.
    #[cfg(feature = "postgres")]
    key: u64,
    /// The settings that the server is known to have been given: each name, the declared value, and
    /// the server's way to write that.
    #[cfg(feature = "postgres")]
    shown: Vec<[String; 3]>,
    replaced: Vec<Replaced>,
    /// The server may not have `wanted`.
    is_due: bool,
    /// It was last applied in a transaction, whose rollback would undo that.
    is_tentative: bool,
    /// The latest use may have changed settings by itself.
    is_suspect: bool,
}

struct Replaced {
    /// What puts it back.
    undo: Change,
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
            self.wanted = session.clone();
            self.is_due = true;
            let settings = session.settings().filter(|(name, _)| gives_meaning(name));
            self.meaning = settings.fold(0, |hash, setting| HASHER.hash_one((hash, setting)));
            #[cfg(feature = "postgres")]
            {
                self.key =
                    session.settings().fold(0, |hash, setting| HASHER.hash_one((hash, setting)));
            }
        }
    }

    /// Takes note of a use that is about to begin.
    #[cfg(feature = "mysql")]
    pub(super) fn expect(&mut self, next: Effect) {
        self.is_suspect |= next != Effect::Plain;
    }

    pub(super) fn has_settings(&self) -> bool {
        self.wanted.settings().next().is_some()
    }

    #[cfg(feature = "mysql")]
    pub(super) fn cache_key(&self, sql: &str) -> Option<String> {
        cache_key(sql, self.meaning)
    }

    #[cfg(feature = "postgres")]
    pub(super) fn meaning(&self) -> u64 {
        self.meaning
    }

    pub(super) fn is_due(&self) -> bool {
        self.is_due && (self.has_settings() || self.to_undo().next().is_some())
    }

    /// What to send, in order. The role goes back first, since the declared one may lack the right
    /// to change the rest.
    ///
    /// `in_transaction` makes a setting local if it is replaced only now. The value that it replaces
    /// may be a local one, which must not outlast the transaction by being put back.
    pub(super) fn changes(&self, in_transaction: bool) -> Vec<Change> {
        let role = self.to_undo().filter(|it| it.name == ROLE);
        let others =
            self.to_undo().filter(|it| it.name != ROLE && self.wanted.get(&it.name).is_none());
        let wanted = self.wanted.settings().map(|(name, value)| {
            let is_lasting = self.to_undo().any(|it| it.name == name && !it.is_local);
            Change {
                name: name.into(),
                value: Some(value.into()),
                is_local: in_transaction && !is_lasting,
            }
        });
        role.chain(others).cloned().chain(wanted).collect()
    }

    fn to_undo(&self) -> impl Iterator<Item = &Change> {
        self.replaced.iter().filter(|it| !it.is_back).map(|it| &it.undo)
    }

    /// Takes the value that a setting had just before one of the changes.
    pub(super) fn note_earlier(&mut self, change: &Change, value: Option<String>) {
        if !self.to_undo().any(|it| it.name == change.name) {
            let undo = Change { value, ..change.clone() };
            self.replaced
                .retain(|it| (&it.undo.name, it.undo.is_local) != (&undo.name, undo.is_local));
            self.replaced.push(Replaced { undo, is_back: false });
        }
    }

    /// The server has taken all of the changes.
    pub(super) fn note_applied(&mut self, is_tentative: bool) {
        self.is_due = false;
        self.is_tentative = is_tentative;
        for replaced in &mut self.replaced {
            replaced.is_back |= self.wanted.get(&replaced.undo.name).is_none();
        }
        self.replaced.retain(|it| is_tentative || !it.is_back);
    }

    #[cfg(feature = "mysql")]
    pub(super) fn value(&self, name: &str) -> Option<&str> {
        self.wanted.get(name)
    }

    pub(super) fn has_replaced(&self, name: &str) -> bool {
        self.to_undo().any(|it| it.name == name)
    }
}

/// PostgreSQL's settings follow its transactions.
#[cfg(feature = "postgres")]
impl Declared {
    /// Whether a rollback would leave the server without the session.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_due() || self.is_tentative
    }

    /// A transaction or a savepoint may have been rolled back.
    pub(super) fn note_rollback(&mut self) {
        if self.is_tentative {
            self.is_due = true;
            for replaced in &mut self.replaced {
                replaced.is_back = false;
            }
            self.shown.clear();
        }
    }

    /// The transaction in which any local settings were made has ended.
    pub(super) fn forget_local(&mut self) {
        let count = self.replaced.len();
        self.replaced.retain(|it| !it.undo.is_local);
        if self.replaced.len() < count {
            self.doubt();
        }
    }

    /// The server may have any of the settings, or none.
    pub(super) fn doubt(&mut self) {
        self.is_due = true;
        self.shown.clear();
    }

    /// No transaction is open.
    pub(super) fn note_idle(&mut self) {
        self.forget_local();
        if std::mem::take(&mut self.is_tentative) {
            self.replaced.retain(|it| !it.is_back);
        }
    }

    pub(super) fn wanted(&self) -> &Session {
        &self.wanted
    }

    pub(super) fn key(&self) -> u64 {
        self.key
    }

    /// Takes the server's values of the settings that it has just been given, the latest last.
    pub(super) fn note_shown(&mut self, shown: Vec<(String, String)>) {
        let latest =
            |name| shown.iter().rfind(|(it, _)| it == name).map(|(_, value)| value.clone());
        let settings = self.wanted.settings();
        self.shown = Vec::from_iter(
            settings.filter_map(|(name, value)| Some([name.into(), value.into(), latest(name)?])),
        );
    }

    /// The names and the values that the server must still show, unless something has changed them.
    pub(super) fn to_guard(&self) -> impl Iterator<Item = (String, String)> {
        let kept =
            self.shown.iter().filter(|[name, value, _]| self.wanted.get(name) == Some(value));
        kept.map(|[name, _, shown]| (name.clone(), shown.clone()))
    }

    /// Whether another session differs in any setting with one of these `names`.
    pub(super) fn differs_in(&self, other: &Session, names: impl Fn(&str) -> bool) -> bool {
        let chosen = |(name, _): &(&str, &str)| names(name);
        !self.wanted.settings().filter(chosen).eq(other.settings().filter(chosen))
    }
}

/// The name under which a statement is cached, if not its own. Each meaning has one, so that a
/// tenant's statement is neither used for another nor prepared again.
pub(super) fn cache_key(sql: &str, meaning: u64) -> Option<String> {
    (meaning != 0).then(|| format!("{sql}\n/* {meaning:016x} */"))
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
    format!("the declared setting {name:?} {NOT_APPLIED}: {cause}")
}
