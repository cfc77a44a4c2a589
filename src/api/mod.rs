//! The public face: a pool, its builder, and a group of pools.

mod builder;
mod companion;
mod directory;
mod group;
mod pool;
mod replicas;
mod sessions;

pub use builder::Builder;
pub use companion::Companion;
pub use group::PoolGroup;
pub use pool::Pool;
