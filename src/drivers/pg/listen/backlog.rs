//! A listener's channels, and the requests that the server has yet to hear of.

use super::requests::{Reply, Request};
use crate::{Error, Position};
use std::collections::BTreeSet;

pub(super) struct Backlog {
    channels: BTreeSet<String>,
    /// The statements that bring the connection up to `channels`.
    unsent: String,
    changes: Vec<Reply<()>>,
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
            Request::Listen(names, reply) => {
                self.unsent.extend(names.iter().map(|name| statement("LISTEN", name)));
                self.channels.extend(names);
                self.changes.push(reply);
            }
            Request::Unlisten(names, reply) => {
                for name in names {
                    self.unsent += &statement("UNLISTEN", &name);
                    self.channels.remove(&name);
                }
                self.changes.push(reply);
            }
            Request::Position(number, reply) => match self.known {
                Some((position, covered)) if number < covered => drop(reply.send(Ok(position))),
                _ => self.positions.push(reply),
            },
        }
    }

    /// All that a new connection must run. Later changes then go on top of that.
    pub(super) fn start_over(&mut self) -> String {
        self.unsent.clear();
        self.channels.iter().map(|name| statement("LISTEN", name)).collect()
    }

    pub(super) fn take_unsent(&mut self) -> Option<String> {
        Some(std::mem::take(&mut self.unsent)).filter(|sql| !sql.is_empty())
    }

    /// The changes so far have been made, or a `Missed` is to come that covers them.
    pub(super) fn confirm_changes(&mut self) {
        for reply in self.changes.drain(..) {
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

fn statement(verb: &str, channel: &str) -> String {
    format!("{verb} \"{}\";", channel.replace('"', "\"\""))
}
