//! Makes a program that differs as short as it will go.

use crate::client::Client;
use crate::compare;
use crate::program::{Block, End, Program, Step};
use crate::stage::Stage;

/// Takes a program and its difference, and returns both for the shortest that still has one.
pub async fn shrink<D: Client>(
    stage: &Stage,
    mut program: Program,
    mut difference: String,
) -> (Program, String) {
    // Whole owners go first, and the last first, since those cuts are the likeliest to work.
    for cuts in [without_one, simplified, simplified] {
        let mut tried = 0;
        while let Some(owners) = cuts(&program.owners).into_iter().nth(tried) {
            let smaller = Program { owners, ..program.clone() };
            match compare::run::<D>(stage, &smaller).await.difference {
                Some(found) => (program, difference) = (smaller, found),
                None => tried += 1,
            }
        }
    }
    (program, difference)
}

fn without_one(steps: &[Step]) -> Vec<Vec<Step>> {
    (0..steps.len()).rev().map(|at| replaced(steps, at, &[])).collect()
}

/// Each way to remove one step at any depth, or to put a block's steps in its place.
fn simplified(steps: &[Step]) -> Vec<Vec<Step>> {
    let mut found = without_one(steps);
    for (at, step) in steps.iter().enumerate() {
        let Step::Block(block, body) = step else { continue };
        // An open transaction needs the end of its scope.
        if !matches!(body.last(), Some(Step::Block(Block::Raw(End::LeftOpen), _))) {
            found.push(replaced(steps, at, body));
        }
        let smaller = simplified(body).into_iter().map(|body| Step::Block(block.clone(), body));
        found.extend(smaller.map(|step| replaced(steps, at, &[step])));
    }
    found
}

fn replaced(steps: &[Step], at: usize, by: &[Step]) -> Vec<Step> {
    [&steps[..at], by, &steps[at + 1..]].concat()
}
