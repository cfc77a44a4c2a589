//! Statements that the pool is given all at once, and the bare side one after another.

use super::{Ended, Owner, Place, Stop};
use crate::client::{Client, Request};
use crate::program::{Mishap, Route, Step};
use futures::FutureExt;
use futures::future::{join_all, join3};
use std::time::Duration;

const MISHAP: &str = "SELECT CASE $1::text WHEN 'sleep' THEN pg_sleep(0.2) IS NULL \
                      WHEN 'cut' THEN pg_terminate_backend(pg_backend_pid()) END";

impl<D: Client> Owner<'_, D> {
    /// Elsewhere, statements that are awaited together may run on several connections.
    pub(super) fn keeps_order(&self, place: &Place<'_>) -> bool {
        let may_spread = place.labels.contains(&"elastic scope") && place.levels == 0;
        place.connection.is_some() && !may_spread && !self.has_asked_twice.get()
    }

    pub(super) async fn flight(
        &self,
        mishap: Option<Mishap>,
        body: &[Step],
        place: &Place<'_>,
    ) -> Ended {
        let [nothing, sleep, cut] = &["nothing", "sleep", "cut"].map(String::from);
        let asking = |it| Request { route: Route::Query, sql: MISHAP, parameter: Some(it) };
        if mishap.is_some() {
            // Prepares it.
            self.compare(asking(nothing), place).await?;
        }
        let send = |request| Box::pin(D::send(self.pool, request));
        let middle = async {
            match mishap {
                None => {}
                Some(Mishap::Drop) => drop(send(asking(sleep)).now_or_never()),
                Some(Mishap::Timeout) => {
                    drop(tokio::time::timeout(Duration::from_millis(5), send(asking(sleep))).await);
                }
                Some(Mishap::Cut) => {
                    self.was_cut.set(true);
                    drop(send(asking(cut)).await);
                }
            }
        };
        let statements = Vec::from_iter(body.iter().map(|step| match step {
            Step::Statement(statement) => statement,
            Step::Block(..) => unreachable!("a flight has only statements"),
        }));
        let (front, back) = statements.split_at(statements.len() / 2);
        let [front, back] =
            [front, back].map(|it| join_all(it.iter().map(|it| send(self.request(it)))));
        let (front, (), back) = join3(front, middle, back).await;

        let mut answers = statements.into_iter().zip(front.into_iter().chain(back));
        while let Some((statement, pooled)) = answers.next() {
            let has_worked = self.check(self.request(statement), pooled, place).await?;
            if let Err(stop) = self.count(statement, has_worked, place) {
                return Err(answers.find(|(_, it)| it.is_ok()).map_or(stop, |(behind, _)| {
                    Stop::Differs(format!(
                        "{}\n  worked in a transaction that had failed",
                        behind.sql
                    ))
                }));
            }
        }
        Ok(())
    }
}
