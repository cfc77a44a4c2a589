//! A listener's channels, and the requests that the server has yet to hear of.

use super::requests::{Reply, Request};
use crate::{Error, Position};
use std::collections::BTreeSet;

pub(super) struct Backlog {
    /// Those that the server has taken, with which a new connection starts.
    channels: BTreeSet<String>,
    /// Those to add if they are not in `channels`, and to remove if they are.
    unsent: BTreeSet<String>,
    /// Who waits for which of them.
    changes: Vec<(Vec<String>, Reply<()>)>,
    positions: Vec<Reply<Position>>,
    /// The latest position, and how many notifications had come before it was asked for.
    known: Option<(Position, u64)>,
}

impl Backlog {
    pub(super) fn new(names: Vec<String>) -> Self {
        let (unsent, changes, positions) = Default::default();
        Self { channels: BTreeSet::from_iter(names), unsent, changes, positions, known: None }
    }

    pub(super) fn add(&mut self, request: Request) {
        match request {
            Request::Change(is_wanted, names, reply) => {
                for name in &names {
                    match self.channels.contains(name) == is_wanted {
                        true => self.unsent.remove(name),
                        false => self.unsent.insert(name.clone()),
                    };
                }
                self.changes.push((names, reply));
            }
            Request::Position(number, reply) => match self.known {
                Some((position, covered)) if number < covered => drop(reply.send(Ok(position))),
                _ => self.positions.push(reply),
            },
        }
    }

    /// What a new connection must run, before the changes that are unsent.
    pub(super) fn set_up(&self) -> String {
        self.channels.iter().map(|name| statement(name, true)).collect()
    }

    /// The channels that are to change.
    pub(super) fn unsent(&self) -> Vec<String> {
        self.unsent.iter().cloned().collect()
    }

    pub(super) fn sql_for(&self, names: &[String]) -> String {
        names.iter().map(|name| statement(name, !self.channels.contains(name))).collect()
    }

    pub(super) fn note_sent(&mut self, names: &[String]) {
        for name in names {
            self.unsent.remove(name);
            if !self.channels.remove(name) {
                self.channels.insert(name.clone());
            }
        }
    }

    pub(super) fn note_refused(&mut self, name: &String, error: &Error) {
        self.unsent.remove(name);
        for (_, reply) in self.changes.extract_if(.., |(names, _)| names.contains(name)) {
            drop(reply.send(Err(error.clone())));
        }
    }

    /// The changes so far have been made, or a `Missed` is to come that covers them.
    pub(super) fn confirm_changes(&mut self) {
        for (_, reply) in self.changes.drain(..) {
            drop(reply.send(Ok(())));
        }
    }

    pub(super) fn wants_position(&self) -> bool {
        !self.positions.is_empty()
    }

    /// The answer was asked for after `covered` notifications.
    pub(super) fn give_position(&mut self, answer: &Result<Position, Error>, covered: u64) {
        if let Ok(position) = answer {
            self.known = Some((*position, covered));
        }
        for reply in self.positions.drain(..) {
            drop(reply.send(answer.clone()));
        }
    }
}

fn statement(channel: &str, is_wanted: bool) -> String {
    let verb = if is_wanted { "LISTEN" } else { "UNLISTEN" };
    format!("{verb} \"{}\";", channel.replace('"', "\"\""))
}
