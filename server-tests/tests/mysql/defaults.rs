//! What the core promises for every driver, where MySQL has a way of its own.

use crate::{builder, fresh};
use scopepool::{ErrorKind, Session};
use server_tests::proxy::{Fault, Moment, Proxy};
use std::time::Duration;
use tokio::runtime::Builder;

#[tokio::test]
async fn a_user_variable_is_an_identity() {
    let (pool, _database) = fresh();
    pool.with_session(Session::new().set("time_zone", "+01:00"), pool.batch_execute("DO 0"))
        .await
        .unwrap();
    pool.batch_execute("DO 0").await.unwrap();
    pool.with_session(Session::new().set("@tenant", "a"), pool.batch_execute("DO 0"))
        .await
        .unwrap();
    assert_eq!(pool.batch_execute("DO 0").await.unwrap_err().kind(), ErrorKind::Misuse);
}

#[tokio::test]
async fn a_lone_insert_whose_reply_is_lost_has_an_unknown_outcome() {
    let (direct, database) = fresh();
    direct.batch_execute("CREATE TABLE unheard (id int)").await.unwrap();
    let url = database.url();
    let (_, rest) = url.rsplit_once(':').unwrap();
    let (port, _) = rest.split_once('/').unwrap();
    let proxy = Proxy::start(port.parse().unwrap());
    let pool = builder(&url.replace(&format!(":{port}/"), &format!(":{}/", proxy.port())));
    let pool = pool.build().unwrap();
    proxy.trap("VALUES (1)", Moment::BeforeReply, Fault::Cut);
    let error = pool.batch_execute("INSERT INTO unheard VALUES (1)").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
    assert_eq!(crate::text(&direct, "SELECT count(*) FROM unheard").await, "1");
}

#[test]
fn a_second_runtime_is_served_while_the_first_lies_idle() {
    let (pool, _database) = fresh();
    let runtimes = [(); 2].map(|()| Builder::new_current_thread().enable_all().build().unwrap());
    for runtime in runtimes.iter().cycle().take(4) {
        let limit = Duration::from_secs(20);
        let work = async { tokio::time::timeout(limit, pool.batch_execute("DO 0")).await };
        runtime.block_on(work).expect("it hangs").unwrap();
    }
}
