//! The locks and wakers around the machines.
//!
//! The models in `loom-tests/` mount this folder and `machine/` as they are, over loom's
//! primitives. So nothing here may import anything of the crate's but `machine` and `sync`.

pub(crate) mod first_use;
pub(crate) mod gate;
pub(crate) mod queue;
