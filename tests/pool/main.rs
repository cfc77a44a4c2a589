//! The pool through its public API, on a fake driver. Time is paused wherever it matters.

mod blocking;
mod control;
mod declared;
mod departures;
mod diagnosis;
mod elastic;
mod events;
mod fake;
mod group;
mod identities;
mod lending;
mod loans;
#[cfg(feature = "macros")]
mod macros;
#[cfg(feature = "metrics")]
mod metrics;
mod nesting;
mod overlap;
mod overload;
mod ownership;
mod pins;
mod queue;
mod reaper;
mod replica_load;
mod replicas;
mod reserve;
mod runtimes;
mod scaling;
mod seconds;
#[cfg(feature = "serde")]
mod serde;
mod sessions;
mod settings;
mod sizing;
mod spawned;
mod stalls;
mod support;
mod turns;
mod upkeep;
mod watchdog;
