//! Loom's models of the pool, one file for each promise: `cargo test --features loom`.
//!
//! `machine` and `handoff` are the files that ship, compiled over this target's own `sync`.
//! `scripts/plant-faults` shows that the models can fail.

#[allow(dead_code, reason = "the library uses more of it than the models do")]
#[path = "../src/handoff/mod.rs"]
mod handoff;
#[allow(dead_code, reason = "the library uses more of it than the models do")]
#[path = "../src/machine/mod.rs"]
mod machine;

mod harness;
mod sync;

mod cancel;
mod changed_waker;
mod close;
mod dead_grant;
mod fast_path;
mod first_checkout;
mod late_poll;
mod order;
mod reaper;
mod release;
mod replacement;
mod resize;
mod scope_end;
mod timeout;
mod transaction;
mod turn_order;
