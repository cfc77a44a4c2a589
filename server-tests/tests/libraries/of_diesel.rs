//! A type of the user's and a cached expression, in Diesel's terms.

use diesel::pg::Pg;
use diesel::serialize::{IsNull, Output, ToSql};
use std::io::Write;

#[derive(diesel::sql_types::SqlType)]
#[diesel(postgres_type(name = "mood"))]
pub struct Mood;

#[derive(Debug)]
pub struct Fine;

impl ToSql<Mood, Pg> for Fine {
    fn to_sql<'b>(&'b self, out: &mut Output<'b, '_, Pg>) -> diesel::serialize::Result {
        Ok(out.write_all(b"fine").map(|()| IsNull::No)?)
    }
}

impl diesel::query_builder::QueryId for Mood {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

/// An expression that Diesel caches, as it does those of its builder.
pub struct Cached<T>(pub &'static str, pub T);

impl<T> diesel::query_builder::QueryFragment<Pg> for Cached<T> {
    fn walk_ast<'b>(
        &'b self,
        mut pass: diesel::query_builder::AstPass<'_, 'b, Pg>,
    ) -> diesel::QueryResult<()> {
        pass.push_sql(self.0);
        Ok(())
    }
}

impl<T> diesel::query_builder::QueryId for Cached<T> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl<T> diesel::expression::ValidGrouping<()> for Cached<T> {
    type IsAggregate = diesel::expression::is_aggregate::Never;
}

impl<T: diesel::sql_types::SingleValue> diesel::Expression for Cached<T> {
    type SqlType = T;
}

impl<T: diesel::sql_types::SingleValue, Q> diesel::AppearsOnTable<Q> for Cached<T> {}
impl<T: diesel::sql_types::SingleValue, Q> diesel::SelectableExpression<Q> for Cached<T> {}
