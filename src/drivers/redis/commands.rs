//! Tells from a command's words what it does to a connection.

use crate::driver::{Effect, Kept, StateChange};
use redis::{Arg, Cmd};

const BLOCKING: &[&str] = &[
    "blpop",
    "brpop",
    "brpoplpush",
    "blmove",
    "blmpop",
    "bzpopmin",
    "bzpopmax",
    "bzmpop",
    "wait",
    "waitaof",
];
/// They block only with a BLOCK argument.
const STREAM_READS: &[&str] = &["xread", "xreadgroup"];
const LASTING: &[&str] = &[
    "auth",
    "hello",
    "reset",
    "quit",
    "monitor",
    "subscribe",
    "psubscribe",
    "ssubscribe",
    "readonly",
    "readwrite",
    "asking",
    "sync",
    "psync",
    "replconf",
];
/// The subcommands of CLIENT that leave this connection as it is.
const CLIENT_QUERIES: &[&str] = &[
    "id",
    "info",
    "list",
    "getname",
    "getredir",
    "trackinginfo",
    "kill",
    "unblock",
    "pause",
    "unpause",
    "help",
];

/// What commands leave in a session.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Marks {
    pub(super) watched: bool,
    pub(super) began: bool,
    pub(super) selected: bool,
    pub(super) named: bool,
    /// Something that only a new connection is sure to be rid of.
    pub(super) lasting: bool,
    /// Commands are being queued for EXEC.
    pub(super) in_multi: bool,
}

impl Marks {
    pub(super) fn note(&mut self, command: &Cmd) {
        let mut words = words(command);
        let (name, second) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        if is_any(name, &["watch"]) {
            self.watched = true;
        } else if is_any(name, &["multi"]) {
            self.began = true;
            self.in_multi = true;
        } else if is_any(name, &["exec", "discard"]) {
            self.in_multi = false;
        } else if is_any(name, &["select"]) {
            self.selected = true;
        } else if is_any(name, &["client"]) && is_any(second, &["setname"]) {
            self.named = true;
        } else {
            self.lasting |= is_any(name, LASTING)
                || (is_any(name, &["client"]) && !is_any(second, CLIENT_QUERIES))
                || (is_any(name, &["script"]) && is_any(second, &["debug"]));
        }
    }
}

pub(super) fn effect<'a>(commands: impl Iterator<Item = &'a Cmd>) -> Effect {
    let mut marks = Marks::default();
    commands.for_each(|command| marks.note(command));
    if marks == Marks::default() { Effect::Plain } else { Effect::Session }
}

/// What they leave for another handle to meet. One that `is_atomic` has an EXEC at its end.
pub(super) fn change<'a>(commands: impl Iterator<Item = &'a Cmd>, is_atomic: bool) -> StateChange {
    let (mut marks, mut ends) = (Marks::default(), is_atomic);
    for command in commands {
        marks.note(command);
        if is_any(name(command), &["exec", "discard", "unwatch"]) {
            (marks.watched, ends) = (false, true);
        }
    }
    let leaves = match marks {
        Marks { in_multi: true, .. } => Some(Kept::Transaction),
        Marks { selected: true, .. } | Marks { lasting: true, .. } => Some(Kept::Other),
        _ => marks.watched.then_some(Kept::Lock),
    };
    let change =
        StateChange { leaves, ends_locks: ends, ends_transaction: ends, ..StateChange::default() };
    // A connection has one set of watches, which any EXEC ends.
    if ends || marks.watched || marks.in_multi { change.keyed("watch") } else { change }
}

/// Its first word, as far as that could be a command's name.
pub(super) fn name(command: &Cmd) -> &[u8] {
    let word = words(command).next().unwrap_or_default();
    &word[..word.len().min(40)]
}

/// The names of the first few commands, for traces. Keys are left out with the values.
pub(super) fn masked<'a>(mut commands: impl Iterator<Item = &'a Cmd>) -> String {
    let name = |command| String::from_utf8_lossy(name(command));
    let names = Vec::from_iter(commands.by_ref().take(20).map(name)).join("; ");
    if commands.next().is_some() { names + " ..." } else { names }
}

pub(super) fn awaits_earlier_writes(command: &Cmd) -> bool {
    words(command).next().is_some_and(|name| is_any(name, &["wait", "waitaof"]))
}

pub(super) fn blocks(command: &Cmd) -> bool {
    let mut words = words(command);
    let name = words.next().unwrap_or_default();
    is_any(name, BLOCKING)
        || (is_any(name, STREAM_READS) && words.any(|word| is_any(word, &["block"])))
}

pub(super) fn words(command: &Cmd) -> impl Iterator<Item = &[u8]> {
    command.args_iter().filter_map(|argument| match argument {
        Arg::Simple(word) => Some(word),
        _ => None,
    })
}

fn is_any(word: &[u8], names: &[&str]) -> bool {
    names.iter().any(|name| word.eq_ignore_ascii_case(name.as_bytes()))
}
