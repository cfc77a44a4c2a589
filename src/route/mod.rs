//! A primary and its replicas: which of them serves a read.
//!
//! Each server has a pool of its own, which knows of no other. [`Servers`] holds them together. A task
//! watches how far every server has come (`watch`, `tracker`). Callers note when they have written
//! (`callers`), and each read goes to a server that has those writes (`read`). A replica's progress can
//! go back, after a restart, so a read is checked again once it has its turn (`admit`).

mod admit;
mod callers;
mod news;
mod read;
mod replicas;
mod servers;
mod tracker;
mod watch;

pub(crate) use admit::{Intent, Route};
pub(crate) use read::{Read, is_read};
pub(crate) use replicas::ReplicaDrivers;
use replicas::Replicas;
pub(crate) use servers::{Servers, WeakServers};
use tracker::Need;
