//! Asking a server about its silent backends, from one side connection, and acting on what it says.

use super::sight::{Lent, Sight};
use super::{Found, knots};
use crate::base::{BoxError, Error, ErrorKind, Report, ReportKind};
use crate::contract::{Driver, Finding, Side};
use crate::server::lease::Verdict;
use crate::server::pool::jobs::{bounded, cut};
use crate::server::pool::{ServerPool, State};
use futures::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

/// How many backends of other clients are followed, in case they wait for one of the pool's.
const MOST_STRANGERS: usize = 64;

/// What the server has said of each backend.
pub(super) type Findings = BTreeMap<u64, Finding>;

pub(super) async fn inquire<D: Driver>(pool: &Arc<ServerPool<D>>) {
    let _only_one = pool.side_gate.lock().await;
    let mut by_server = BTreeMap::<u64, Vec<Sight<D>>>::new();
    for sight in
        pool.update_now(|state| state.lent_connections()).into_iter().filter_map(Lent::look)
    {
        by_server.entry(sight.activity.server).or_default().push(sight);
    }
    for sights in by_server.into_values() {
        ask_server(pool, sights).await;
    }
}

async fn ask_server<D: Driver>(pool: &Arc<ServerPool<D>>, mut sights: Vec<Sight<D>>) {
    let Some(remote) = sights.iter().find(|it| it.is_due()).and_then(|it| it.lent.remote.clone())
    else {
        return;
    };
    let mut findings = Findings::new();
    let mut side =
        match bounded(pool.config.connect_timeout, async { remote.open_side().await }).await {
            Some(Ok(side)) => Some(side),
            Some(Err(error)) => give_up(pool, error),
            None => give_up(pool, "no answer within connect_timeout"),
        };
    if let Some(open) = &mut side {
        match bounded(pool.config.ping_timeout, find_all(&mut **open, &sights, &mut findings)).await
        {
            Some(Ok(())) => {}
            Some(Err(error)) => side = give_up(pool, error),
            None => side = give_up(pool, "no answer within ping_timeout"),
        }
    }
    // What has moved meanwhile is neither lost nor stuck.
    for moved in sights.extract_if(.., |sight| !sight.is_unchanged()) {
        findings.retain(|backend, _| Some(*backend) != moved.activity.backend);
    }
    let lost = note(pool, &sights, &findings);
    let knots = knots::find(&sights, findings, pool.config.lock_timeout);
    let verdicts = lost.iter().map(|sight| (*sight, Verdict::Lost(lost_error(sight))));
    let verdicts =
        verdicts.chain(knots.into_iter().map(|(it, error)| (it, Verdict::Deadlock(error))));
    let doomed =
        Vec::from_iter(verdicts.filter_map(|(sight, verdict)| end_call(pool, sight, verdict)));
    if !lost.is_empty() {
        pool.update(State::suspect_all);
    }
    // First, since a cut may need a side connection of its own.
    if let Some(side) = side {
        let backends = doomed.iter().filter_map(|sight| sight.activity.backend).collect();
        bounded(pool.config.ping_timeout, async { side.close(backends).await }).await;
    }
    let unchanged = doomed.into_iter().filter(|sight| sight.is_unchanged());
    join_all(unchanged.map(|sight| cut(pool, sight.lent.remote.as_deref()))).await;
}

/// A server that does not answer shows nothing, so every statement goes on.
fn give_up<D: Driver>(pool: &ServerPool<D>, cause: impl Display) -> Option<Box<dyn Side>> {
    pool.events.inquiry_failed(cause);
    None
}

/// Asks about those that are due or were blocked, and about whoever blocks them.
async fn find_all<D: Driver>(
    side: &mut dyn Side,
    sights: &[Sight<D>],
    findings: &mut Findings,
) -> Result<(), BoxError> {
    let own = BTreeSet::from_iter(sights.iter().filter_map(|it| it.activity.backend));
    let silent = sights.iter().filter(|it| it.is_due() || it.watch.found == Found::Blocked);
    let mut wanted = Vec::from_iter(silent.filter_map(|it| it.activity.backend));
    let mut strangers = 0;
    while let Some(backend) = wanted.pop() {
        let is_stranger = !own.contains(&backend);
        if findings.contains_key(&backend) || (is_stranger && strangers == MOST_STRANGERS) {
            continue;
        }
        strangers += usize::from(is_stranger);
        let finding = side.find(backend).await?;
        if let Finding::Blocked(blockers) = &finding {
            wanted.extend(blockers);
        }
        findings.insert(backend, finding);
    }
    Ok(())
}

/// Remembers the findings, and returns the connections that are lost. One finding is not enough, since
/// the statement or its answer may have been on its way.
fn note<'a, D: Driver>(
    pool: &Arc<ServerPool<D>>,
    sights: &'a [Sight<D>],
    findings: &Findings,
) -> Vec<&'a Sight<D>> {
    let mut lost = Vec::new();
    pool.update_now(|state| {
        for sight in sights.iter().filter(|it| it.is_due()) {
            let found = match sight.activity.backend.and_then(|backend| findings.get(&backend)) {
                Some(Finding::Idle) => Found::Idle,
                Some(Finding::Blocked(_)) => Found::Blocked,
                _ => Found::Nothing,
            };
            let is_idle_again = found == Found::Idle && sight.watch.found == Found::Idle;
            let is_owed = sight.is_owed_an_answer();
            lost.extend((is_idle_again && is_owed && sight.has_surely_arrived()).then_some(sight));
            state.set_watch(sight.lent.stamp, sight.watch.after(found, is_owed, state.now));
        }
    });
    lost
}

fn lost_error<D: Driver>(sight: &Sight<D>) -> Error {
    let (silence, backend) = (sight.still_for(), sight.activity.backend.unwrap_or_default());
    let words = format!(
        "the connection was lost: nothing came from the server for {silence:.0?}, and it says that backend {backend} is idle or gone"
    );
    Error::new(ErrorKind::Disconnected, words)
}

/// Tells a call's caller. Returns the connection if it is to be cut.
fn end_call<'a, D: Driver>(
    pool: &ServerPool<D>,
    sight: &'a Sight<D>,
    verdict: Verdict,
) -> Option<&'a Sight<D>> {
    let is_lost = matches!(verdict, Verdict::Lost(_));
    let (Verdict::Lost(error) | Verdict::Deadlock(error)) = verdict.clone();
    let holder = sight.lent.describe();
    let has_caller = sight.lease.interrupt(sight.lent.stamp, sight.glance.turn, verdict)?;
    pool.events.watchdog_acted(&error);
    if !has_caller {
        let taken_at = sight.glance.holder.map(|hold| hold.site.0);
        pool.events.report(&Report { kind: ReportKind::Stuck, holder, taken_at, revoked: true });
    }
    // A cancel could hit a guard's next statement, and a lost call's caller may not be polled.
    (is_lost || !has_caller).then_some(sight)
}
