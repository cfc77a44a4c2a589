//! A program, as a tree that can be run, printed and shrunk.

use crate::topics::{Kind, Topic};
use std::fmt;

#[derive(Clone)]
pub struct Program {
    pub max_size: usize,
    pub topics: Vec<&'static Topic>,
    /// They run one after another. One that is refused ends there, as if by `?`.
    pub owners: Vec<Step>,
}

#[derive(Clone)]
pub enum Step {
    Statement(Statement),
    Block(Block, Vec<Step>),
}

#[derive(Clone)]
pub struct Statement {
    pub kind: Kind,
    pub route: Route,
    /// `$1` is the time at which its owner began, in seconds, as text.
    pub sql: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Query,
    Batch,
    QueryUnderRun,
    BatchUnderRun,
}

#[derive(Clone, Debug)]
pub enum Block {
    /// Only groups its steps.
    Sequence,
    Scope,
    Elastic,
    Isolated,
    Session(Settings),
    /// `Pool::transaction`.
    Ambient(Mode, End),
    /// `BEGIN` or `SAVEPOINT`, as SQL.
    Raw(End),
    /// A loan of the scope, by `lend()`.
    Lent,
    /// Its scope's connection is kept by hand meanwhile, and nothing is done with it.
    Beside(Holder),
    /// Its steps run side by side, each on a handle of its own.
    Siblings,
    /// Its statements are awaited together, where that gives them an order.
    Flight(Option<Mishap>),
}

/// What becomes of one more statement in the middle of a flight, which only the pool is sent.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Drop,
    Timeout,
    Cut,
}

#[derive(Clone, Copy, Debug)]
pub enum Holder {
    Guard,
    Transaction,
}

pub type Settings = Vec<(&'static str, &'static str)>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Default,
    ReadOnly,
    RepeatableRead,
}

/// How a transaction ends unless one of its statements fails, which rolls it back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Commit,
    RollBack,
    /// Only for a raw transaction that is its owner's last step.
    LeftOpen,
}

impl Step {
    pub fn statements(&self) -> usize {
        match self {
            Self::Statement(_) => 1,
            Self::Block(_, body) => body.iter().map(Self::statements).sum(),
        }
    }

    fn print(&self, f: &mut fmt::Formatter<'_>, indent: usize) -> fmt::Result {
        match self {
            Self::Statement(it) => writeln!(f, "{:indent$}{:?}: {}", "", it.route, it.sql),
            Self::Block(block, body) => {
                writeln!(f, "{:indent$}{block:?}", "")?;
                body.iter().try_for_each(|step| step.print(f, indent + 4))
            }
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let topics: Vec<_> = self.topics.iter().map(|topic| topic.name).collect();
        writeln!(f, "A pool of {}, and the topics {topics:?}", self.max_size)?;
        self.owners.iter().try_for_each(|owner| owner.print(f, 4))
    }
}
