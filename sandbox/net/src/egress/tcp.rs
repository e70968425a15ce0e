//! Serves one of the guest's TCP connections.
//!
//! If its address decides, it is refused or connected before its SYN is answered. Otherwise calve
//! accepts it and reads the name that it asks for. Nothing that the guest sends goes out before that.

use std::future::pending;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::Outbound;
use super::connection::Connection;
use super::dial::Failure;
use super::greeting::{Greeting, GreetingParser};
use super::http;
use crate::gate::{Denial, Target};
use crate::proxy::Protocol;
use crate::stack::{GuestStream, TcpRequest, relay};

/// How long a guest has for its greeting. A web client may connect well before it needs to.
const WEB_TIMEOUT: Duration = Duration::from_secs(60);
const OTHER_TIMEOUT: Duration = Duration::from_secs(5);
/// After this long, a silent guest is probably waiting for the server to speak first.
const SILENCE: Duration = Duration::from_millis(250);
/// A fatal `access_denied`, which clients report more clearly than a reset.
const TLS_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

pub(super) async fn serve(outbound: &Outbound<'_>, request: TcpRequest) -> Result<(), Failure> {
    let connection = Connection::plan(outbound).await?;
    let (egress, port) = (outbound.egress, outbound.port());
    let needs_name = connection.is_policed || egress.secrets.watches_port(port);
    // Then the guest learns of a closed port from its `connect`. But a name may be denied yet, or
    // change the way that is taken.
    let may_wait = connection.is_policed && (outbound.is_web() || !egress.proxies.is_empty());
    let mut early = None;
    if let (Ok(target), false) = (&connection.nameless, may_wait) {
        early = Some(connection.dial_nameless(target, None).await?);
    }
    let guest = request.accept().await?;
    match early {
        Some(upstream) if !needs_name => {
            relay(guest, upstream).await;
            Ok(())
        }
        // Boxed, so that a plain connection does not take the memory of one that is read.
        early => Box::pin(connection.serve_by_name(guest, early)).await,
    }
}

impl Connection<'_> {
    async fn serve_by_name(
        &self,
        mut guest: GuestStream,
        mut early: Option<TcpStream>,
    ) -> Result<(), Failure> {
        let mut parser = GreetingParser::default();
        let greeting = tokio::select! {
            biased;
            greeting = self.read_greeting(&mut guest, &mut parser) => greeting?,
            // No server of TLS or HTTP/1 speaks first.
            () = self.until_server_speaks(&mut early) => Greeting::Other,
        };
        let (read, outbound) = (parser.into_bytes(), self.outbound);
        let mut upstream = match greeting {
            Greeting::Tls(Some(name)) if outbound.intercepts(&name) => {
                let target = Target::named(name.clone(), outbound.port());
                let upstream = self.dial_tls(Ok(target.clone()), &mut guest, early).await?;
                let secrets = &outbound.egress.secrets;
                let served =
                    secrets.intercept(name.as_str(), outbound.port(), read, guest, upstream);
                if let Err(error) = served.await {
                    outbound.egress.gate.log.failed("tcp", target, error);
                }
                return Ok(());
            }
            Greeting::Tls(name @ Some(_)) if self.is_policed => {
                self.dial_tls(self.target_for(name), &mut guest, early).await?
            }
            Greeting::Http if self.is_policed => {
                return http::serve(self, read, guest, early).await;
            }
            Greeting::Malformed if self.is_policed => {
                return Err(outbound.denied(Denial::Malformed));
            }
            _ => self.dial_nameless(&self.target_for(None)?, early).await?,
        };
        upstream.write_all(&read).await?;
        drop(read);
        relay(guest, upstream).await;
        Ok(())
    }

    async fn read_greeting(
        &self,
        guest: &mut GuestStream,
        parser: &mut GreetingParser,
    ) -> Result<Greeting, Failure> {
        let limit = if self.outbound.is_web() { WEB_TIMEOUT } else { OTHER_TIMEOUT };
        let (mut chunk, mut is_first) = (vec![0; 4096], true);
        loop {
            let len = match is_first && self.nameless.is_ok() {
                true => guest.read(&mut chunk).await?,
                false => timeout(limit, guest.read(&mut chunk)).await.unwrap_or(Ok(0))?,
            };
            if len == 0 {
                return Ok(if is_first { Greeting::Other } else { Greeting::Malformed });
            }
            if let Some(greeting) = parser.feed(&chunk[..len]) {
                return Ok(greeting);
            }
            if !self.is_policed && !parser.may_be_tls() {
                return Ok(Greeting::Other);
            }
            is_first = false;
        }
    }

    async fn until_server_speaks(&self, early: &mut Option<TcpStream>) {
        if let (None, Ok(target)) = (&early, &self.nameless) {
            sleep(SILENCE).await;
            *early = self.dial_nameless(target, None).await.ok();
        }
        match early {
            Some(upstream) => drop(upstream.peek(&mut [0]).await),
            None => pending().await,
        }
    }

    async fn dial_nameless(
        &self,
        target: &Target,
        early: Option<TcpStream>,
    ) -> Result<TcpStream, Failure> {
        if let Some(upstream) = early {
            return Ok(upstream);
        }
        let protocol = Protocol::of_port(self.outbound.port());
        Ok(self.outbound.dial(target, protocol, None).await?.stream)
    }

    async fn dial_tls(
        &self,
        target: Result<Target, Failure>,
        guest: &mut GuestStream,
        early: Option<TcpStream>,
    ) -> Result<TcpStream, Failure> {
        let outcome = async { self.outbound.dial(&target?, Protocol::Tls, early).await }.await;
        if let Err(Failure::Denied(..)) = outcome {
            let _ = guest.write_all(&TLS_ALERT).await;
            let _ = guest.shutdown().await;
        }
        Ok(outcome?.stream)
    }
}
