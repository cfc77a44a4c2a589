//! The current scope: a pointer that moves into a thread-local for each poll, and out again.

use super::ambient::Ambient;
use super::holdings::Holdings;
use super::layers::Layer;
use super::loans::{Lender, Loan};
use super::order::Order;
use super::pins::{self, Nest};
use super::written::Records;
use crate::base::Site;
use crate::rt::{self, Mutex};
use crate::server::{Label, Origin, Remembered};
use std::cell::{Cell, RefCell};
use std::mem::{self, ManuallyDrop};
use std::sync::{Arc, Weak};
use tokio::task;

const MOST_SPARES: usize = 32;

type Spares = Vec<Box<Context>>;

rt::local! {
    // Empty between polls, so it needs no destructor, and stays usable while a thread exits.
    static CURRENT: ManuallyDrop<Cell<Option<Box<Context>>>> = const { ManuallyDrop::new(Cell::new(None)) };
    /// The contexts of scopes that have ended, so that the next ones allocate nothing.
    static SPARES: RefCell<Spares> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Role {
    /// It joins the scope that it is entered in, and becomes an owner if there is none.
    #[default]
    Joining,
    /// It becomes an owner wherever it is first entered.
    Isolated,
    /// Like the two above, and then an owner that holds a connection only while it needs one.
    Elastic,
    IsolatedElastic,
    /// Like `Joining`, but it does not pin an elastic scope that it joins.
    Transaction,
    Owner,
    /// It stands in for a scope that lives elsewhere.
    Guest,
    /// It stands in for nothing, and at most joins.
    Bystander,
}

#[derive(Default)]
pub(super) struct Context {
    pub(super) role: Role,
    /// Where it was made. While another scope has joined it, the two have swapped theirs.
    pub(super) site: Option<Site>,
    /// Another task that is polled inside this one, as on a `LocalSet`, must not see it.
    pub(super) task: Option<task::Id>,
    pub(super) own: Holdings,
    /// The holdings move here when the scope is first lent.
    pub(super) lent: Option<Arc<Mutex<Holdings>>>,
    pub(super) ambient: Option<Arc<Ambient>>,
    /// The connections that code outside the innermost scope has used, a bit for each.
    pub(super) not_own: u64,
    /// In a scope that joins another, that one's `uses` at the end of the last poll.
    pub(super) uses_seen: u64,
    /// The branches that found the task's budget spent.
    pub(super) yielded: Order,
    pub(super) rare: Option<Box<Rare>>,
}

/// What few scopes have, kept apart so that the others end quickly.
#[derive(Default)]
pub(super) struct Rare {
    /// In a stand-in: the declarations that were lent with the scope.
    pub(super) layer: Option<Layer>,
    /// In an ordinary scope that has joined an elastic one.
    pub(super) nest: Option<Arc<Nest>>,
    /// In an elastic scope or its stand-in: the outermost ordinary scope that the caller is inside.
    pub(super) nested_in: Weak<Nest>,
    /// Once it has been lent by hand.
    pub(super) lender: Option<Arc<Lender>>,
    /// In a stand-in: the loan that it has come from.
    pub(super) loan: Option<Arc<Loan>>,
    /// It stands in for one who has asked an actor.
    #[cfg(any(feature = "actix", feature = "kameo", feature = "ractor"))]
    pub(super) is_asked: bool,
    pub(super) name: Option<Arc<str>>,
}

impl Context {
    #[inline]
    pub(super) fn new(role: Role, site: Site) -> Box<Self> {
        let spare = SPARES.try_with(|spares| spares.borrow_mut().pop());
        let mut context = spare.ok().flatten().unwrap_or_default();
        context.role = role;
        context.site = Some(site);
        context
    }

    /// Whether it is neither lent, named, isolated nor in a transaction.
    #[inline]
    pub(super) fn is_simple(&self) -> bool {
        self.lent.is_none() && self.ambient.is_none() && self.rare.is_none()
    }

    pub(super) fn name(&self) -> Option<Arc<str>> {
        self.rare.as_ref()?.name.clone()
    }

    /// `f` must run no foreign code, such as a handle's destructor.
    #[inline]
    pub(super) fn holdings<R>(&mut self, f: impl FnOnce(&mut Holdings) -> R) -> R {
        let mut locked;
        f(match &self.lent {
            None => &mut self.own,
            Some(lent) => {
                locked = lent.lock();
                &mut locked
            }
        })
    }

    pub(super) fn records(&mut self) -> Records {
        // So that the context is not kept as a spare, with these in it.
        self.rare.get_or_insert_default();
        let first = || Arc::new(Mutex::new(Vec::new()));
        self.holdings(|holdings| holdings.written.get_or_insert_with(first).clone())
    }

    pub(super) fn lend(&mut self) -> Arc<Mutex<Holdings>> {
        let share = || {
            self.own.remembered = self.own.task.map(Remembered::new);
            Arc::new(Mutex::new(mem::take(&mut self.own)))
        };
        self.lent.get_or_insert_with(share).clone()
    }

    #[inline]
    pub(super) fn begin(&mut self, task: Option<task::Id>) {
        self.role = Role::Owner;
        self.task = task;
        self.not_own = 0;
        self.own.origin = Origin::new_scope();
        self.own.task = task;
    }

    pub(super) fn begin_as(&mut self, role: Role, task: Option<task::Id>) {
        self.begin(task);
        if matches!(role, Role::Elastic | Role::IsolatedElastic) {
            self.own.elastic = Some(Box::default());
            self.lend();
        }
    }

    pub(super) fn nest(&self) -> Weak<Nest> {
        self.rare.as_ref().map(|rare| rare.nested_in.clone()).unwrap_or_default()
    }

    pub(super) fn lent_layer(&mut self) -> Option<&mut Layer> {
        self.rare.as_mut()?.layer.as_mut()
    }

    /// Follows the scope to another task, so that the end of the old one does not look like a leak.
    pub(super) fn move_to(&mut self, task: Option<task::Id>) {
        if mem::replace(&mut self.task, task) != task && self.role == Role::Owner {
            let remembered = task.filter(|_| self.lent.is_some()).map(Remembered::new);
            let handles = self.holdings(|holdings| {
                holdings.task = task;
                holdings.remembered = remembered;
                holdings.handles()
            });
            for handle in &handles {
                handle.moved_to(task);
            }
        }
    }

    /// Gives back what the scope owns.
    #[inline]
    pub(super) fn end(mut self: Box<Self>) {
        if !self.is_simple() || !self.own.others.is_empty() {
            return self.end_fully();
        }
        if let Some((handle, last_taken)) = self.own.first.vacate() {
            handle.end(last_taken);
        }
        self.not_own = 0;
        self.uses_seen = 0;
        self.yielded = Order::default();
        _ = SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < MOST_SPARES {
                spares.push(self);
            }
        });
    }

    /// It takes the box, to keep its drop off the usual path.
    fn end_fully(mut self: Box<Self>) {
        if self.role == Role::Owner {
            while let Some((handle, last_taken)) = self.holdings(Holdings::drain) {
                handle.end(last_taken);
            }
            // Its guests may be waiting for checkouts of their own.
            if let Some(holdings) = &self.lent {
                pins::wake_all(holdings);
            }
        }
    }
}

#[inline]
pub(super) fn swap_current(other: &mut Option<Box<Context>>) {
    // Unlike `with`, `try_with` is inlined. It cannot fail where there is no destructor.
    _ = CURRENT.try_with(|current| {
        let before = current.replace(other.take());
        mem::forget(mem::replace(other, before));
    });
}

/// The thread's current scope, of whichever task. Until this is dropped, nothing else sees one.
pub(super) struct Current(Option<Box<Context>>);

impl Current {
    #[inline]
    pub(super) fn take() -> Self {
        Self(CURRENT.try_with(|current| current.take()).ok().flatten())
    }

    #[inline]
    pub(super) fn get(&mut self) -> Option<&mut Context> {
        self.0.as_deref_mut()
    }

    #[inline]
    pub(super) fn of(&mut self, task: Option<task::Id>) -> Option<&mut Context> {
        self.get().filter(|context| context.task == task)
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        // Whatever ran meanwhile has left none, and this spares a call that would find that out.
        _ = CURRENT.try_with(|current| mem::forget(current.replace(self.0.take())));
    }
}

/// Runs `f` on the current scope, if `task` has one. Whatever `f` calls sees no scope.
#[inline]
pub(super) fn with<R>(task: Option<task::Id>, f: impl FnOnce(&mut Context) -> R) -> Option<R> {
    Current::take().of(task).map(f)
}

/// If not, the caller is surely in no transaction, of any pool.
#[inline]
pub(super) fn has_ambient() -> bool {
    Current::take().get().is_some_and(|context| context.ambient.is_some())
}

/// Where the innermost scope or transaction was opened.
pub(crate) fn site() -> Option<Site> {
    with(rt::task_id(), |context| context.site)?
}

pub(crate) fn is_scoped() -> bool {
    with(rt::task_id(), |_| ()).is_some()
}

/// For a call that a library has made. A scope's line stands in for the driver's, if there is one.
pub(crate) fn library_label() -> Option<Label> {
    Label::new(None, !is_scoped())
}
