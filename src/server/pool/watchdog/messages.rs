//! Which scopes wait for an actor that has yet to take their message, and whom each actor serves.

use crate::base::Site;
use crate::server::pool::{Origin, next_id};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use tokio::task;

/// Nothing says when an actor ends, so those that have been quiet for longest are forgotten.
const MOST_ACTORS: usize = 1 << 14;
const MOST_FOLLOWED: usize = 64;

/// Senders on all threads write to both while the watchdogs read, hence concurrent maps.
static UNDELIVERED: LazyLock<scc::HashMap<Origin, BTreeMap<u64, Note>>> =
    LazyLock::new(scc::HashMap::new);
static ACTORS: LazyLock<scc::HashCache<u64, Actor>> =
    LazyLock::new(|| scc::HashCache::with_capacity(0, MOST_ACTORS));

#[derive(Clone, Copy)]
struct Note {
    site: Site,
    mailbox: Option<u64>,
    is_in_transaction: bool,
}

/// An actor, as of the latest message that carried a scope or a session to it.
#[derive(Clone, Copy, Default)]
pub(super) struct Actor {
    pub(super) task: Option<task::Id>,
    /// The scope whose message it is handling.
    pub(super) serving: Option<Origin>,
}

/// A message that a scope waits for, itself or through the actors that it has asked.
pub(super) struct Awaited {
    pub(super) site: Site,
    /// `None` for a loan by hand, which could be for anyone.
    pub(super) actor: Option<Actor>,
    /// The scope's transaction cannot end without the answer.
    pub(super) is_sure: bool,
}

/// Notes a loan until it is dropped.
pub(crate) struct Undelivered {
    sender: Origin,
    number: u64,
}

impl Undelivered {
    pub(crate) fn new(
        sender: Origin,
        mailbox: Option<u64>,
        site: Site,
        is_in_transaction: bool,
    ) -> Self {
        let number = next_id();
        let note = Note { site, mailbox, is_in_transaction };
        UNDELIVERED.entry_sync(sender).or_default().get_mut().insert(number, note);
        Self { sender, number }
    }
}

impl Drop for Undelivered {
    fn drop(&mut self) {
        UNDELIVERED.remove_if_sync(&self.sender, |notes| {
            notes.remove(&self.number);
            notes.is_empty()
        });
    }
}

/// Notes that the current task has taken a message from a mailbox, until it is dropped.
#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
pub(crate) struct Serving {
    mailbox: u64,
    sender: Option<Origin>,
}

#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
impl Serving {
    pub(crate) fn new(mailbox: u64, sender: Option<Origin>) -> Self {
        let actor = Actor { task: crate::rt::task_id(), serving: sender };
        *ACTORS.entry_sync(mailbox).or_default().1.get_mut() = actor;
        Self { mailbox, sender }
    }
}

#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
impl Drop for Serving {
    fn drop(&mut self) {
        if let Some(mut actor) = ACTORS.get_sync(&self.mailbox) {
            actor.serving.take_if(|scope| Some(*scope) == self.sender);
        }
    }
}

pub(super) fn awaited_by(scope: Origin) -> Vec<Awaited> {
    let notes = |scope| {
        let some = |_: &_, notes: &BTreeMap<_, Note>| {
            Vec::from_iter(notes.values().take(MOST_FOLLOWED).copied())
        };
        UNDELIVERED.read_sync(&scope, some).unwrap_or_default()
    };
    let mut awaited = Vec::new();
    let mut seen = BTreeSet::from([scope]);
    let mut next = Vec::from_iter(notes(scope).into_iter().map(|note| (note, note)));
    while let Some((first, note)) = next.pop() {
        let actor =
            note.mailbox.map(|it| ACTORS.read_sync(&it, |_, actor| *actor).unwrap_or_default());
        awaited.push(Awaited { site: first.site, actor, is_sure: first.is_in_transaction });
        let served = actor.and_then(|actor| actor.serving);
        if let Some(served) = served.filter(|it| seen.len() < MOST_FOLLOWED && seen.insert(*it)) {
            next.extend(notes(served).into_iter().map(|note| (first, note)));
        }
    }
    awaited
}
