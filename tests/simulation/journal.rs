//! What callers were told, and the audit that compares it with what the server committed.

use crate::server::Row;
use crate::verdict::ensure;
use std::collections::BTreeSet;

/// One attempt of a transaction, or one savepoint. A parent's is below its children's.
pub type BlockId = usize;

/// What a caller may conclude about its work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Told {
    Done,
    NotDone,
    Unknown,
}

#[derive(Debug)]
pub struct Block {
    pub parent: Option<BlockId>,
    /// `NotDone` until its body returns `Ok`.
    pub told: Told,
    pub has_dropped_statement: bool,
    /// Its caller got `Err` from this very attempt.
    pub owes_undo_hooks: bool,
}

#[derive(Debug)]
pub struct Write {
    pub block: Option<BlockId>,
    pub told: Told,
    pub was_sent: bool,
}

#[derive(Debug)]
pub struct Hook {
    pub block: BlockId,
    pub is_after_commit: bool,
    pub has_run: bool,
}

#[derive(Default)]
pub struct Journal {
    pub blocks: Vec<Block>,
    /// By row.
    pub writes: Vec<Write>,
    pub hooks: Vec<Hook>,
}

impl Journal {
    pub fn open_block(&mut self, parent: Option<BlockId>) -> BlockId {
        self.blocks.push(Block {
            parent,
            told: Told::NotDone,
            has_dropped_statement: false,
            owes_undo_hooks: false,
        });
        self.blocks.len() - 1
    }

    /// The block and those around it.
    pub fn outward(&self, block: Option<BlockId>) -> impl Iterator<Item = BlockId> {
        std::iter::successors(block, |&block| self.blocks[block].parent)
    }

    pub fn audit(&self, rows: &BTreeSet<Row>) {
        let kept = self.kept_blocks(rows);
        for (id, block) in self.blocks.iter().enumerate() {
            let may_be_kept = block.told != Told::NotDone && !block.has_dropped_statement;
            ensure!(may_be_kept || !kept[id], "block {id} took effect: {block:?}");
        }
        for (row, write) in self.writes.iter().enumerate() {
            let is_due = self.outward(write.block).all(|block| kept[block]);
            match write.told {
                Told::Done => ensure!(!is_due || rows.contains(&row), "row {row} is lost"),
                Told::NotDone => ensure!(!rows.contains(&row), "row {row} failed, yet is there"),
                Told::Unknown => {}
            }
        }
        self.hooks.iter().for_each(|hook| self.audit_hook(hook, &kept));
    }

    /// A block took effect if its caller was told so, or if any part of it did.
    fn kept_blocks(&self, rows: &BTreeSet<Row>) -> Vec<bool> {
        let mut kept = vec![false; self.blocks.len()];
        let by_rows = rows.iter().flat_map(|&row| self.outward(self.writes[row].block));
        let hooks = self.hooks.iter().filter(|hook| hook.is_after_commit && hook.has_run);
        let by_hooks = hooks.flat_map(|hook| self.outward(Some(hook.block)));
        by_rows.chain(by_hooks).for_each(|block| kept[block] = true);
        for (id, block) in self.blocks.iter().enumerate() {
            let parent = block.parent;
            kept[id] |= block.told == Told::Done && parent.is_none_or(|parent| kept[parent]);
        }
        kept
    }

    fn audit_hook(&self, hook: &Hook, kept: &[bool]) {
        let id = self.outward(Some(hook.block)).last().unwrap();
        let transaction = &self.blocks[id];
        if hook.is_after_commit {
            let is_due = transaction.told == Told::Done && kept[hook.block];
            ensure!(hook.has_run || !is_due, "{hook:?} was skipped");
        } else if hook.has_run {
            ensure!(!kept[hook.block], "{hook:?} ran for {transaction:?}");
        } else {
            ensure!(!self.blocks[hook.block].owes_undo_hooks, "{hook:?} was skipped");
        }
    }
}
