//! Three MariaDB nodes that replicate through Galera.

use std::path::Path;

use crate::mysql::{Flavor, MySqlServer};
use crate::port::{Port, loopback};

const PROVIDERS: [&str; 3] = [
    "/usr/lib/galera/libgalera_smm.so",
    "/usr/lib64/galera/libgalera_smm.so",
    "/usr/lib64/galera-4/libgalera_smm.so",
];
/// Patient, so that a node which is starved of CPU is not taken for dead.
const TIMEOUTS: &str = "evs.suspect_timeout=PT30S;evs.inactive_timeout=PT60S;\
                        evs.install_timeout=PT30S;gmcast.peer_timeout=PT30S";
const IS_SYNCED: &str = "select variable_value = 'Synced' from information_schema.global_status \
                         where variable_name = 'wsrep_local_state_comment'";

pub struct GaleraCluster {
    nodes: [Node; 3],
}

struct Node {
    server: MySqlServer,
    group_port: Port,
    incremental_transfer_port: Port,
    snapshot_transfer_port: Port,
}

impl GaleraCluster {
    pub fn start() -> Self {
        let mut servers = [Flavor::MariaDb; 3].map(MySqlServer::without_data);
        servers[0].install_and_start();
        servers[0].stop();
        let nodes = servers.map(|server| Node {
            server,
            group_port: Port::reserve(),
            incremental_transfer_port: Port::reserve(),
            snapshot_transfer_port: Port::reserve(),
        });
        let mut cluster = Self { nodes };
        cluster.launch(0, &[]);
        cluster.launch(1, &[0]);
        cluster.launch(2, &[0, 1]);
        cluster
    }

    /// Shuts a node down in good order, starts it again, and waits until it has caught up.
    pub fn restart(&mut self, node: usize) {
        self.nodes[node].server.stop();
        self.launch(node, &[(node + 1) % 3, (node + 2) % 3]);
    }

    /// Waits until every node has applied whatever any of them has committed.
    pub fn catch_up(&self) {
        for node in &self.nodes {
            node.server.sql("set wsrep_sync_wait = 1; begin; commit");
        }
    }

    pub fn node(&self, node: usize) -> &MySqlServer {
        &self.nodes[node].server
    }

    /// Where each node takes clients.
    pub fn ports(&self) -> [u16; 3] {
        self.nodes.each_ref().map(|node| node.server.port())
    }

    /// With no peers, the node founds the cluster.
    fn launch(&mut self, index: usize, peers: &[usize]) {
        let provider = PROVIDERS.into_iter().find(|path| Path::new(path).exists());
        let provider = provider
            .expect("Galera is missing: install `galera-4`, or run scripts/test, which does");
        let address = |port: &Port| loopback(port.number()).to_string();
        let peers: Vec<_> =
            peers.iter().map(|&peer| address(&self.nodes[peer].group_port)).collect();
        let node = &mut self.nodes[index];
        let (group, incremental) =
            (address(&node.group_port), address(&node.incremental_transfer_port));
        let options = [
            "--wsrep-on=ON".to_owned(),
            "--binlog-format=ROW".to_owned(),
            "--innodb-autoinc-lock-mode=2".to_owned(),
            "--wsrep-sst-method=rsync".to_owned(),
            format!("--wsrep-provider={provider}"),
            format!("--wsrep-cluster-address=gcomm://{}", peers.join(",")),
            format!("--wsrep-node-name=node{index}"),
            format!("--wsrep-node-address={group}"),
            format!("--wsrep-sst-receive-address={}", address(&node.snapshot_transfer_port)),
            format!(
                "--wsrep-provider-options=gmcast.listen_addr=tcp://{group};\
                 ist.recv_addr={incremental};ist.recv_bind={incremental};gcache.size=64M;{TIMEOUTS}"
            ),
        ];
        node.server.launch(&options, IS_SYNCED);
    }
}
