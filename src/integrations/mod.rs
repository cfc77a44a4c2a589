//! Scopes for the messages and requests of frameworks, built on the public API alone.

#[cfg(feature = "actix")]
pub mod actix;
#[cfg(any(feature = "actix", feature = "kameo", feature = "ractor", feature = "tower"))]
mod in_scope;
#[cfg(feature = "kameo")]
pub mod kameo;
#[cfg(feature = "ractor")]
pub mod ractor;
#[cfg(feature = "tower")]
pub mod tower;
