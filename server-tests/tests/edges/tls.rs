//! Certificates as OpenSSL and PostgreSQL's manual make them.

use crate::client::Client;
use crate::events::Events;
use crate::pool;
use scopepool::postgres::Postgres;
use server_tests::openssl::OpenSsl;
use server_tests::postgres::{PostgresServer, Shutdown, Tls};
use std::process::Command;

const RSA: &str = "rsa:2048";
const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

fn serve(server: &mut PostgresServer, files: &OpenSsl, name: &str) {
    server.write("server.crt", &files.read(&format!("{name}.crt")));
    server.write("server.key", &files.read(&format!("{name}.key")));
    server.restart(Shutdown::Fast);
}

fn root(files: &OpenSsl, name: &str) -> String {
    format!("sslrootcert={}", files.path(&format!("{name}.crt")).display())
}

/// "tls", "plain", or the error's kind and words.
async fn outcome(url: &str) -> String {
    let encryption = "SELECT CASE WHEN ssl THEN 'tls' ELSE 'plain' END AS it FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let found = Postgres::it(&pool(url), encryption).await;
    found.unwrap_or_else(|error| format!("{:?}: {}", error.kind.unwrap(), error.words))
}

#[tokio::test]
async fn self_signed_and_version_one_certificates_encrypt_and_are_checked() {
    let (files, mut server) = (OpenSsl::start(), PostgresServer::start_with_tls(Tls::Offered));
    files.self_signed("root", "root", RSA);
    // The same name, so that only the signature tells the two apart.
    files.self_signed("impostor", "root", RSA);
    files.version_one("rsa", "localhost", RSA, "root");
    files.version_one("ec", "localhost", P256, "root");
    for (name, version) in
        [("root", "TLSv1.3"), ("rsa", "TLSv1.3"), ("rsa", "TLSv1.2"), ("ec", "TLSv1.2")]
    {
        server.set("ssl_max_protocol_version", version);
        serve(&mut server, &files, name);
        let (right, wrong) = (root(&files, "root"), root(&files, "impostor"));
        for (options, expected) in [
            ("sslmode=prefer".to_owned(), "tls"),
            ("sslmode=require&channel_binding=require".to_owned(), "tls"),
            (format!("sslmode=prefer&{right}"), "tls"),
            (format!("sslmode=verify-ca&{right}"), "tls"),
            (format!("sslmode=verify-ca&{wrong}"), "Rejected"),
            (format!("sslmode=verify-full&{right}"), "Rejected"),
        ] {
            let found = outcome(&format!("{}?{options}", server.url())).await;
            assert!(found.starts_with(expected), "{name} {version} {options}: {found}");
        }
    }
}

#[tokio::test]
async fn a_client_certificate_of_version_one_logs_in() {
    let (files, mut server) = (OpenSsl::start(), PostgresServer::start_with_tls(Tls::Required));
    files.self_signed("root", "root", RSA);
    files.version_one("client", "postgres", RSA, "root");
    server.write("clients.crt", &files.read("root.crt"));
    server.write("pg_hba.conf", "local all all trust\nhostssl all all 127.0.0.1/32 cert\n");
    server.set("ssl_ca_file", "clients.crt");
    server.restart(Shutdown::Fast);
    let url = |key: &str| {
        let (certificate, key) = (files.path("client.crt"), files.path(key));
        format!(
            "{}?sslmode=require&sslcert={}&sslkey={}",
            server.url(),
            certificate.display(),
            key.display()
        )
    };
    assert_eq!(outcome(&url("client.key")).await, "tls");
    for refused in [url("root.key"), format!("{}?sslmode=require", server.url())] {
        let found = outcome(&refused).await;
        assert!(found.starts_with("Rejected"), "{found}");
    }
}

#[tokio::test]
async fn plain_text_in_place_of_a_key_that_ring_lacks_is_warned_of() {
    let (files, mut server) = (OpenSsl::start(), PostgresServer::start_with_tls(Tls::Offered));
    files.self_signed("large", "localhost", "ec -pkeyopt ec_paramgen_curve:P-521");
    serve(&mut server, &files, "large");
    let (events, _guard) = Events::capture();
    assert_eq!(outcome(&server.url()).await, "plain");
    let log = events.text();
    assert!(log.contains("without encryption") && log.contains("P-521"), "{log}");
    let required = outcome(&format!("{}?sslmode=require", server.url())).await;
    assert!(required.starts_with("Rejected") && required.contains("P-521"), "{required}");
}

/// It runs itself again, since a test cannot change its own process's home directory.
#[tokio::test]
async fn require_checks_the_root_certificate_in_the_home_directory() {
    if let (Ok(url), Ok(expected)) = (std::env::var("CHILD_URL"), std::env::var("CHILD_EXPECTS")) {
        let found = outcome(&url).await;
        return assert!(found.starts_with(&expected), "{found}");
    }
    let (home, server) = (OpenSsl::start(), PostgresServer::start_with_tls(Tls::Offered));
    home.self_signed("stranger", "stranger", P256);
    std::fs::create_dir(home.path(".postgresql")).unwrap();
    for (root, expected) in [(server.ca_path(), "tls"), (home.path("stranger.crt"), "Rejected")] {
        std::fs::copy(root, home.path(".postgresql/root.crt")).unwrap();
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "tls::require_checks_the_root_certificate_in_the_home_directory"])
            .env("HOME", home.path(""))
            .envs([
                ("CHILD_URL", server.url() + "?sslmode=require"),
                ("CHILD_EXPECTS", expected.into()),
            ])
            .output();
        let printed = String::from_utf8(child.unwrap().stdout).unwrap();
        assert!(printed.contains("1 passed"), "{printed}");
    }
}
