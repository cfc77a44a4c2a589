//! Transaction steps that wait for the next statement.

use crate::driver::Step;
use std::collections::VecDeque;

/// In the order in which the server must get them.
#[derive(Default)]
pub(crate) struct Unsent(pub(in crate::drivers) VecDeque<Step>);

impl Unsent {
    /// Takes a step that can wait, or that ends a level which the server has not heard of. Any
    /// other must be sent now, and makes those that were waiting needless.
    pub(crate) fn absorb(&mut self, step: Step) -> bool {
        match (step, self.opening(step)) {
            (_, Some(at)) => self.0.truncate(at),
            (Step::Begin { .. } | Step::Savepoint { .. } | Step::Release { .. }, None) => {
                self.0.push_back(step);
            }
            (Step::Verify | Step::Flush | Step::ResetSession, None) => return false,
            // A rollback frees locks, so it does not wait.
            (Step::Commit | Step::Rollback | Step::RollbackTo { .. }, None) => {
                self.0.clear();
                return false;
            }
        }
        true
    }

    /// Whether a step must be sent now. It changes nothing.
    pub(crate) fn is_due(&self, step: Step) -> bool {
        let may_wait =
            matches!(step, Step::Begin { .. } | Step::Savepoint { .. } | Step::Release { .. });
        !may_wait && self.opening(step).is_none()
    }

    /// Whether the savepoint at `depth` is neither here nor on the server, as after its refusal.
    pub(crate) fn has_skipped(&self, depth: usize) -> bool {
        let is_inside = |step: &Step| match *step {
            Step::Savepoint { depth: other, .. } | Step::Release { depth: other } => other > depth,
            _ => false,
        };
        self.opening(Step::RollbackTo { depth }).is_none() && !self.0.iter().all(is_inside)
    }

    /// The place of the step that opens the level which `step` ends.
    fn opening(&self, step: Step) -> Option<usize> {
        self.0.iter().rposition(|unsent| match (*unsent, step) {
            (Step::Begin { .. }, Step::Commit | Step::Rollback) => true,
            (
                Step::Savepoint { depth, .. },
                Step::Release { depth: ended } | Step::RollbackTo { depth: ended },
            ) => depth == ended,
            _ => false,
        })
    }

    pub(crate) fn has_begin(&self) -> bool {
        matches!(self.0.front(), Some(Step::Begin { .. }))
    }
}
