//! The room that transactions take, on the stack and in their futures.

use crate::support::*;
use scopepool::Error;

#[cfg(feature = "macros")]
mod stack {
    use super::*;
    use futures::future::BoxFuture;
    use scopepool::transactional;
    use tokio::{join, time::timeout};

    /// A test of 64 levels with these options. It fails by aborting the process.
    macro_rules! nest {
        ($name:ident $(, $option:ident)?) => {
            #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
            async fn $name() {
                #[transactional(db $(, $option)?)]
                async fn level(db: &Db, below: usize) -> Result<usize, Error> {
                    // Not boxed, as `query` is, so that each level has a statement's full weight.
                    let statement = db.run(async |session| session.work(Duration::ZERO).await);
                    let both = timeout(secs(600), async { join!(statement, levels(db, below)) });
                    let (id, depth) = both.await.unwrap();
                    id.and(depth).map(|depth| depth + 1)
                }
                fn levels(db: &Db, count: usize) -> BoxFuture<'_, Result<usize, Error>> {
                    match count {
                        0 => Box::pin(async { Ok(0) }),
                        _ => Box::pin(level(db, count - 1)),
                    }
                }
                // The test's own body does not run on a worker.
                let depth = tokio::spawn(async { levels(&pool_of(1), 64).await });
                assert_eq!(depth.await.unwrap().unwrap(), 64);
            }
        };
    }

    nest!(the_deepest_nesting_fits_on_a_workers_stack);
    nest!(the_deepest_nesting_of_bodies_that_run_once_fits_on_a_workers_stack, once);
}

async fn big_body() -> Result<(), Error> {
    let buffer = [0u8; 16_384];
    settle().await;
    std::hint::black_box(&buffer);
    Ok(())
}

#[track_caller]
fn assert_about_as_big_as_its_body(wrapper: impl Future) {
    let (wrapper, body) = (size_of_val(&wrapper), size_of_val(&big_body()));
    assert!(wrapper <= body + 4096, "{wrapper} bytes around a body of {body}");
}

#[test]
fn the_future_of_run_once_is_not_much_bigger_than_its_body() {
    assert_about_as_big_as_its_body(pool_of(1).transaction_with().run_once(big_body()));
}
