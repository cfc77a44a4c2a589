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

/// As much of one message as has come.
pub(super) struct Piece<'a> {
    /// The first piece has the whole header, and the others have none.
    pub(super) header: Option<[u8; HEADER]>,
    pub(super) body: &'a [u8],
}

/// Takes the whole messages with this tag off the start of `bytes`. Also gives the longest one's length.
pub(super) fn split_off_run<'a>(tag: u8, bytes: &mut &'a [u8]) -> (&'a [u8], usize) {
    let (mut rest, mut longest) = (*bytes, 0);
    while let Some(&[found, ref length @ ..]) = rest.first_chunk::<HEADER>()
        && found == tag
        && let length @ HEADER.. = (u32::from_be_bytes(*length) as usize).saturating_add(1)
        && let Some(after) = rest.get(length..)
    {
        rest = after;
        longest = longest.max(length);
    }
    let run = &bytes[..bytes.len() - rest.len()];
    *bytes = rest;
    (run, longest)
}

impl Framer {
    /// Takes the next piece off `bytes`. `None` once they are used up.
    #[inline]
    pub(super) fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<Piece<'a>> {
        let header = if self.body_left == 0 { Some(self.next_header(bytes)?) } else { None };
        let body = bytes.split_off(..self.body_left.min(bytes.len()))?;
        self.body_left -= body.len();
        (header.is_some() || !body.is_empty()).then_some(Piece { header, body })
    }

    /// Takes the next header off `bytes`, if all of it has come. The last message must have ended.
    #[inline]
    fn next_header(&mut self, bytes: &mut &[u8]) -> Option<[u8; HEADER]> {
        if let (0, Some((header, rest))) = (self.filled, bytes.split_first_chunk()) {
            self.header = *header;
            *bytes = rest;
        } else {
            while self.filled < HEADER {
                self.header[self.filled] = *bytes.split_off_first()?;
                self.filled += 1;
            }
        }
        let [_, length @ ..] = self.header;
        self.filled = 0;
        self.body_left = (u32::from_be_bytes(length) as usize).saturating_sub(length.len());
        Some(self.header)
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
