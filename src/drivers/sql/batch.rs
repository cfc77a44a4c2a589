//! Whether a text is whole in itself, or depends on other calls on the same connection.

use super::lexer::Token;
use super::statement::Statement;
use super::{Reading, may_write};

/// Besides INSERT, these may generate an id.
const ID_VERBS: &[&str] = &["replace", "load", "merge", "copy", "create", "call", "execute"];
const OPEN: Token<'_> = Token::Symbol(b'(');

/// What a statement is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Its rows, or what it stores. It may use the state that those before it have left.
    Works,
    /// State for later statements.
    Leaves,
    /// Taking such state away.
    Undoes,
    Begins,
    Ends,
    /// It opens a transaction if there is none.
    #[cfg(feature = "sqlite")]
    Savepoint,
    #[cfg(feature = "sqlite")]
    Release,
    /// Nothing before it is unfinished, as at the end of a routine's body.
    #[cfg(feature = "mysql")]
    Completes,
}

/// What a statement reads of those before it.
#[derive(Clone, Copy)]
pub(super) enum Leftover {
    /// The latest id that was generated.
    Id,
    /// How many rows the latest write changed.
    #[cfg(feature = "sqlite")]
    Changes,
    /// The counts or the warnings of the statement just before.
    #[cfg(feature = "mysql")]
    Diagnostics,
}

#[derive(Default)]
pub(super) struct Batch<'a> {
    has_statement: bool,
    #[cfg(feature = "sqlite")]
    has_written: bool,
    /// A statement that has ended may have generated an id.
    pub(super) has_made_id: bool,
    /// The one that is going by may.
    makes_id: bool,
    /// A transaction is open. If a savepoint opened it, this is its name.
    open: Option<Token<'a>>,
    /// The state that no work has followed yet, by its name if it is a setting.
    unused: Vec<Token<'a>>,
    /// The words of the statements that change settings. Work has followed the first `used`.
    settings: Vec<Token<'a>>,
    used: usize,
}

impl<'a> Batch<'a> {
    pub(super) fn observe(&mut self, statement: &Statement<'a>, calls_make_ids: bool) {
        let [earlier, previous, token] = statement.recent;
        self.makes_id = self.makes_id
            || token.is_any(&["insert", "nextval"])
            || (previous == Token::Nothing && token.is_any(ID_VERBS))
            || (earlier.is("last_insert_id") && previous == OPEN && token != Token::Symbol(b')'))
            || (calls_make_ids && (may_write(statement) || statement.head[0].is("do")));
        if is_setting(statement) && !statement.recent[2].content().is_empty() {
            self.settings.push(statement.recent[2]);
        }
    }

    /// Notes a leftover that is read, unless the batch has left it itself.
    pub(super) fn read(
        &self,
        leftover: Leftover,
        statement: &Statement<'_>,
        reading: &mut Reading,
    ) {
        // A definition only keeps the call for later.
        if statement.head[0].is_any(&["create", "alter", "grant", "revoke"]) {
            return;
        }
        match leftover {
            Leftover::Id => reading.reads_id |= !self.has_made_id,
            #[cfg(feature = "sqlite")]
            Leftover::Changes => reading.reads_counts |= !self.has_written,
            #[cfg(feature = "mysql")]
            Leftover::Diagnostics => reading.reads_counts |= !self.has_statement,
        }
    }

    pub(super) fn conclude(&mut self, role: Role, statement: &Statement<'a>) {
        let is_first = !std::mem::replace(&mut self.has_statement, true);
        self.has_made_id |= std::mem::take(&mut self.makes_id);
        #[cfg(feature = "sqlite")]
        {
            self.has_written |= role == Role::Works && !statement.head[0].is("select");
        }
        match role {
            Role::Works => {
                self.unused.clear();
                self.used = self.settings.len();
            }
            Role::Leaves => self.unused.push(setting_name(statement)),
            // What it would end is an earlier call's.
            Role::Undoes | Role::Ends if is_first => self.unused.push(Token::Nothing),
            Role::Undoes => self.unused.clear(),
            Role::Begins => self.open = Some(Token::Nothing),
            Role::Ends => self.open = None,
            #[cfg(feature = "sqlite")]
            Role::Savepoint => self.open = self.open.or(Some(statement.recent[2])),
            #[cfg(feature = "sqlite")]
            Role::Release => self.open = self.open.filter(|it| !same(*it, statement.recent[2])),
            #[cfg(feature = "mysql")]
            Role::Completes => (self.open, self.unused) = (None, Vec::new()),
        }
    }

    pub(super) fn leaves_transaction_open(&self) -> bool {
        self.open.is_some()
    }

    /// A setting that the batch has changed for its own work may be put back at its end.
    pub(super) fn is_whole(&self) -> bool {
        let is_put_back =
            |name: &Token<'_>| self.settings[..self.used].iter().any(|it| same(*it, *name));
        self.open.is_none() && self.unused.iter().all(is_put_back)
    }
}

fn is_setting(statement: &Statement<'_>) -> bool {
    statement.head[0].is_any(&["set", "pragma"])
}

fn setting_name<'a>(statement: &Statement<'a>) -> Token<'a> {
    let is_name = |it: &Token<'_>| !it.content().is_empty() && !it.is_any(&["session", "local"]);
    let name = statement.head.into_iter().skip(1).find(is_name);
    name.filter(|_| is_setting(statement)).unwrap_or_default()
}

fn same(one: Token<'_>, other: Token<'_>) -> bool {
    one.content().eq_ignore_ascii_case(other.content())
}
