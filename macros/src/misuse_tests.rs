//! Each misuse of an attribute gets an error that says what to do.

use proc_macro2::TokenStream;
use quote::quote;

use crate::{scoped, transactional};

#[track_caller]
fn assert_advises(expansion: syn::Result<TokenStream>, advice: &str) {
    let message = expansion.expect_err("misuse was accepted").to_string();
    assert!(message.contains(advice), "{message:?} lacks {advice:?}");
}

#[track_caller]
fn assert_both_advise(item: &str, advice: &str) {
    assert_advises(scoped::expand(quote!(), tokens(item)), advice);
    assert_advises(transactional::expand(quote!(db), tokens(item)), advice);
}

fn tokens(source: &str) -> TokenStream {
    source.parse().unwrap()
}

#[test]
fn a_function_without_an_asynchronous_body_is_told_to_become_async() {
    for item in [
        "fn f() {}",
        "fn f() -> impl Future { other() }",
        "fn f() -> BoxFuture<()> { Box::pin(other()) }",
        "fn f() { let body = async {}; keep(body); }",
    ] {
        assert_both_advise(item, "make this an `async fn`");
    }
}

#[test]
fn an_item_that_is_no_function_is_refused() {
    for item in ["struct S;", "impl S { async fn f() {} }", "mod m {}"] {
        assert_both_advise(item, "put it on each `async fn`");
    }
}

#[test]
fn a_required_trait_method_is_pointed_to_its_implementations() {
    assert_both_advise("async fn f(&self);", "each implementation");
}

#[test]
fn a_syntax_error_in_the_body_is_reported_as_such() {
    assert_both_advise("async fn f() { let = 1; }", "expected");
}

#[test]
fn an_unknown_scoped_option_names_the_known_one() {
    for options in ["isolate", "isolated = true", "isolated, isolated"] {
        let expansion = scoped::expand(tokens(options), tokens("async fn f() {}"));
        assert_advises(expansion, "`#[scoped(isolated)]`");
    }
}

#[test]
fn each_wrong_transactional_option_gets_its_own_advice() {
    for (options, advice) in [
        ("", "name the pool first"),
        ("once", "name the pool first"),
        ("isolation = serializable", "name the pool first"),
        ("db, readonly", "`read_only`"),
        ("db, 3", "unknown option"),
        ("db, isolation", "`isolation = serializable`"),
        ("db, isolation = snapshot", "`isolation = repeatable_read`"),
        ("db, retry", "`retry = <policy>`"),
        ("db, read_only, read_only", "given twice"),
        ("db, once, retry = policy()", "remove either"),
    ] {
        let expansion = transactional::expand(tokens(options), tokens("async fn f() {}"));
        assert_advises(expansion, advice);
    }
}

#[test]
fn an_argument_that_cannot_be_repeated_needs_once() {
    for item in [
        "async fn f(total: &mut u32) {}",
        "async fn f(&mut self) {}",
        "async fn f(self: &mut Self) {}",
        "async fn f(self) {}",
        "async fn f(self: Arc<Self>) {}",
        "fn f(&mut self) -> BoxFuture<()> { Box::pin(async move { self.total += 1 }) }",
        "fn f(n: &mut u32) -> impl Future { async move { println!(\"{n}\") } }",
    ] {
        assert_advises(transactional::expand(quote!(db), tokens(item)), "`once`");
        assert!(transactional::expand(quote!(db, once), tokens(item)).is_ok());
    }
}

#[test]
fn a_mutable_argument_that_stays_outside_the_future_is_accepted() {
    let handler = quote! {
        fn handle(&mut self, context: &mut Context) -> ResponseFuture<()> {
            Box::pin(async move { self::work().await.context("working") })
        }
    };
    assert!(transactional::expand(quote!(self.db), handler).is_ok());
}

#[test]
fn a_test_with_options_that_cannot_be_followed_is_told_what_to_write() {
    let with_pool = "async fn f(db: Db) {}";
    for (options, item, advice) in [
        ("", "fn f(db: Db) {}", "make this an `async fn`"),
        ("migrations = false", "async fn f() {}", "take a `Pool<D>`"),
        ("migration = \"a\"", with_pool, "unknown option"),
        ("migrations = true", with_pool, "`migrations = false`"),
        ("migrations = false, migrator = \"M\"", with_pool, "named twice"),
        ("fixtures = \"a\"", with_pool, "write `fixtures("),
        ("fixtures(folder = \"a\", scripts(\"b\"))", with_pool, "write `fixtures("),
    ] {
        assert_advises(crate::test::expand(tokens(options), tokens(item)), advice);
    }
}
