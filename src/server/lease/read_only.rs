//! Keeping a turn that may only read from writing, in a transaction that may write.

use super::{Needs, Turn};
use crate::base::Error;
use crate::contract::{Driver, Step};
use crate::server::ExtraLevel;

/// What a turn is allowed to do.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    ReadWrite,
    ReadOnly,
    /// The same, but it may try to write, and the server can be made to refuse.
    Enforced,
}

impl<D: Driver> Turn<D> {
    /// Whether a savepoint must be opened or ended.
    pub(super) fn must_change_level(&self, needs: &Needs) -> bool {
        self.has_read_only_level() || self.needs_read_only_level(needs)
    }

    fn has_read_only_level(&self) -> bool {
        self.link.as_ref().is_some_and(|link| {
            link.session.extra_level() == Some(ExtraLevel::ReadOnly)
                && link.session.depth() > usize::from(self.depth())
        })
    }

    fn needs_read_only_level(&self, needs: &Needs) -> bool {
        needs.access == Access::Enforced && self.frame.as_ref().is_some_and(|it| !it.read_only)
    }

    /// Ends the last turn's read-only savepoint, and opens this one's.
    pub(super) async fn change_level(&mut self, needs: &Needs) -> Result<(), Error> {
        let depth = usize::from(self.depth());
        if self.has_read_only_level() {
            self.step(Step::Release { depth: depth + 1 }).await?;
            self.link()?.session.close_levels(depth);
        }
        if self.needs_read_only_level(needs) {
            self.step(Step::Savepoint { depth: depth + 1, read_only: true }).await?;
            self.link()?.session.open_extra_level(ExtraLevel::ReadOnly);
        }
        Ok(())
    }
}
