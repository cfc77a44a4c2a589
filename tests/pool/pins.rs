//! What a nested scope pins in an elastic one.

use crate::support::*;
use futures::{StreamExt, stream};
use scopepool::{PoolGroup, elastic, lend};

#[tokio::test(start_paused = true)]
async fn nested_scopes_that_overlap_each_give_their_own_pool_back() {
    let group = PoolGroup::new(8, |_: &u64| Ok(builder(2))).unwrap();
    let visit = |key| {
        let db = group.pool(&key).unwrap();
        scope(async move { db.slow_query(millis(10 + key % 2 * 5)).await })
    };
    let visits = stream::iter(0..24).map(visit).buffer_unordered(2).collect::<Vec<_>>();
    assert_eq!(elastic(visits).await.into_iter().filter(Result::is_ok).count(), 24);
}

#[tokio::test(start_paused = true)]
async fn a_nested_scope_leaves_the_pools_that_it_does_not_use_elastic() {
    let (used, other) = (pool_of(2), pool_of(2));
    let nested = scope(async {
        used.query().await.unwrap();
        sleep(secs(1)).await;
    });
    let beside = async {
        sleep(millis(10)).await;
        other.query().await.unwrap();
        assert_eq!((used.status().in_use, other.status().in_use), (1, 0));
    };
    elastic(async {
        tokio::join!(nested, beside);
        assert_eq!(used.status().in_use, 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn what_an_inner_scope_or_a_borrower_uses_stays_for_the_scope_around_it() {
    let (inner, lent) = (pool_of(2), pool_of(2));
    let nested = scope(async {
        scope(inner.query()).await.unwrap();
        tokio::spawn(lend().run(lent.query())).await.unwrap().unwrap();
        assert_eq!((inner.status().in_use, lent.status().in_use), (1, 1));
    });
    elastic(async {
        nested.await;
        assert_eq!((inner.status().in_use, lent.status().in_use), (0, 0));
    })
    .await;
}
