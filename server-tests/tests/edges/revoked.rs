//! libpq's list of revoked certificates, in the home directory.

use scopepool::Pool;
use scopepool::postgres::Postgres;
use server_tests::openssl::OpenSsl;
use server_tests::postgres::{PostgresServer, Shutdown, Tls};
use std::process::Command;

/// It runs itself again, since a test cannot change its own process's home directory.
#[tokio::test]
async fn a_revoked_certificate_does_not_pass() {
    if let (Ok(url), Ok(expected)) = (std::env::var("CHILD_URL"), std::env::var("CHILD_EXPECTS")) {
        let connect = async { Pool::builder(Postgres::from_url(&url)?).build()?.ready().await };
        let found = format!("{:?}", connect.await.map_err(|error| error.to_string()));
        return assert!(found.contains(&expected), "{found}");
    }
    let (home, mut server) = (OpenSsl::start(), PostgresServer::start_with_tls(Tls::Offered));
    home.self_signed("root", "root", "rsa:2048");
    home.signed("middle", "root", true);
    home.signed("leaf", "middle", false);
    home.signed("other", "middle", false);
    server.write("server.crt", &(home.read("leaf.crt") + &home.read("middle.crt")));
    server.write("server.key", &home.read("leaf.key"));
    server.restart(Shutdown::Fast);
    std::fs::create_dir(home.path(".postgresql")).unwrap();
    let install =
        |name, text: &str| std::fs::write(home.path(".postgresql").join(name), text).unwrap();
    install("root.crt", &home.read("root.crt"));

    let check = |options: &str, expected: &str| {
        let url = server.url().replace("127.0.0.1", "localhost") + "?hostaddr=127.0.0.1&" + options;
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "revoked::a_revoked_certificate_does_not_pass"])
            .env("HOME", home.path(""))
            .envs([("CHILD_URL", &*url), ("CHILD_EXPECTS", expected)])
            .output();
        let printed = String::from_utf8(child.unwrap().stdout).unwrap();
        assert!(printed.contains("1 passed"), "{options}: {printed}");
    };
    let list = |by_root: &[&str], by_middle: &[&str]| {
        home.revoke("root", by_root);
        home.revoke("middle", by_middle);
        install("root.crl", &(home.read("root.crl") + &home.read("middle.crl")));
    };
    let trusting = |name| format!("sslmode=verify-ca&sslrootcert={}", home.path(name).display());

    list(&[], &["other"]);
    check("sslmode=verify-full", "Ok");
    list(&[], &["other", "leaf"]);
    for options in ["sslmode=require", "sslmode=verify-full", &trusting("root.crt")] {
        check(options, "Revoked");
    }
    list(&["middle"], &[]);
    check("sslmode=verify-ca", "Revoked");
    check(&trusting("middle.crt"), "revoked");
    install("root.crl", "not a list");
    check("sslmode=verify-ca", "root.crl");
}
