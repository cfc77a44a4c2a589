//! What the pool tells a driver of a statement that may travel with others.

/// Where a statement stands in its flight, for [`Operation::pipeline`](crate::driver::Operation::pipeline).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// No other is sent before it has ended.
    Alone,
    /// All before it have ended, and others may follow before it has.
    Leader,
    /// Those before it may still be running. It must not run unless whatever was deferred to its
    /// leader, such as a reset or a BEGIN, has worked.
    Follower,
}
