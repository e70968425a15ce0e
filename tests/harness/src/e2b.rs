//! `calve serve` as a child process, and enough of a client of E2B's API to load it.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use ureq::{Agent, AsSendBody, Body, http};

use crate::{Reply, TIMEOUT};

/// A reply whose body has not been read yet.
pub type Response = http::Response<Body>;

/// A server, which is killed when this is dropped. Its sandboxes are not.
#[derive(Debug)]
pub struct Server {
    process: Child,
    /// A client of it.
    pub client: Client,
}

/// Copies share their connections.
#[derive(Clone, Debug)]
pub struct Client {
    agent: Agent,
    /// The server's URL.
    pub url: String,
    /// Its API key.
    pub key: String,
}

/// What a client knows of a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Its id.
    pub id: String,
    /// The token for its commands and files.
    pub token: String,
    /// The token for its ports.
    pub traffic_token: String,
}

impl Server {
    /// Runs a command line of `calve serve`, and waits for the variables that it prints.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = command.stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(process.stdout.take().context("it has no output")?).lines();
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        let config = config.timeout_recv_response(Some(TIMEOUT)).max_idle_connections(200);
        let agent = config.max_idle_connections_per_host(200).build().into();
        let mut server = Self { process, client: Client { agent, url: "".into(), key: "".into() } };
        for line in lines.take(3) {
            match line?.split_once('=') {
                Some(("export E2B_API_URL", url)) => server.client.url = url.into(),
                Some(("export E2B_API_KEY", key)) => server.client.key = key.into(),
                _ => {}
            }
        }
        ensure!(!server.client.key.is_empty(), "{command:?} printed no key");
        Ok(server)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Remote {
    /// From the reply to a create, a connect or a fork.
    pub fn of(object: &Value) -> Result<Self> {
        let field = |name| object[name].as_str().map(String::from).context(object.to_string());
        let (token, traffic_token) = (field("envdAccessToken")?, field("trafficAccessToken")?);
        Ok(Self { id: field("sandboxID")?, token, traffic_token })
    }

    /// Its path among the control routes.
    pub fn path(&self, action: &str) -> String {
        format!("/sandboxes/{}{action}", self.id)
    }

    /// The headers of a request for its commands or its files.
    pub fn headers(&self) -> [(&str, &str); 2] {
        [("e2b-sandbox-id", &self.id), ("x-access-token", &self.token)]
    }
}

impl Client {
    /// Sends a request with only these headers.
    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsSendBody,
    ) -> Result<Response> {
        let mut request =
            http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        Ok(self.agent.run(request.body(body)?)?)
    }

    /// The same, and reads the reply. A null body is no body.
    pub fn ask(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Value,
    ) -> Result<Reply> {
        let mut response = match body {
            Value::Null => self.send(method, path, headers, ()),
            body => self.send(method, path, headers, body.to_string()),
        }?;
        Ok(Reply {
            status: response.status().as_u16(),
            body: response.body_mut().read_to_string()?,
        })
    }

    /// Calls a control route with the key.
    pub fn call(&self, method: &str, path: &str, body: Value) -> Result<Reply> {
        self.ask(method, path, &[("x-api-key", &self.key)], body)
    }

    /// Creates a sandbox.
    pub fn create(&self, body: Value) -> Result<Remote> {
        Remote::of(&self.call("POST", "/v2/sandboxes", body)?.success()?.json()?)
    }

    /// Kills a sandbox.
    pub fn kill(&self, sandbox: &Remote) -> Result<()> {
        self.call("DELETE", &sandbox.path(""), Value::Null)?.success().map(drop)
    }

    /// Starts a process with no input, as the SDKs do. The reply's body has its events.
    pub fn start(&self, sandbox: &Remote, argv: &[&str]) -> Result<Response> {
        let message = json!({"process": {"cmd": argv[0], "args": argv[1..]}, "stdin": false});
        let message = message.to_string();
        let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat();
        self.send("POST", "/process.Process/Start", &sandbox.headers(), frame)
    }

    /// Runs a process that must succeed, and returns its standard output without the last newline.
    pub fn run(&self, sandbox: &Remote, argv: &[&str]) -> Result<String> {
        let mut response = self.start(sandbox, argv)?;
        ensure!(response.status() == 200, "{argv:?}: {}", response.body_mut().read_to_string()?);
        let (mut frames, mut stdout) = (Vec::new(), Vec::new());
        response.into_body().into_reader().read_to_end(&mut frames)?;
        let mut rest = &frames[..];
        while let Some(([_, len @ ..], after)) = rest.split_first_chunk::<5>() {
            let message;
            (message, rest) = after.split_at(u32::from_be_bytes(*len) as usize);
            let event = serde_json::from_slice::<Value>(message)?["event"].take();
            stdout.extend(BASE64_STANDARD.decode(event["data"]["stdout"].as_str().unwrap_or(""))?);
            if event["end"]["exitCode"] == 0 {
                return Ok(String::from_utf8(stdout)?.trim_end().into());
            }
        }
        bail!("{argv:?} failed: {}", frames.escape_ascii())
    }
}
