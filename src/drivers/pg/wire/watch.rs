//! Whether the pool's transaction is still the one that the server has open.

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Watch {
    /// The server has no transaction of the pool's.
    #[default]
    Off,
    /// Its BEGIN is in front of a text that may end it.
    OpeningThreatened,
    Open,
    /// A text that may end it has been sent, so the tag ROLLBACK no longer means a savepoint.
    Threatened,
    /// Something else has rolled it back, and nothing has run since.
    RolledBack,
    /// The same, and what runs now is in another transaction.
    Replaced,
    /// Some of the work that was meant for it may be committed.
    InDoubt,
}

impl Watch {
    /// A text that may begin or end a transaction is sent. `has_begin` says that the pool's own
    /// BEGIN is in front of it.
    pub(super) fn note_control(&mut self, has_begin: bool) {
        *self = match *self {
            Self::Off if has_begin => Self::OpeningThreatened,
            Self::Open => Self::Threatened,
            other => other,
        };
    }

    /// The server has confirmed the pool's BEGIN.
    pub(super) fn begin(&mut self) {
        *self = if *self == Self::OpeningThreatened { Self::Threatened } else { Self::Open };
    }

    /// Takes the tag of a client's statement.
    pub(super) fn note_command(&mut self, tag: &[u8]) {
        *self = match (*self, tag) {
            (Self::Off | Self::OpeningThreatened | Self::InDoubt, _) => return,
            (_, b"COMMIT\0" | b"PREPARE TRANSACTION\0") => Self::InDoubt,
            (Self::Open, _) => return,
            (_, b"ROLLBACK\0") => Self::RolledBack,
            (Self::RolledBack, b"BEGIN\0" | b"START TRANSACTION\0") => Self::Replaced,
            (Self::RolledBack, _) => Self::InDoubt,
            (Self::Threatened | Self::Replaced, _) => return,
        };
    }

    /// The server has no transaction open. One may commit with no tag, as CockroachDB does before DDL.
    pub(super) fn note_idle(&mut self) {
        if matches!(self, Self::Open | Self::Threatened | Self::Replaced) {
            *self = Self::InDoubt;
        }
    }
}
