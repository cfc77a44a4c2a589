//! What the wire knows of the text that a request runs, and the requests that it refuses.

use super::guest::{LOST_LEVEL, Nesting};
use super::{Pooler, Status, Wire};
use crate::driver::{Effect, Writes};
use crate::drivers::pg::rules::{Catalog, Schema, may_reach_code, settings, traces};
use crate::drivers::sql::{Dialect, Reading, Setting, Traits, inspect, latest, takes_snapshot};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// Starts the pool's own texts, which leave nothing that the wire must follow.
pub(crate) const OWN: &str = "/* scopepool */ ";

pub(super) const LEFT_ELSEWHERE: &str = "it reads what an earlier transaction left, which ran on any backend. Put both in one transaction";

#[derive(Clone)]
pub(super) struct Text {
    pub(super) reading: Reading,
    /// Its own, and those of the code that it reaches.
    pub(super) traits: Traits,
    pub(super) settings: Vec<Setting>,
    /// Stands for the values of those settings, where they are literals.
    pub(super) digest: u64,
    pub(super) takes_snapshot: bool,
    /// It would leave state even if the functions that are not known yet left none.
    pub(super) leaves_state: bool,
    /// Its first part, or all of it if it `is_whole`. `None` for one of the pool's own.
    pub(super) start: Option<Arc<str>>,
    pub(super) is_whole: bool,
    /// What it was read against.
    pub(super) catalog: Arc<Catalog>,
}

impl Text {
    pub(super) fn read(sql: &[u8], schema: &Schema) -> Self {
        let catalog = schema.catalog();
        let sql = String::from_utf8_lossy(sql);
        let is_own = sql.starts_with(OWN);
        let sql = if is_own { "SELECT" } else { &sql };
        let reading = inspect(sql, Dialect::Postgres);
        let (own, mut reached) =
            if is_own { Default::default() } else { traces(sql, reading, &catalog) };
        let leaves_state = (own.traits | reached).contains(Traits::STATE);
        let start = latest::start_of(sql);
        if reading.calls != 0 && schema.ask_later(&catalog, sql) {
            reached |= Traits::UNREAD;
        }
        let mut digest = DefaultHasher::new();
        if !own.settings.is_empty() {
            sql.hash(&mut digest);
        }
        Self {
            reading,
            traits: own.traits | reached,
            settings: own.settings,
            digest: digest.finish(),
            takes_snapshot: takes_snapshot(sql),
            leaves_state,
            start: (!is_own).then(|| start.into()),
            is_whole: start.len() == sql.len(),
            catalog,
        }
    }

    pub(super) fn is_control(&self) -> bool {
        self.reading.effect == Effect::TransactionControl
    }

    pub(super) fn may_write(&self) -> bool {
        self.reading.access > Writes::Unlikely || self.traits.contains(Traits::WRITES)
    }

    pub(super) fn may_set(&self) -> bool {
        self.traits.contains(Traits::SETS) || !self.settings.is_empty()
    }

    /// It only rolls back, which needs no session and must work in any.
    pub(super) fn only_rolls_back(&self) -> bool {
        self.reading.rolls_back && !self.reading.is_batch
    }
}

impl Wire {
    /// Why a text must not run, if it could give a wrong result here or to another client.
    pub(super) fn objection(&self, text: &Text) -> Option<String> {
        let is_idle = self.heard.status() == Status::Idle && !self.steps.has_begin();
        let has_local_session = self.pooler.is_some() && self.declared.has_settings();
        let is_in_doubt = has_local_session || (!is_idle && self.declared.is_in_doubt());
        let has_lost_level = self.guest.as_ref().is_some_and(|it| it.nesting == Nesting::LostLevel);
        if has_lost_level && !text.only_rolls_back() {
            return Some(LOST_LEVEL.to_owned());
        } else if is_in_doubt && settings::may_outlast_transaction(text.reading) {
            return Some(self.behind_pooler(settings::OUTLASTS_SESSION));
        } else if let Some(name) = text.settings.iter().find_map(|it| self.declared_name(&it.name))
        {
            return Some(settings::changed_by_hand(name));
        } else if self.is_replica && text.traits.contains(Traits::LOCKS) {
            return Some(
                "a replica's advisory lock would keep nobody out. Take it outside on_replica"
                    .into(),
            );
        }
        self.pooler?;
        let why = if text.traits.intersects(Traits::KEEPS | Traits::LINGERS) {
            "it would leave a setting, a lock or the like on a backend that other clients share, itself or \
             through a function. Declare a session, or keep it local to a transaction, as by a literal `true` in set_config"
        } else if is_idle && text.reading.reads_id {
            LEFT_ELSEWHERE
        } else if is_idle && text.reading.leaves_open && self.must_begin_read_only() {
            "a raw transaction would not be read-only, as the declared session asks. Use transaction()"
        } else if is_idle && has_local_session && self.is_raw_copy(text) {
            "the declared session cannot cover a COPY under lock() or run(). Put it in transaction()"
        } else {
            return None;
        };
        Some(self.behind_pooler(why))
    }

    pub(super) fn is_raw_copy(&self, text: &Text) -> bool {
        text.traits.contains(Traits::COPIES_IN) && !self.is_copy_next
    }

    /// The declared setting that a change of `name` would touch.
    fn declared_name(&self, name: &str) -> Option<&str> {
        let mut declared = self.declared.wanted().settings().map(|(name, _)| name);
        declared.find(|it| *it == name || (name == "all" && *it != "role"))
    }

    /// Adds to a reason how to be rid of it, if it holds only for want of knowing the proxy.
    pub(crate) fn behind_pooler(&self, why: &str) -> String {
        match self.pooler {
            Some(Pooler::Unknown) => format!("{why}. {}", settings::UNKNOWN_PROXY),
            _ => why.to_owned(),
        }
    }

    /// Takes note of a text that is about to run.
    pub(super) fn note_text(&mut self, text: &Text) {
        let mut traits = text.traits;
        if may_reach_code(text.reading) && self.schema.has_outdated(&text.catalog) {
            traits |= Traits::UNREAD;
        }
        self.left |= traits;
        self.note_state(text, traits.contains(Traits::STATE));
        if text.start.as_ref().is_some_and(|sql| !sql.is_empty()) {
            self.pulse.latest.clone_from(&text.start);
        }
        self.is_spent |= traits.contains(Traits::LINGERS);
        self.is_defining |= traits.contains(Traits::DEFINES);
        if traits.contains(Traits::DEFINES) {
            self.schema.note_change();
        }
        let may_set = text.may_set() || traits.contains(Traits::SETS);
        self.may_be_quiet |= may_set;
        if may_set || traits.contains(Traits::RENAMES) {
            self.own_settings.note(text, traits);
        }
        // One that the text names has been refused, if it was declared.
        self.is_session_suspect |= traits.contains(Traits::SETS) && self.declared.has_settings();
        if text.is_control() {
            self.watch.note_control(self.steps.has_begin());
        }
    }
}
