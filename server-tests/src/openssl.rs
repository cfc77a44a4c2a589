//! Certificates from the `openssl` program, of kinds that rcgen does not make.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::program::{command, run, try_run};

/// A directory of pairs: `<name>.crt` and `<name>.key`.
pub struct OpenSsl(TempDir);

impl OpenSsl {
    pub fn start() -> Self {
        Self(tempfile::tempdir().expect("there is a temporary directory"))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).expect("the file has been made")
    }

    /// OpenSSL marks it as an authority. `key` is what follows `-newkey`.
    pub fn self_signed(&self, name: &str, common_name: &str, key: &str) {
        let files = format!("-keyout {name}.key -out {name}.crt -subj /CN={common_name}");
        run(&mut self.command(&format!("req -new -x509 -nodes -newkey {key} {files}")));
    }

    /// What the recipe in PostgreSQL's manual makes before OpenSSL 3.2.
    pub fn version_one(&self, name: &str, common_name: &str, key: &str, issuer: &str) {
        let request =
            format!("req -new -nodes -newkey {key} -keyout {name}.key -subj /CN={common_name}");
        let signing = format!("-CA {issuer}.crt -CAkey {issuer}.key -out {name}.crt");
        // Later versions need the option, which earlier ones lack. An empty file adds no extensions.
        if try_run(&mut self.command(&format!("{request} -config /dev/null -x509v1 {signing}")))
            .is_err()
        {
            run(&mut self.command(&format!("{request} -out {name}.csr")));
            run(&mut self.command(&format!("x509 -req -in {name}.csr -CAcreateserial {signing}")));
        }
        let shown = run(&mut self.command(&format!("x509 -noout -text -in {name}.crt")));
        assert!(shown.contains("Version: 1 "), "{shown}");
    }

    /// Writes `<issuer>.crl`, which lists the certificates with these names.
    pub fn revoke(&self, issuer: &str, names: &[&str]) {
        let settings = "[ca]\ndefault_ca = own\n[own]\ndatabase = index\ncrlnumber = number\n\
                        default_md = sha256\ndefault_crl_days = 1\n";
        for (file, text) in [("ca.cnf", settings), ("index", ""), ("number", "01\n")] {
            std::fs::write(self.path(file), text).expect("the directory is writable");
        }
        let authority = format!("ca -config ca.cnf -cert {issuer}.crt -keyfile {issuer}.key");
        for name in names {
            run(&mut self.command(&format!("{authority} -revoke {name}.crt")));
        }
        run(&mut self.command(&format!("{authority} -gencrl -out {issuer}.crl")));
    }

    /// A certificate of version 3 for `localhost`, which may sign others if it `is_authority`.
    pub fn signed(&self, name: &str, issuer: &str, is_authority: bool) {
        let key = format!("-newkey rsa:2048 -keyout {name}.key -out {name}.crt -subj /CN={name}");
        let extensions = format!(
            "-addext basicConstraints=CA:{is_authority} -addext subjectAltName=DNS:localhost"
        );
        let signing = format!("-config /dev/null -CA {issuer}.crt -CAkey {issuer}.key");
        run(&mut self.command(&format!("req -new -x509 -nodes {key} {extensions} {signing}")));
    }

    fn command(&self, arguments: &str) -> std::process::Command {
        let mut openssl = command("openssl", "openssl");
        openssl.current_dir(self.0.path()).args(arguments.split(' '));
        openssl
    }
}
