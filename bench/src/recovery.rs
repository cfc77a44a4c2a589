//! How soon a waiting caller is served once a restarted server takes connections again.

use crate::table::percentile;
use crate::two_workers;
use scopepool::Pool;
use scopepool::postgres::Postgres;
use server_tests::postgres::{PostgresServer, Shutdown};
use server_tests::proxy::Proxy;
use std::time::{Duration, Instant};

pub fn run() {
    let (runtime, mut server) = (two_workers(), PostgresServer::start());
    // The proxy opens only once the server is ready, which gives its return an exact time.
    let proxy = Proxy::start(server.port());
    let pool =
        Pool::builder(Postgres::from_url(&server.url_via(proxy.port())).unwrap()).build().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut delays = [(); 15].map(|()| {
        proxy.refuse_new();
        server.stop(Shutdown::Fast);
        let pool = pool.clone();
        let caller = runtime.spawn(async move {
            pool.transaction(|| pool.batch_execute("SELECT 1")).await.map(|()| Instant::now())
        });
        std::thread::sleep(Duration::from_millis(random.u64(300..1000)));
        server.start_again();
        let returned = Instant::now();
        proxy.accept_new();
        (runtime.block_on(caller).unwrap().unwrap() - returned).as_secs_f64() * 1e3
    });
    let (median, worst) = (percentile(&mut delays, 0.5), percentile(&mut delays, 1.0));
    println!(
        "\n### Recovery\n\nFirst success after the server's return, over {} restarts: median {median:.0} ms, worst {worst:.0} ms.",
        delays.len()
    );
}
