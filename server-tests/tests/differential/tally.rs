//! What was compared, so that a pool cannot pass by refusing everything.

use crate::program::Route;
use crate::stage::Path;
use crate::topics::Kind;
use std::collections::BTreeMap;
use std::fmt;

const SURROUNDINGS: [&str; 21] = [
    "no scope",
    "scope",
    "nested scope",
    "elastic scope",
    "isolated scope",
    "session",
    "nested session",
    "transaction",
    "savepoint",
    "raw transaction",
    "raw savepoint",
    "loan",
    "beside a guard",
    "beside a transaction",
    "siblings",
    "flight",
    "flight with a mishap",
    "Query",
    "Batch",
    "QueryUnderRun",
    "BatchUnderRun",
];

#[derive(Default)]
pub struct Tally {
    pub planned: usize,
    pub compared: usize,
    pub refused: usize,
    /// How many statements have worked on both sides, by kind, by route and by the blocks around.
    worked: BTreeMap<String, usize>,
}

impl Tally {
    pub fn note(&mut self, kind: Kind, route: Route, blocks: &[&str]) {
        let blocks = blocks.iter().map(ToString::to_string);
        for label in blocks.chain([format!("{kind:?}"), format!("{route:?}")]) {
            *self.worked.entry(label).or_default() += 1;
        }
    }

    pub fn add(&mut self, other: Self) {
        self.planned += other.planned;
        self.compared += other.compared;
        self.refused += other.refused;
        for (label, count) in other.worked {
            *self.worked.entry(label).or_default() += count;
        }
    }

    pub fn assert_that_enough_was_compared(&self, path: Path) {
        let least_percent = if path == Path::Direct { 65 } else { 50 };
        assert!(self.compared * 100 >= self.planned * least_percent, "too few were compared");
        // Behind a transaction pooler, it is right to refuse whatever leaves state.
        let kinds = Kind::ALL.iter().filter(|kind| path == Path::Direct || !kind.leaves_state());
        for label in kinds.map(|kind| format!("{kind:?}")).chain(SURROUNDINGS.map(String::from)) {
            assert!(self.worked.contains_key(&label), "never compared: {label}");
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { planned, compared, refused, worked } = self;
        write!(f, "{compared} of {planned} statements compared, {refused} refused: {worked:?}")
    }
}
