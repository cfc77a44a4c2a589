//! The `serde` feature.

use crate::support::*;
use scopepool::{Config, Reset};
use serde_json::json;

fn from_environment(variables: &[(&str, &str)]) -> Result<Config, envy::Error> {
    let owned = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    envy::prefixed("POOL_").from_iter(owned)
}

#[test]
fn settings_load_alike_from_toml_json_and_the_environment() {
    let mut expected = Config::default();
    (expected.max_size, expected.max_waiters) = (20, Some(100));
    (expected.checkout_timeout, expected.keepalive) = (millis(1500), Some(secs(300)));
    (expected.max_lifetime, expected.reset) = (None, Reset::UnlessPlain);
    expected.require_scope = true;

    let toml = r#"
        max_size = 20
        max_waiters = 100
        checkout_timeout = "1s 500ms"
        keepalive = "5min"
        max_lifetime = "never"
        reset = "unless_plain"
        require_scope = true
    "#;
    assert_eq!(toml::from_str::<Config>(toml).unwrap(), expected);
    let json = json!({
        "max_size": 20, "max_waiters": 100, "checkout_timeout": "1500ms", "keepalive": "300s",
        "max_lifetime": null, "reset": "unless_plain", "require_scope": true,
    });
    assert_eq!(serde_json::from_value::<Config>(json).unwrap(), expected);
    let environment = [
        ("HOME", "elsewhere"),
        ("POOL_MAX_SIZE", "20"),
        ("POOL_MAX_WAITERS", "100"),
        ("POOL_CHECKOUT_TIMEOUT", "1500ms"),
        ("POOL_KEEPALIVE", "5m"),
        ("POOL_MAX_LIFETIME", "never"),
        ("POOL_RESET", "unless_plain"),
        ("POOL_REQUIRE_SCOPE", "true"),
    ];
    assert_eq!(from_environment(&environment).unwrap(), expected);
}

#[test]
fn an_unknown_key_is_named() {
    assert_says(&toml::from_str::<Config>("max_sise = 2").unwrap_err(), &["`max_sise`"]);
    assert_says(&serde_json::from_str::<Config>(r#"{"max_sise":2}"#).unwrap_err(), &["`max_sise`"]);
    assert_says(&from_environment(&[("POOL_MAX_SISE", "2")]).unwrap_err(), &["`max_sise`"]);
}

#[test]
fn a_bad_duration_is_an_error_that_shows_it() {
    for key in ["checkout_timeout", "idle_timeout"] {
        for value in ["soon", "5", "-1s", "99999999999999999999years"] {
            let error = serde_json::from_value::<Config>(json!({ key: value })).unwrap_err();
            assert_says(&error, &[value, "duration"]);
        }
    }
}

#[test]
fn settings_survive_a_round_trip() {
    let mut config = Config::default();
    (config.idle_timeout, config.lock_timeout) = (None, Duration::MAX);
    assert_eq!(toml::from_str::<Config>(&toml::to_string(&config).unwrap()).unwrap(), config);
    let json = serde_json::to_value(&config).unwrap();
    assert_eq!(serde_json::from_value::<Config>(json).unwrap(), config);
}

#[test]
fn loaded_settings_are_checked_and_can_be_overridden() {
    let loaded = || builder(1).config(toml::from_str("max_size = 0").unwrap());
    assert_says(&assert_fails(loaded().build(), ErrorKind::Config), &["max_size"]);
    assert_eq!(loaded().max_size(3).build().unwrap().status().max_size, 3);
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_serializes() {
    let db = builder(1).name("orders").build().unwrap();
    let (_held, holds) = (db.conn().await.unwrap(), here());
    let (_waiter, waits) = (tokio::spawn(db.query()), here());
    sleep(secs(2)).await;
    let json = serde_json::to_value(db.snapshot()).unwrap();
    assert_eq!((&json["name"], &json["status"]["in_use"]), (&json!("orders"), &json!(1)));
    assert_eq!(
        json["holders"],
        json!([{ "site": holds, "task": null, "age": 2.0, "scoped": false, "state": "idle" }])
    );
    assert_eq!(json["waiters"], json!([{ "site": waits, "count": 1, "age": 2.0 }]));
}

#[test]
fn never_switches_any_optional_setting_off_however_it_is_written() {
    let mut expected = Config::default();
    (expected.max_lifetime, expected.reset) = (None, Reset::Never);
    for never in ["never", "Never", "NEVER"] {
        let toml = format!("max_waiters = '{never}'\nmax_lifetime = ' {never}'\nreset = '{never}'");
        assert_eq!(toml::from_str::<Config>(&toml).unwrap(), expected);
        let names = ["POOL_MAX_WAITERS", "POOL_MAX_LIFETIME", "POOL_RESET"];
        assert_eq!(from_environment(&names.map(|name| (name, never))).unwrap(), expected);
    }
    assert_says(&toml::from_str::<Config>("max_waiters = 'few'").unwrap_err(), &["few", "never"]);
}
