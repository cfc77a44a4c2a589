//! Managers that were written for deadpool and bb8, as drivers.

mod bb8_contract;
mod deadpool_contract;
mod errors;
#[path = "../common/events.rs"]
mod events;
mod postgres;
mod redis;
mod support;
