//! Keeping a statement from going without the state that another has left on its connection.

use super::{Operation, Source};
use crate::scope::context;
use crate::{Driver, Error, ErrorKind};

impl<D: Driver> Operation<D> {
    /// Fails if the owner's earlier statements may have run on another connection: it has lost one, or
    /// its scope is elastic.
    ///
    /// Call it after a step, for a statement that [reads state](Self::reading_state) which this
    /// connection may lack.
    pub fn check_same_connection(&self) -> Result<(), Error> {
        let Source::Conn(conn) = &self.source else { return Ok(()) };
        let words = || {
            format!(
                "the statement at {} reads what an earlier one left on its connection",
                self.site
            )
        };
        match conn.lease().earlier_loss() {
            Some(loss) => Err(loss.leads_to(ErrorKind::SessionLost, words())),
            None if conn.tie.is_some() => Err(Error::misuse(format!(
                "{}, but in this elastic scope that one had another connection. Put both in one \
                 transaction or in one scopepool::scope()",
                words()
            ))),
            None => Ok(()),
        }
    }

    /// Says whether the statement reads the latest id that was generated, and whether it may generate one.
    #[cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]
    pub(crate) fn mark_ids(&mut self, reads: bool, makes: bool) {
        (self.reads_id, self.makes_id) = (reads, makes);
    }

    /// No rollback puts the latest id back.
    #[cold]
    pub(super) fn id_of_earlier_attempt(&self) -> Error {
        let words = format!(
            "the statement at {} reads the id of an insert from before its transaction, which is running \
             again, and the attempt before may have replaced that id. Read it before the transaction",
            self.site
        );
        let error = Error::new(ErrorKind::SessionLost, words);
        self.frame.iter().for_each(|frame| frame.fail_transaction(&error));
        error
    }

    pub(super) fn check_scope(&self) -> Result<(), Error> {
        if !self.needs_scope || matches!(self.source, Source::Conn(_)) || context::is_scoped() {
            return Ok(());
        }
        let (what, other_fix) = match self.reads_state {
            true => (
                "reads what an earlier one left on its connection",
                "have that one return the value",
            ),
            false => (
                "begins or ends state that only its own connection has",
                "use transaction(), with_session() or on_connect",
            ),
        };
        Err(Error::misuse(format!(
            "the statement at {} was not run: it {what}, and outside a scope each call has a connection \
             to itself. Put the calls in one scopepool::scope() or in one batch, or {other_fix}",
            self.site
        )))
    }
}
