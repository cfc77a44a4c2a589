//! What the drivers for deadpool's and bb8's managers share.

mod custody;
mod error;

pub(super) use custody::Custody;
pub(super) use error::Convert;
pub use error::ManagerError;
