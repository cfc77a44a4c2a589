//! Finds the messages in bytes that come in pieces of any size.

/// A tag, and a length that counts itself.
const HEADER: usize = 5;

#[derive(Default)]
pub(super) struct Framer {
    header: [u8; HEADER],
    /// How much of the header has come.
    filled: usize,
    body_left: usize,
}

pub(super) enum Piece<'a> {
    /// A whole header.
    Header([u8; HEADER]),
    Body(&'a [u8]),
}

impl Framer {
    /// Takes the next piece off `bytes`. `None` once they are used up.
    pub(super) fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<Piece<'a>> {
        let wanted = if self.body_left > 0 { self.body_left } else { HEADER - self.filled };
        let piece = bytes.split_off(..wanted.min(bytes.len())).filter(|it| !it.is_empty())?;
        if self.body_left > 0 {
            self.body_left -= piece.len();
            return Some(Piece::Body(piece));
        }
        self.header[self.filled..][..piece.len()].copy_from_slice(piece);
        self.filled = (self.filled + piece.len()) % HEADER;
        (self.filled == 0).then(|| {
            let [_, length @ ..] = self.header;
            self.body_left = (u32::from_be_bytes(length) as usize).saturating_sub(length.len());
            Piece::Header(self.header)
        })
    }

    /// The tag of the message that the latest piece belongs to.
    pub(super) fn tag(&self) -> u8 {
        self.header[0]
    }

    pub(super) fn body_left(&self) -> usize {
        self.body_left
    }

    pub(super) fn is_between_messages(&self) -> bool {
        self.filled == 0 && self.body_left == 0
    }
}
