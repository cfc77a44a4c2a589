//! What the suite found.

use super::stage::Stop;
use std::fmt;

/// The result of each check. It displays as a list, with the reason for each failure.
#[derive(Debug)]
#[must_use = "call assert_passed(), or look at failed()"]
pub struct Findings(Vec<(&'static str, Result<(), Stop>)>);

impl Findings {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn record(&mut self, check: &'static str, result: Result<(), Stop>) {
        self.0.push((check, result));
    }

    /// The names of the checks that failed.
    pub fn failed(&self) -> Vec<&'static str> {
        self.named(|stop| matches!(stop, Stop::Failed(_)))
    }

    /// The names of the checks that need a probe which was left at its default.
    pub fn skipped(&self) -> Vec<&'static str> {
        self.named(|stop| matches!(stop, Stop::Skipped))
    }

    /// For the end of a test.
    ///
    /// # Panics
    ///
    /// If any check failed.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.failed().is_empty(), "the driver does not conform:\n{self}");
    }

    fn named(&self, is_wanted: impl Fn(&Stop) -> bool) -> Vec<&'static str> {
        let wanted = self.0.iter().filter(|(_, result)| result.as_ref().is_err_and(&is_wanted));
        wanted.map(|(check, _)| *check).collect()
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(check, result)| match result {
            Ok(()) => writeln!(f, "ok       {check}"),
            Err(Stop::Skipped) => writeln!(f, "skipped  {check}"),
            Err(Stop::Failed(why)) => writeln!(f, "FAILED   {check}: {why}"),
        })
    }
}
