//! Scopes for the messages and requests of frameworks, built on the public API alone.

#[cfg(feature = "actix")]
pub mod actix;
#[cfg(feature = "actix-web")]
pub mod actix_web;
#[cfg(any(
    feature = "actix",
    feature = "actix-web",
    feature = "kameo",
    feature = "ractor",
    feature = "tower"
))]
mod in_scope;
#[cfg(feature = "kameo")]
pub mod kameo;
#[cfg(feature = "ractor")]
pub mod ractor;
#[cfg(any(feature = "actix-web", feature = "tower"))]
mod request;
#[cfg(feature = "tower")]
pub mod tower;
