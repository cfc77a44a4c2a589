//! The `metrics` feature.

use crate::support::*;
use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

/// Keeps the series of the pool "orders" by name and state, without their common prefix.
#[derive(Default)]
struct Recording {
    numbers: Mutex<BTreeMap<String, Arc<AtomicU64>>>,
    samples: Mutex<BTreeMap<String, Log<f64>>>,
}

fn series(key: &Key) -> String {
    let Some(name) = key.name().strip_prefix("db.client.connection.") else {
        let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
        return key.name().to_owned() + &labels.collect::<String>();
    };
    match key.labels().map(|label| (label.key(), label.value())).collect::<Vec<_>>()[..] {
        [("db.client.connection.pool.name", "orders")] => name.to_owned(),
        [("db.client.connection.pool.name", "orders"), ("db.client.connection.state", state)] => {
            format!("{name}/{state}")
        }
        [("db.client.connection.pool.name", "orders/replica-1"), ..] => format!("replica-1/{name}"),
        ref labels => panic!("{name} has the labels {labels:?}"),
    }
}

impl HistogramFn for Log<f64> {
    fn record(&self, value: f64) {
        self.push(value);
    }
}

impl Recorder for Recording {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, unit: Option<Unit>, _: SharedString) {
        assert_eq!(unit, Some(Unit::Seconds));
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.numbers.lock().unwrap().entry(series(key)).or_default().clone())
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.numbers.lock().unwrap().entry(series(key)).or_default().clone())
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        let samples = self.samples.lock().unwrap().entry(series(key)).or_default().clone();
        Histogram::from_arc(Arc::new(samples))
    }
}

impl Recording {
    fn build(&self, builder: Builder<Fake>) -> Db {
        metrics::with_local_recorder(self, || builder.name("orders").build().unwrap())
    }

    fn counter(&self, name: &str) -> u64 {
        self.numbers.lock().unwrap()[name].load(Ordering::Relaxed)
    }

    fn gauge(&self, name: &str) -> f64 {
        f64::from_bits(self.counter(name))
    }

    fn samples(&self, name: &str) -> Vec<f64> {
        self.samples.lock().unwrap()[name].take()
    }

    /// The states that have connections, as in `idle=1 used=2`.
    fn states(&self) -> String {
        let all = ["idle", "used", "connecting", "checking", "resetting", "closing", "written_off"];
        let counts = all.map(|state| (state, self.gauge(&format!("count/{state}"))));
        let present = counts.iter().filter(|(_, count)| *count != 0.0);
        present.map(|(state, count)| format!("{state}={count}")).collect::<Vec<_>>().join(" ")
    }
}

#[tokio::test(start_paused = true)]
async fn gauges_show_the_limits_the_states_and_the_waiters() {
    let recording = Recording::default();
    let db = recording.build(builder(2).min_idle(1));
    let _first = db.conn().await.unwrap();
    sleep(millis(200)).await;
    assert_eq!(recording.states(), "idle=1 used=1");
    let _second = db.conn().await.unwrap();
    let _waiters = [(); 3].map(|()| tokio::spawn(db.query()));
    sleep(millis(200)).await;
    assert_eq!(recording.states(), "used=2");
    let others = ["max", "idle.min", "pending_requests"].map(|name| recording.gauge(name));
    assert_eq!(others, [2.0, 1.0, 3.0]);
}

#[tokio::test(start_paused = true)]
async fn gauges_follow_what_happens_while_the_pool_is_idle() {
    let recording = Recording::default();
    let db = recording.build(builder(2).keepalive(secs(10)).idle_timeout(secs(15)));
    db.ready().await.unwrap();
    sleep(secs(11)).await;
    assert_eq!(recording.states(), "idle=1");
    sleep(secs(5)).await;
    assert_eq!(recording.states(), "");
    db.resize(7).unwrap();
    sleep(millis(200)).await;
    assert_eq!(recording.gauge("max"), 7.0);
    db.ready().await.unwrap();
    sleep(millis(200)).await;
    db.close().await;
    sleep(millis(200)).await;
    assert_eq!(recording.states(), "");
}

#[tokio::test(start_paused = true)]
async fn pools_of_one_name_add_up_and_a_dropped_one_counts_no_more() {
    let recording = Recording::default();
    let (old, new) = (recording.build(builder(2)), recording.build(builder(3)));
    tokio::try_join!(old.ready(), new.ready()).unwrap();
    sleep(secs(1)).await;
    assert_eq!((&*recording.states(), recording.gauge("max")), ("idle=2", 5.0));
    drop(old);
    sleep(secs(1)).await;
    assert_eq!((&*recording.states(), recording.gauge("max")), ("idle=1", 3.0));
}

#[tokio::test(start_paused = true)]
async fn histograms_time_the_connect_the_wait_and_the_hold() {
    let recording = Recording::default();
    let db = recording.build(builder(1));
    db.driver().script().connect_takes = millis(250);
    tokio::try_join!(scope(db.slow_query(secs(2))), db.slow_query(secs(1))).unwrap();
    assert_eq!(recording.samples("create_time"), [0.25]);
    assert_eq!(recording.samples("wait_time"), [0.25, 2.25]);
    assert_eq!(recording.samples("use_time"), [2.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn each_statement_is_timed_with_its_wait_by_its_operation_and_its_failure() {
    let recording = Recording::default();
    let _recording = metrics::set_default_local_recorder(&recording);
    let db = recording.build(builder(1));
    let statement = async |text: &str| {
        let mut operation =
            db.operation(scopepool::driver::Effect::Plain).traced(|| text.to_owned());
        let work = operation.run(async |_| {
            sleep(secs(1)).await;
            Ok(())
        });
        work.await
    };
    tokio::try_join!(statement("select ?"), statement("(SELECT 1)")).unwrap();
    db.close().await;
    statement("delete from t").await.unwrap_err();
    let series = "db.client.operation.duration db.client.connection.pool.name=orders db.system.name=other_sql";
    assert_eq!(recording.samples(&format!("{series} db.operation.name=SELECT")), [1.0, 2.0]);
    assert_eq!(
        recording.samples(&format!("{series} db.operation.name=DELETE error.type=Closed")),
        [0.0]
    );
}

#[tokio::test(start_paused = true)]
async fn counters_count_timeouts_leaks_retries_and_refusals() {
    let recording = Recording::default();
    let db = recording.build(builder(1).max_waiters(3));
    db.ready().await.unwrap();
    db.driver().kill_silently();
    db.idempotent(|| db.query()).await.unwrap();
    let _leaked = (scope(db.conn()).await, scope(db.conn()).await);
    let _held = db.conn().await.unwrap();
    futures::future::join_all((0..7).map(|_| db.conn())).await;
    let names = ["retries", "leaks", "timeouts", "refusals"];
    assert_eq!(names.map(|name| recording.counter(name)), [1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn each_replica_has_series_of_its_own_with_its_lag() {
    let [primary, replica] = ["primary", "replica"].map(crate::replicas::Server::new);
    let builder = Pool::builder(primary.clone()).replica(replica).max_replica_lag(secs(2));
    let recording = Recording::default();
    let db = metrics::with_local_recorder(&recording, || builder.name("orders").build().unwrap());
    let gauges =
        || ["serving", "lag"].map(|it| recording.gauge(&format!("replica-1/replica.{it}")));
    db.ready().await.unwrap();
    settle().await;
    assert_eq!((gauges(), recording.gauge("replica-1/max")), ([1.0, 0.0], 10.0));
    primary.reach(1, 200);
    sleep(secs(3)).await;
    assert!(matches!(gauges(), [0.0, 2.5..3.0]), "{:?}", gauges());
}
