//! A real S3 server on the loopback of a network namespace with no route out. It is s3s-fs, which
//! starts at once, or SeaweedFS, which is fast enough for benchmarks.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{Namespace, Relay, TIMEOUT};

const ADDRESS: &str = "127.0.0.1:8333";
const RELAY_ADDRESS: &str = "127.0.0.1:8334";
/// The parts of SeaweedFS talk through sockets at fixed paths in /tmp, which two servers must not
/// share. Its program may lie there too, and so is opened first.
const IN_OWN_TMP: &str =
    r#"exec 3<"$0" && mount --bind . /tmp && cd /tmp && exec /proc/self/fd/3 "$@""#;
const KEY: &str = "calve";
const SECRET: &str = "not-a-secret";

/// A server with one bucket, `bucket`, that accepts only signed requests. Dropping it kills it.
#[derive(Debug)]
pub struct S3Server {
    /// The namespace that its clients must run in.
    pub namespace: Namespace,
    /// A proxy in front of it, which can count, delay and corrupt requests.
    pub relay: Relay,
    program: PathBuf,
    directory: PathBuf,
    process: Option<Child>,
}

impl S3Server {
    /// Starts `program`, which is `s3s-fs` or `weed`, with its data in a new `directory`. It takes
    /// root.
    pub fn start(program: &Path, directory: PathBuf) -> Result<Self> {
        fs::create_dir(&directory)?;
        let namespace = Namespace::new()?;
        let relay = namespace.enter(|| {
            ensure!(Command::new("ip").args(["link", "set", "lo", "up"]).status()?.success());
            Relay::start(RELAY_ADDRESS, ADDRESS)
        })?;
        let mut server =
            Self { namespace, relay, program: program.into(), directory, process: None };
        server.restart()?;
        Ok(server)
    }

    /// The environment variables that point a client at it, directly or through the relay.
    pub fn variables(&self, is_relayed: bool) -> [(&'static str, String); 8] {
        let endpoint = format!("http://{}", if is_relayed { RELAY_ADDRESS } else { ADDRESS });
        [
            ("AWS_ENDPOINT_URL", endpoint.clone()),
            ("AWS_ENDPOINT_URL_S3", endpoint),
            ("AWS_ACCESS_KEY_ID", KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", SECRET.into()),
            ("AWS_SESSION_TOKEN", String::new()),
            ("AWS_PROFILE", String::new()),
            ("AWS_CONFIG_FILE", "/dev/null".into()),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null".into()),
        ]
    }

    /// Kills it.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Starts it on the data that it had, and waits until it stores objects.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let (log, is_weed) = (self.directory.join("log"), self.program.ends_with("weed"));
        let mut command = if is_weed { self.weed()? } else { self.s3s_fs()? };
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.current_dir(&self.directory).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::create(&log)?);
        let spawn = || command.spawn().with_context(|| format!("cannot run {:?}", self.program));
        self.process = Some(self.namespace.enter(spawn)?);

        let deadline = Instant::now() + 2 * TIMEOUT;
        let is_ready =
            || if is_weed { set_up_weed() } else { Ok(TcpStream::connect(ADDRESS).is_ok()) };
        while !self.namespace.enter(is_ready).unwrap_or(false) {
            let log = || fs::read_to_string(&log).unwrap_or_default();
            ensure!(Instant::now() < deadline, "{:?} did not start:\n{}", self.program, log());
            sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    fn s3s_fs(&self) -> Result<Command> {
        fs::create_dir_all(self.directory.join("bucket"))?;
        let mut command = Command::new(&self.program);
        command.args(["--host=127.0.0.1", "--port=8333"]);
        command.args(["--access-key", KEY, "--secret-key", SECRET, "."]);
        Ok(command)
    }

    fn weed(&self) -> Result<Command> {
        let credentials = [json!({"accessKey": KEY, "secretKey": SECRET})];
        let identities = json!({"identities": [
            {"name": KEY, "credentials": credentials, "actions": ["Read", "Write", "List"]},
            {"name": "anonymous", "actions": ["Write:check"]},
        ]});
        fs::write(self.directory.join("s3.json"), identities.to_string())?;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", IN_OWN_TMP]).arg(&self.program);
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false"]);
        command.args(["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=64"]);
        command.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
        Ok(command)
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Creates the buckets, which are directories of SeaweedFS's filer. Storing an object then shows
/// that its other services have started.
fn set_up_weed() -> Result<bool> {
    Ok(request("8888", "POST", "/buckets/check/", 0)?
        && request("8888", "POST", "/buckets/bucket/", 0)?
        && request("8333", "PUT", "/check/it", 8192)?)
}

/// Returns whether the request succeeded, or what it creates already exists.
fn request(port: &str, method: &str, path: &str, len: usize) -> Result<bool> {
    let (mut socket, mut status) = (TcpStream::connect(format!("127.0.0.1:{port}"))?, [0; 12]);
    socket.set_read_timeout(Some(TIMEOUT))?;
    let head = format!("{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len}");
    socket.write_all(format!("{head}\r\n\r\n{}", "x".repeat(len)).as_bytes())?;
    socket.read_exact(&mut status)?;
    Ok(status[9] == b'2' || status.ends_with(b"409"))
}
