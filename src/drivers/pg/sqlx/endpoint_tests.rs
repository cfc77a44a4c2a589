use super::*;
use sqlx_core::connection::{ConnectOptions, Connection};
use std::process::Command;

const KINDS: [Kind; 3] = [Kind::Abstract, Kind::File, Kind::Loopback];
/// Tells a copy of this test program where to connect, and as whom.
const CHILD: [&str; 2] = ["SCOPEPOOL_CHILD_SOCKET", "SCOPEPOOL_CHILD_USER"];

async fn open(kind: Kind) -> (Endpoint, PgConnectOptions) {
    Endpoint::open(kind, PgConnectOptions::new_without_pgpass()).await.unwrap()
}

/// Serves in a task, which gives back the socket of whoever it has let in.
fn serve(endpoint: Endpoint) -> tokio::task::JoinHandle<Box<dyn Socket>> {
    let parameters = [("server_version", "18.0".to_owned())];
    tokio::spawn(async move { endpoint.accept().await.unwrap().admit(&parameters).await.unwrap() })
}

#[tokio::test]
async fn a_second_connect_gets_nothing() {
    for kind in KINDS {
        let (endpoint, options) = open(kind).await;
        let serving = serve(endpoint);
        let (first, second) = tokio::join!(options.connect(), options.connect());
        assert!(first.is_ok() != second.is_ok(), "{kind:?}");
        let _socket = serving.await.unwrap();
        assert!(options.connect().await.is_err(), "{kind:?}");
    }
}

#[tokio::test]
async fn a_client_without_the_secret_gets_nothing_and_delays_nobody() {
    for kind in KINDS {
        let (endpoint, options) = open(kind).await;
        let serving = serve(endpoint);
        let _silent: Box<dyn Socket> = match options.get_socket() {
            Some(it) => Box::new(UnixStream::connect(it.join(".s.PGSQL.1")).await.unwrap()),
            None => {
                let address = (Ipv4Addr::LOCALHOST, options.get_port());
                Box::new(TcpStream::connect(address).await.unwrap())
            }
        };
        assert!(options.clone().username("postgres").connect().await.is_err(), "{kind:?}");
        assert_eq!(options.connect().await.unwrap().server_version_num(), Some(180_000));
        serving.await.unwrap();
    }
}

#[tokio::test]
async fn another_process_gets_nothing_even_with_the_secret() {
    if let [Ok(socket), Ok(user)] = CHILD.map(std::env::var) {
        let options = PgConnectOptions::new_without_pgpass().ssl_mode(PgSslMode::Disable);
        let options = options.socket(socket.replace('@', "\0")).port(PORT).username(&user);
        let sqlx_core::Error::Io(error) = options.connect().await.unwrap_err() else { panic!() };
        // It has found the socket, and was hung up on.
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        return assert!(matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof));
    }
    for kind in [Kind::Abstract, Kind::File] {
        let (endpoint, options) = open(kind).await;
        let serving = serve(endpoint);
        let socket = options.get_socket().unwrap().to_str().unwrap().replace('\0', "@");
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("another_process_gets_nothing_even_with_the_secret");
        child.envs(CHILD.into_iter().zip([&socket, options.get_username()]));
        let output = tokio::task::spawn_blocking(move || child.output()).await.unwrap().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains("1 passed"), "{kind:?}: {printed}");
        options.connect().await.unwrap().close_hard().await.unwrap();
        serving.await.unwrap();
    }
}

#[tokio::test]
async fn a_socket_with_a_file_is_private_and_leaves_nothing() {
    use std::os::unix::fs::PermissionsExt;
    for is_served in [true, false] {
        let (endpoint, options) = open(Kind::File).await;
        let directory = options.get_socket().unwrap();
        assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o700);
        let serving = serve(endpoint);
        if is_served {
            options.connect().await.unwrap();
        } else {
            serving.abort();
        }
        assert_eq!(serving.await.is_ok(), is_served);
        assert!(!directory.exists());
    }
}
