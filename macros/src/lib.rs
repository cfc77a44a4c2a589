//! The attribute macros of `scopepool`. Use them through that crate, which re-exports them.

mod actor_future;
mod function;
mod options;
mod scoped;
mod test;
mod transactional;
mod variables;

#[cfg(test)]
mod misuse_tests;

use proc_macro::TokenStream;

/// Runs a function in a scope, so that everything it calls shares one connection of each pool.
///
/// `#[scoped]` joins the caller's scope if there is one. `#[scoped(isolated)]` always gets
/// connections of its own. `#[scoped(elastic)]` holds one only while it needs one, as
/// `scopepool::elastic` describes, and may be combined with `isolated`.
///
/// It goes on an `async fn`, whose arguments are then dropped inside the scope, and may stand above
/// or below `#[tokio::main]`, `#[tokio::test]` and `#[tracing::instrument]`. It also works under
/// `#[async_trait]`, and on a plain `fn` that ends in an `async` block or in
/// `Box::pin(async move { .. })`. There the scope covers that last block alone.
///
/// With the `actix` feature it also goes on a handler that ends in a boxed chain of actor futures,
/// such as `Box::pin(async move { .. }.into_actor(self).map(..))`, and covers that whole chain.
#[proc_macro_attribute]
pub fn scoped(options: TokenStream, item: TokenStream) -> TokenStream {
    scoped::expand(options.into(), item.clone().into())
        .map_or_else(|error| error_beside_item(&error, item), Into::into)
}

/// Runs a function in a transaction, which commits on `Ok` and rolls back otherwise.
///
/// The first argument is the pool, or anything that dereferences to it: `#[transactional(db)]`,
/// `#[transactional(self.db)]`. Options follow it.
///
/// | Option | Effect |
/// |---|---|
/// | `isolation = serializable` | Sets the level. The others are `repeatable_read` and `read_committed`. |
/// | `read_only` | Starts a read-only transaction. |
/// | `deferrable` | Calls the transaction builder's `deferrable`. |
/// | `retry = <expression>` | Passes a retry policy to the transaction builder's `retry`. |
/// | `exactly_once` | Calls the transaction builder's `exactly_once`. |
/// | `once` | Never retries, and so accepts any argument. |
///
/// Without `once` the body may run several times, and each attempt gets its own clones of the
/// arguments that it uses. A function that takes `&mut`, `self` by value, or something that is not
/// `Clone` therefore needs `once`.
///
/// It goes on the same functions as [`macro@scoped`]. Where a plain `fn` ends in an `async` block,
/// the statements before the block run once, and the variables they declare count as arguments.
#[proc_macro_attribute]
pub fn transactional(options: TokenStream, item: TokenStream) -> TokenStream {
    transactional::expand(options.into(), item.clone().into())
        .map_or_else(|error| error_beside_item(&error, item), Into::into)
}

/// Runs an async test with a pool on a database of its own, which has its migrations and fixtures.
///
/// The function takes a `Pool<D>`, a `testing::TestDatabase<D>` or both, where `D` is `Postgres`, `Sqlx`,
/// `Diesel`, `MySql` or `Sqlite`. It runs on a multi-threaded runtime, outside any scope. Its database is dropped
/// after a pass. After a failure it is kept and named, until the test runs again.
///
/// | Option | Effect |
/// |---|---|
/// | `migrations = "folder"` | Applies those, from the package's root. The default is `migrations`, if that is there. |
/// | `migrations = false` | Applies none. |
/// | `migrator = "crate::MIGRATOR"` | Applies those of a static from `sqlx::migrate!`. |
/// | `fixtures("users", "./posts.sql")` | Then runs `fixtures/users.sql` and `./posts.sql`, from the test's own file. |
/// | `fixtures(path = "folder", scripts("users"))` | The same from another folder. |
/// | `url = <expression>` | Names the server in place of `DATABASE_URL`, or for SQLite a folder. |
/// | `flavor = "current_thread"` | Runs it on one thread, as `tokio::time::pause` needs. |
#[proc_macro_attribute]
pub fn test(options: TokenStream, item: TokenStream) -> TokenStream {
    test::expand(options.into(), item.clone().into())
        .map_or_else(|error| error_beside_item(&error, item), Into::into)
}

/// Keeping the item spares its callers a second error, and keeps editors working on it.
fn error_beside_item(error: &syn::Error, mut item: TokenStream) -> TokenStream {
    item.extend(TokenStream::from(error.to_compile_error()));
    item
}
