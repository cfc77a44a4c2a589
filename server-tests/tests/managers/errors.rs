//! Managers whose errors are not standard ones, or hold a password.

use std::cell::Cell;
use std::time::Duration;
use std::{fmt, io};

use scopepool::bb8::bb8::ManageConnection;
use scopepool::bb8::{Bb8, ManagerError};
use scopepool::deadpool::Deadpool;
use scopepool::deadpool::deadpool::managed::{Manager, Metrics, RecycleResult};
use scopepool::{Driver, Error, ErrorKind};

use crate::events::Events;
use crate::support::builder;

const URL: &str = "store://app:hunter2@db";

/// A manager for either pool that never connects.
#[derive(Debug)]
struct Failing<E>(&'static str, fn(&'static str) -> E);

impl<E: Send> Manager for Failing<E> {
    type Type = ();
    type Error = E;

    async fn create(&self) -> Result<(), E> {
        Err(self.1(self.0))
    }

    async fn recycle(&self, (): &mut (), _: &Metrics) -> RecycleResult<E> {
        Ok(())
    }
}

impl<E: fmt::Debug + Send + 'static> ManageConnection for Failing<E> {
    type Connection = ();
    type Error = E;

    async fn connect(&self) -> Result<(), E> {
        Err(self.1(self.0))
    }

    async fn is_valid(&self, (): &mut ()) -> Result<(), E> {
        Ok(())
    }

    fn has_broken(&self, (): &mut ()) -> bool {
        false
    }
}

#[derive(Debug)]
struct Refused {
    url: &'static str,
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the login was refused")
    }
}

impl std::error::Error for Refused {}

/// The error of a checkout, which must show `words` and no password.
async fn failure<D: Driver + fmt::Debug>(driver: D, words: &str) -> Error {
    let (events, _capture) = Events::capture();
    let pool = builder(driver, 1).checkout_timeout(Duration::from_secs(1)).build().unwrap();
    let error = pool.conn().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains(words), "{error}");
    let own = error.driver_error::<D::Error>().unwrap();
    let shown = format!("{error:?} {own:?} {pool:?} {:?} {}", pool.driver(), events.text());
    assert!(!shown.contains("hunter2"), "{shown}");
    error
}

#[tokio::test(start_paused = true)]
async fn a_password_in_an_error_s_debug_is_not_shown() {
    let manager = || Failing(URL, |url| Refused { url });
    let errors = [
        failure(Deadpool::new(manager()), "the login was refused").await,
        failure(Bb8::new(manager()), "the login was refused").await,
    ];
    for error in errors {
        assert_eq!(error.driver_error::<Refused>().unwrap().url, URL);
    }
}

#[tokio::test(start_paused = true)]
async fn strings_and_anyhow_s_errors_need_no_conversion() {
    failure(Deadpool::new(Failing(URL, |_| "no route".to_owned())), "no route").await;
    failure(Bb8::new(Failing(URL, |_| anyhow::anyhow!("no route"))), "no route").await;
}

#[tokio::test(start_paused = true)]
async fn an_error_that_can_be_neither_shown_nor_shared_is_converted() {
    struct Bare(Cell<i32>);
    let manager = Failing(URL, |_| Bare(Cell::new(7)));
    failure(Deadpool::with_errors(manager, |Bare(code)| format!("code {}", code.get())), "code 7")
        .await;

    let manager = Failing(URL, |url| (Cell::new(io::ErrorKind::TimedOut), url));
    let driver = Bb8::with_errors(manager, |(kind, _url)| io::Error::from(kind.get()));
    let error = failure(driver, "timed out").await;
    assert_eq!(error.driver_error::<io::Error>().unwrap().kind(), io::ErrorKind::TimedOut);
    assert!(error.driver_error::<ManagerError<(Cell<io::ErrorKind>, &str)>>().is_some());
}
