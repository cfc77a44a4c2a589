//! A random pool, driver and server.

use crate::chance::{self, maybe_panic, millis, one_in, pick};
use crate::deferred::Defers;
use crate::driver::{Abilities, Faulty, upkeep};
use crate::network::Network;
use crate::server::{Request, Rules, Server};
use crate::verdict::trace;
use scopepool::{Builder, Config, Pool, PoolGroup, ReportKind, Reset};
use std::sync::Mutex;
use std::time::Duration;

pub const LARGEST_POOL: usize = 4;

fn sometimes(choices: &[u64]) -> Option<Duration> {
    one_in(3).then(|| millis(choices))
}

pub fn random_config() -> Config {
    let mut config = Config::default();
    config.max_size = fastrand::usize(1..=LARGEST_POOL);
    config.min_idle = if one_in(4) { fastrand::usize(..=config.max_size) } else { 0 };
    config.reserve = if one_in(4) { fastrand::usize(..config.max_size) } else { 0 };
    config.max_waiters = one_in(6).then(|| fastrand::usize(..3));
    config.checkout_timeout = millis(&[20, 300, 2000, 2000]);
    config.connect_timeout = millis(&[100, 1000]);
    config.lock_timeout = millis(&[0, 30, 400, 400]);
    config.statement_timeout = sometimes(&[8, 100, 1000]);
    config.ping_timeout = millis(&[100, 500]);
    config.cleanup_timeout = millis(&[150, 1000]);
    config.max_lifetime = sometimes(&[700, 5000]);
    config.idle_timeout = sometimes(&[50, 2000]);
    config.ping_after = sometimes(&[0, 100]);
    config.keepalive = sometimes(&[1500]);
    config.reset = pick(&[Reset::Always, Reset::Always, Reset::UnlessPlain, Reset::Never]);
    config.require_scope = one_in(10);
    // A statement outside any session must find none of another's settings.
    config.require_session = Some(false);
    config.guard_grace = millis(&[0, 50, 1000]);
    config.unused_timeout = sometimes(&[100, 1000]);
    config.revoke_unused_sessions = one_in(3);
    config.report_hold_after = sometimes(&[200]);
    config.max_hold = one_in(6).then(|| millis(&[300, 2000]));
    config
}

/// Sometimes in a group, with a rival that has a server of its own.
pub fn random_pool(config: &Config) -> (Pool<Faulty>, Option<Pool<Faulty>>) {
    if !one_in(4) {
        return (random_builder(config).build().unwrap(), None);
    }
    let builders = Mutex::new(vec![random_builder(&random_config()), random_builder(config)]);
    let next = move |_: &u8| Ok(builders.lock().unwrap().pop().expect("no pool is made twice"));
    let group = PoolGroup::new(LARGEST_POOL, next).unwrap();
    (group.pool(&0).unwrap(), Some(group.pool(&1).unwrap()))
}

fn random_builder(config: &Config) -> Builder<Faulty> {
    let rules = Rules {
        errors_abort: fastrand::bool(),
        expects_reset: config.reset != Reset::Never,
        expects_set_up: one_in(3),
        has_standby: one_in(3),
    };
    let abilities = Abilities {
        has_remote: !one_in(4),
        tracks_transactions: fastrand::bool(),
        idle_limit: sometimes(&[2000]),
    };
    let fault_rate = pick(&[0, 10, 40, 40, 150]);
    chance::set_faults_per_thousand(fault_rate);
    trace!("{config:?}, {rules:?}, {abilities:?}, {fault_rate} faults in 1000");

    let network = Network::new(Server::new(rules));
    network.state().refuses_cancels = one_in(8);
    network.state().defers = pick(&[
        None,
        None,
        Some(Defers::UntilFlush),
        Some(Defers::UntilRequest),
        Some(Defers::UntilRequest),
    ]);
    trace!("it defers {:?}", network.state().defers);
    let driver = Faulty { network: network.clone(), abilities };
    let mut builder = Pool::builder(driver).config(config.clone()).on_report(move |report| {
        trace!("report: {report}");
        let is_owner_gone =
            matches!(report.kind, ReportKind::HandleLeaked | ReportKind::GuardLeaked);
        network.state().server.has_reaper_struck |= report.revoked && !is_owner_gone;
        maybe_panic("on_report");
    });
    if rules.expects_set_up {
        builder = builder.on_connect(|connection| Box::pin(upkeep(connection, Request::SetUp)));
    }
    if one_in(5) {
        builder = builder.reset_with(|connection| Box::pin(upkeep(connection, Request::Reset)));
    }
    builder
}
