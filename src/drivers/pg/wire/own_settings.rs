//! The settings that an owner has changed by itself, as keys for what is cached under them.
//!
//! Their values are not known. Each stands as a number, which is the same only where the value surely is.

use super::text::Text;
use crate::drivers::sql::{Traits, Value, gives_meaning};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Stand for settings that no text has named. The second is for those that give meaning.
const UNNAMED: [&str; 2] = ["?", "schema"];

#[derive(Default)]
pub(super) struct OwnSettings {
    values: BTreeMap<String, u64>,
    /// Those of the open transaction, and whether its commit undoes each too.
    uncommitted: BTreeMap<String, bool>,
    /// The values that the server reported at the login, of the settings that give meaning.
    at_login: BTreeMap<String, Vec<u8>>,
    serial: u64,
    /// Zero while nothing is changed.
    pub(super) key: u64,
    /// The same, for the settings that decide what a text means.
    pub(super) meaning: u64,
}

impl OwnSettings {
    pub(super) fn note(&mut self, text: &Text, traits: Traits) {
        for setting in &text.settings {
            let name = &setting.name;
            match setting.value {
                Value::Default if name == "all" => {
                    let kept = |name: &String| name == "role" || name.starts_with('?');
                    let undone = self.values.keys().filter(|name| !kept(name));
                    self.uncommitted.extend(undone.map(|name| (name.clone(), false)));
                    self.values.retain(|name, _| kept(name));
                    continue;
                }
                Value::Default => drop(self.values.remove(name)),
                Value::Literal => drop(self.values.insert(name.clone(), text.digest)),
                Value::Computed => self.scramble(name),
            }
            *self.uncommitted.entry(name.clone()).or_default() |= setting.is_local;
        }
        let unnamed = [Traits::SETS, Traits::RENAMES].into_iter().zip(UNNAMED);
        for (_, name) in unnamed.filter(|(it, _)| traits.contains(*it)) {
            self.scramble(name);
            self.uncommitted.insert(name.to_owned(), true);
        }
        self.rekey();
    }

    /// Takes the body of a ParameterStatus. It shows a change that no text and no source did.
    pub(super) fn note_report(
        &mut self,
        body: &[u8],
        is_set_up: bool,
        is_declared: impl Fn(&str) -> bool,
    ) {
        let mut parts = body.split(|&byte| byte == 0);
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).to_ascii_lowercase();
        let value = parts.next().unwrap_or_default();
        if !gives_meaning(&name) || is_declared(&name) {
            return;
        } else if !is_set_up {
            return drop(self.at_login.insert(name, value.to_vec()));
        }
        let reported = format!("?{name}");
        match self.at_login.get(&name).is_some_and(|it| it == value) {
            true => self.values.remove(&reported),
            false => self.values.insert(reported, hash(value)),
        };
        self.rekey();
    }

    pub(super) fn has_uncommitted(&self) -> bool {
        !self.uncommitted.is_empty()
    }

    /// A transaction has ended, or part of it may have been rolled back.
    pub(super) fn note_end(&mut self, is_commit: bool) {
        if !self.has_uncommitted() {
            return;
        }
        let uncommitted = std::mem::take(&mut self.uncommitted);
        for (name, _) in uncommitted.iter().filter(|(_, is_local)| **is_local || !is_commit) {
            self.scramble(name);
        }
        if !is_commit {
            self.uncommitted = uncommitted;
        }
        self.rekey();
    }

    pub(super) fn note_reset(&mut self) {
        self.values.clear();
        self.uncommitted.clear();
        self.key = 0;
        self.meaning = 0;
    }

    fn scramble(&mut self, name: &str) {
        self.serial += 1;
        self.values.insert(name.to_owned(), self.serial);
    }

    fn rekey(&mut self) {
        let add = |key, entry| hash((key, entry));
        self.key = self.values.iter().fold(0, add);
        let meaningful = |(name, _): &(&String, _)| gives_meaning(name.trim_start_matches('?'));
        self.meaning = self.values.iter().filter(meaningful).fold(0, add);
    }
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
