//! What goes with a message to an actor: the sender's scope if it waits for the answer, and else only its
//! sessions.
//!
//! | The asker stops waiting, or gets no answer | Then |
//! |---|---|
//! | Before the handler has begun | The handler does not run |
//! | After that | The asker's transactions fail, since they may hold half of the handler's work |

use super::lend::lend_unrecorded;
use super::{Lent, Scope, layers};
use crate::base::{Error, ErrorKind, Site};
use crate::rt::Mutex;
use crate::server::{Frame, Origin, Serving, Undelivered};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::panic::Location;
use std::sync::Arc;

enum Stage {
    Sent { _noted: Option<Undelivered> },
    Begun,
    Withdrawn,
}

/// The part of an ask that both ends have.
struct Ask {
    stage: Mutex<Stage>,
    site: Site,
    /// The innermost of each pool.
    frames: Vec<Arc<Frame>>,
}

impl Ask {
    fn advance(&self, next: Stage) -> Stage {
        std::mem::replace(&mut *self.stage.lock(), next)
    }

    fn fail(&self, kind: ErrorKind, why: &str) {
        let error = Error::new(kind, format!("the actor that was asked at {} {why}", self.site));
        for frame in &self.frames {
            frame.fail(&error);
        }
    }
}

/// Travels in the mailbox.
pub(crate) struct Errand {
    lent: Lent,
    mailbox: u64,
    sender: Option<Origin>,
    ask: Option<Arc<Ask>>,
}

/// Stays with the asker. Dropping it says that no answer has come.
pub(crate) struct Asked(Option<Arc<Ask>>);

/// Stays with the handler while that runs.
pub(crate) struct Handling {
    lent: Lent,
    #[cfg_attr(not(feature = "actix"), expect(dead_code))]
    ask: Option<Arc<Ask>>,
    _serving: Serving,
}

fn name(mailbox: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(mailbox)
}

impl Errand {
    /// `mailbox` is the same for all messages to one actor.
    pub(crate) fn ask(mailbox: impl Hash, site: &'static Location<'static>) -> (Self, Asked) {
        let (lent, mailbox, site) = (lend_unrecorded(), name(mailbox), Site(site));
        let ambient = lent.scope.as_ref().and_then(|share| share.ambient.as_ref());
        let frames = Vec::from_iter(ambient.into_iter().flat_map(|it| it.frames().cloned()));
        let sender = lent.scope.as_ref().map(|share| share.holdings.lock().origin);
        let _noted = sender.map(|it| Undelivered::new(it, Some(mailbox), site, !frames.is_empty()));
        let ask = Arc::new(Ask { stage: Mutex::new(Stage::Sent { _noted }), site, frames });
        (Self { lent, mailbox, sender, ask: Some(ask.clone()) }, Asked(Some(ask)))
    }

    pub(crate) fn tell(mailbox: impl Hash) -> Self {
        let lent = Lent { scope: None, declared: Some(layers::for_spawned()), loan: None };
        Self { lent, mailbox: name(mailbox), sender: None, ask: None }
    }

    /// `None` if the handler must not run.
    pub(crate) fn begin(self) -> Option<Handling> {
        let Self { lent, mailbox, sender, ask } = self;
        let is_withdrawn = |ask: &Arc<Ask>| matches!(ask.advance(Stage::Begun), Stage::Withdrawn);
        (!ask.as_ref().is_some_and(is_withdrawn)).then(|| Handling {
            lent,
            ask,
            _serving: Serving::new(mailbox, sender),
        })
    }
}

impl Asked {
    /// Returns whether the answer is from a handler that had the asker's scope.
    pub(crate) fn answered(mut self) -> bool {
        let Some(ask) = self.0.take() else { return false };
        let was_begun = matches!(ask.advance(Stage::Withdrawn), Stage::Begun);
        if !was_begun {
            ask.fail(
                ErrorKind::Misuse,
                "takes no scope with its messages, and has run outside this transaction",
            );
        }
        was_begun
    }
}

impl Drop for Asked {
    fn drop(&mut self) {
        if let Some(ask) = self.0.take()
            && matches!(ask.advance(Stage::Withdrawn), Stage::Begun)
        {
            ask.fail(ErrorKind::RolledBack, "had begun its work, and no answer was taken from it");
        }
    }
}

impl Handling {
    /// A stand-in for the sender.
    #[track_caller]
    pub(crate) fn scope(&self) -> Scope {
        let mut scope = self.lent.scope();
        if let Some(context) = scope.context.as_mut().filter(|_| self.lent.scope.is_some()) {
            context.rare.get_or_insert_default().is_asked = true;
        }
        scope
    }

    /// For a handler that cannot be given the sender's scope. Fails the sender's transactions, and
    /// returns whether it has any.
    #[cfg(feature = "actix")]
    pub(crate) fn refuse(&self, why: &str) -> bool {
        self.ask
            .as_ref()
            .inspect(|ask| ask.fail(ErrorKind::Misuse, why))
            .is_some_and(|it| !it.frames.is_empty())
    }

    /// Whether the caller runs in the scope of one who has asked.
    #[cfg(feature = "actix")]
    pub(crate) fn is_current() -> bool {
        let is_asked = |it: &mut super::Context| it.rare.as_ref().is_some_and(|rare| rare.is_asked);
        super::context::with(crate::rt::task_id(), is_asked) == Some(true)
    }
}
