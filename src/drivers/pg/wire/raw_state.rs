//! Whether an owner's texts have left state that it would miss, with doubts kept apart.
//!
//! A text that calls a function which the catalog does not know yet may have left anything. It is kept,
//! and judged again once the catalog has been read.

use super::Wire;
use super::text::Text;
use crate::drivers::sql::Traits;
use std::sync::Arc;

const MOST_DOUBTS: usize = 64;

#[derive(Default)]
pub(super) struct RawState {
    is_known: bool,
    doubts: Vec<Arc<str>>,
}

impl Wire {
    pub(super) fn note_state(&mut self, text: &Text, is_in_doubt: bool) {
        self.state_changes += u64::from(text.traits.intersects(Traits::KEEPS | Traits::LINGERS));
        let RawState { is_known, doubts } = &mut self.raw_state;
        *is_known |= text.leaves_state;
        if !is_in_doubt || *is_known {
            return;
        }
        match text.start.as_ref().filter(|_| text.is_whole && doubts.len() < MOST_DOUBTS) {
            Some(sql) if !doubts.contains(sql) => doubts.push(sql.clone()),
            Some(_) => {}
            None => *is_known = true,
        }
    }

    pub(crate) fn has_doubts(&self) -> bool {
        !self.raw_state.is_known && !self.raw_state.doubts.is_empty()
    }

    /// Call it when the catalog has just been read.
    pub(crate) fn settle_doubts(&mut self) {
        for sql in std::mem::take(&mut self.raw_state.doubts) {
            let text = Text::read(sql.as_bytes(), &self.schema);
            self.raw_state.is_known |=
                text.traits.contains(Traits::STATE) || self.schema.has_outdated(&text.catalog);
        }
    }

    pub(crate) fn owner_may_miss_state(&self) -> bool {
        self.raw_state.is_known || !self.raw_state.doubts.is_empty()
    }
}
