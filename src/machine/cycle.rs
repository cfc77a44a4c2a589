//! Finds pools that can never serve their waiters, because the holders are waiting too.

/// One pool with no connection to spare: who holds, and who waits.
pub(crate) struct Standoff<Party> {
    pub(crate) holders: Vec<Party>,
    pub(crate) waiters: Vec<Party>,
}

/// Says of each pool whether all its holders wait for pools of which the same is true.
pub(crate) fn deadlocked<Party: PartialEq>(pools: &[Standoff<Party>]) -> Vec<bool> {
    let mut stuck: Vec<bool> = pools.iter().map(|pool| !pool.holders.is_empty()).collect();
    loop {
        let is_blocked = |party| {
            pools.iter().zip(&stuck).any(|(pool, &stuck)| stuck && pool.waiters.contains(party))
        };
        let freed = (0..pools.len())
            .find(|&index| stuck[index] && !pools[index].holders.iter().all(is_blocked));
        match freed {
            Some(index) => stuck[index] = false,
            None => return stuck,
        }
    }
}
