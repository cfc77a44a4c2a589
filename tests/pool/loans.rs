//! Loans that would miss their lender's transaction, and closures that wait for their own borrower.

use crate::support::*;
use scopepool::{Error, Lent, ReportKind, elastic, lend};

async fn borrow(lent: &Lent, db: &Db) -> Result<usize, Error> {
    tokio::spawn(lent.run(db.query())).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_loan_from_before_a_transaction_fails_inside_it() {
    let db = pool_of(4);
    let ambient = async || {
        let (lent, line) = (lend(), here());
        let inside = db.transaction(|| borrow(&lent, &db)).await;
        (assert_fails(inside, ErrorKind::LockTimeout), line)
    };
    let by_hand = async || {
        let (lent, line) = (lend(), here());
        let transaction = db.transaction_with().begin().await.unwrap();
        (assert_fails(transaction.run(borrow(&lent, &db)).await, ErrorKind::LockTimeout), line)
    };
    for (error, line) in
        [elastic(ambient()).await, elastic(by_hand()).await, scope(by_hand()).await]
    {
        assert_says(&error, &[&line, "Call lend() inside the transaction"]);
    }
    scope(ambient()).await;
}

#[tokio::test(start_paused = true)]
async fn a_borrower_waits_out_a_transaction_that_does_not_wait_for_it() {
    let db = pool_of(4);
    elastic(async {
        let (lent, began) = (lend(), Instant::now());
        let later = async {
            sleep(millis(10)).await;
            borrow(&lent, &db).await.map(|_| began.elapsed())
        };
        let (_, waited) =
            tokio::try_join!(db.transaction(|| db.slow_query(secs(20))), later).unwrap();
        assert_eq!(waited.as_secs(), 20);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn such_a_loan_from_outside_any_scope_is_reported() {
    let (db, reports) = reporting(builder(2));
    let (lent, line) = (lend(), here());
    borrow(&lent, &db).await.unwrap();
    assert_eq!(reports.take().len(), 0);
    db.transaction(|| borrow(&lent, &db)).await.unwrap();
    let [report] = &reports.take()[..] else { panic!("not one report") };
    assert_eq!(report.kind, ReportKind::LoanMissed);
    assert_says(report, &[&format!("lent at {line}")]);
}

#[tokio::test(start_paused = true)]
async fn a_loan_of_a_transaction_that_nobody_uses_is_reported() {
    let (db, reports) = reporting(builder(1));
    db.transaction(|| async { borrow(&lend(), &db).await }).await.unwrap();
    assert_eq!(reports.take().len(), 0);
    let (unused, line) =
        db.transaction(|| async { Ok::<_, Error>((lend(), here())) }).await.unwrap();
    drop(unused);
    let [report] = &reports.take()[..] else { panic!("not one report") };
    assert_eq!((report.kind, report.taken_at.map(line_of)), (ReportKind::LoanMissed, Some(line)));
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_awaits_its_own_borrower_fails_with_both_lines() {
    let db = pool_of(2);
    scope(async {
        let (query, inner) = (db.query(), here());
        let (closure, outer) =
            (db.run(async |_| Ok(tokio::spawn(lend().run(query)).await)), here());
        let error = assert_fails(closure.await.unwrap().unwrap(), ErrorKind::LockTimeout);
        assert_says(&error, &[&inner, &outer]);
    })
    .await;
}
