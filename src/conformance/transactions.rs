//! The checks of a driver that has transactions. Each uses keys of its own.

use super::TransactionProbes;
use super::stage::{Stage, Stop, ensure};
use crate::driver::Transactional;
use crate::{BoxError, Error, ErrorKind, scope};
use futures::channel::oneshot;
use futures::future::{Either, pending, select};
use std::pin::pin;

impl<P: TransactionProbes<Driver: Transactional>> Stage<'_, P> {
    async fn insert(&self, key: i64) -> Result<(), Stop> {
        Ok(self.probes.insert(&self.pool.conn().await?, key).await?)
    }

    async fn insert_and_fail(&self, key: i64) -> Result<(), Stop> {
        let mut inserted = Err("the transaction did not begin".into());
        let body = async {
            inserted = self.insert(key).await;
            Err::<(), Stop>("the body fails on purpose".into())
        };
        let result = self.pool.transaction_with().run_once(body).await;
        inserted?;
        ensure(result.is_err(), "the transaction returned Ok")
    }

    /// Both the next owner and another session must agree.
    async fn expect(&self, key: i64, is_kept: bool) -> Result<(), Stop> {
        for pool in [&self.pool, &self.outside] {
            let is_there = self.probes.contains(&pool.conn().await?, key).await?;
            let otherwise = if is_kept { "a committed key is missing" } else { "a key was kept" };
            ensure(is_there == is_kept, otherwise)?;
        }
        Ok(())
    }
}

pub(super) async fn a_lone_write_commits<P>(stage: &Stage<'_, P>) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    // On a new session, and on one that has been reset.
    for key in [10, 11] {
        stage.insert(key).await?;
        stage.expect(key, true).await?;
    }
    Ok(())
}

pub(super) async fn a_refused_write_keeps_its_session<P>(stage: &Stage<'_, P>) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    scope(async {
        let session = stage.session().await?;
        stage.insert(12).await?;
        ensure(stage.insert(12).await.is_err(), "insert took a key twice")?;
        ensure(stage.session().await? == session, "an ordinary error cost the connection")
    })
    .await
}

pub(super) async fn a_killed_transaction_tells_the_truth<P>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    let mut has_reached_commit = false;
    let body = async {
        let (probes, conn) = (stage.probes, stage.pool.conn().await?);
        let session = probes.session(&conn).await?;
        probes.insert(&conn, 13).await?;
        probes.kill(&stage.outside.conn().await?, &session).await?;
        has_reached_commit = true;
        Ok::<_, BoxError>(())
    };
    match stage.pool.transaction_with().run_once(body).await {
        Ok(()) => stage.expect(13, true).await,
        Err(error) if !has_reached_commit => Err(error.into()),
        Err(error) => match error.downcast_ref().map(Error::kind) {
            Some(ErrorKind::OutcomeUnknown) => Ok(()),
            _ => stage.expect(13, false).await,
        },
    }
}

pub(super) async fn ok_commits<P>(stage: &Stage<'_, P>) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    stage.pool.transaction(|| stage.insert(1)).await?;
    stage.expect(1, true).await
}

pub(super) async fn err_rolls_back<P>(stage: &Stage<'_, P>) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    stage.insert_and_fail(2).await?;
    stage.expect(2, false).await
}

pub(super) async fn a_savepoint_rolls_back_alone<P>(stage: &Stage<'_, P>) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    let body = || async {
        stage.insert(3).await?;
        stage.insert_and_fail(4).await?;
        let duplicate = stage.pool.transaction(|| stage.insert(3)).await;
        ensure(duplicate.is_err(), "insert took a key twice")?;
        stage.pool.transaction(|| stage.insert(5)).await
    };
    stage.pool.transaction(body).await?;
    stage.expect(3, true).await?;
    stage.expect(4, false).await?;
    stage.expect(5, true).await
}

pub(super) async fn a_swallowed_error_commits_nothing<P>(stage: &Stage<'_, P>) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    let mut reached_the_end = false;
    let body = async {
        stage.insert(6).await?;
        reached_the_end = stage.insert(6).await.is_err();
        Ok::<_, Stop>(())
    };
    let result = stage.pool.transaction_with().run_once(body).await;
    ensure(reached_the_end, "insert must take a key once, and only once")?;
    ensure(result.is_err(), "the transaction returned Ok")?;
    stage.expect(6, false).await
}

pub(super) async fn a_dropped_statement_commits_nothing<P>(stage: &Stage<'_, P>) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    let mut abandoned = Err("the transaction failed before its slow statement".into());
    let body = async {
        stage.insert(7).await?;
        abandoned = stage.abandon_statement(&stage.pool.conn().await?).await;
        Ok::<_, Stop>(())
    };
    let result = stage.pool.transaction_with().run_once(body).await;
    abandoned?;
    ensure(result.is_err(), "the transaction returned Ok")?;
    stage.expect(7, false).await
}

pub(super) async fn a_cancelled_transaction_does_not_reach_the_next_owner<P>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop>
where
    P: TransactionProbes<Driver: Transactional>,
{
    let (inserted, has_inserted) = oneshot::channel();
    {
        let transaction = stage.pool.transaction_with().run_once(async {
            stage.insert(8).await?;
            ensure(inserted.send(()).is_ok(), "nobody waits for the insert")?;
            pending::<Result<(), Stop>>().await
        });
        match select(pin!(transaction), has_inserted).await {
            Either::Left((failed, _)) => return failed,
            Either::Right((Err(_), failing)) => return failing.await,
            Either::Right((Ok(()), _)) => {}
        }
    }
    // Were the transaction still open, this would join it and never be seen from outside.
    stage.insert(9).await?;
    stage.expect(8, false).await?;
    stage.expect(9, true).await
}
