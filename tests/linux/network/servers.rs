//! The mock servers of the test internet. Each notes what reaches it.
//!
//! | Port | Server |
//! |---|---|
//! | 80, 8080; with TLS 443, 8443 | Answers with its address and the request's head. `/to/URL` redirects, and an upgrade echoes |
//! | 22, 5432 | Greets first, and then echoes |
//! | 6379 | Echoes |
//! | UDP 123, 443 | Echoes |
//! | 53 | DNS. `big.test` has more text than fits a datagram |

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use calve_tests::prelude::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use simple_dns::rdata::{RData, TXT};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

pub(super) struct Servers {
    /// The certificate, as PEM, that has signed the one for all the names.
    pub(super) authority: String,
    tls: Arc<ServerConfig>,
    names: Vec<(&'static str, IpAddr)>,
    pages: Mutex<HashMap<String, Vec<u8>>>,
    seen: Mutex<Vec<String>>,
}

impl Servers {
    #[allow(deprecated, reason = "ring is the only provider that is built")]
    pub(super) fn new(names: &[(&'static str, &str)]) -> Result<Arc<Self>> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "The test internet");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let subjects = names.iter().map(|(name, _)| name.replace(".wild", "*.wild"));
        let subjects = subjects.chain(["hidden.test", "listed.test"].map(String::from));
        let key = KeyPair::generate()?;
        let leaf = CertificateParams::new(Vec::from_iter(subjects))?.signed_by(&key, &issuer)?;
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let tls =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(vec![leaf.der().clone()], key)?;
        let names = names.iter().map(|(name, address)| Ok((*name, address.parse()?)));
        Ok(Arc::new(Self {
            authority: format!(
                "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                BASE64_STANDARD.encode(issuer.der())
            ),
            tls: tls.into(),
            names: names.collect::<Result<_>>()?,
            pages: Mutex::default(),
            seen: Mutex::default(),
        }))
    }

    pub(super) fn take_seen(&self) -> Vec<String> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }

    pub(super) fn publish(&self, path: &str, body: Vec<u8>) {
        self.pages.lock().unwrap().insert(path.into(), body);
    }

    fn note(&self, entry: String) {
        self.seen.lock().unwrap().push(entry);
    }

    fn address_of(&self, name: &str) -> Option<IpAddr> {
        let matches =
            |known: &str| name == known || known.starts_with('.') && name.ends_with(known);
        self.names.iter().find(|(known, _)| matches(known)).map(|(_, address)| *address)
    }

    /// Starts them all, in the calling thread's namespace.
    pub(super) fn serve_world(self: &Arc<Self>) -> Result<()> {
        let listen = |port: u16| TcpListener::bind(("::", port));
        for port in [80, 8080] {
            self.accept(listen(port)?, |servers, stream, own| servers.serve_http(stream, own));
        }
        for port in [443, 8443] {
            self.accept(listen(port)?, |servers, stream, own| {
                let connection = ServerConnection::new(servers.tls.clone())?;
                servers.serve_http(StreamOwned::new(connection, stream), own)
            });
        }
        for port in [22, 5432] {
            self.serve_greeting(listen(port)?);
        }
        self.accept(listen(6379)?, |_, stream, _| {
            Ok(io::copy(&mut &stream, &mut &stream).map(drop)?)
        });
        // A reply must come from the address that was asked, so each has its own sockets.
        let mut addresses: Vec<_> = self.names.iter().map(|(_, address)| *address).collect();
        addresses.dedup();
        for address in addresses {
            for port in [123, 443] {
                self.answer(UdpSocket::bind((address, port))?, |servers, datagram, own| {
                    servers.note(format!("{own} datagram"));
                    Ok(datagram.into())
                });
            }
        }
        self.serve_dns(self.address_of("dns.test").context("no DNS server")?)
    }

    pub(super) fn serve_greeting(self: &Arc<Self>, listener: TcpListener) {
        self.accept(listener, |_, mut stream, own| {
            stream.write_all(format!("hello from {}\n", own.ip()).as_bytes())?;
            Ok(io::copy(&mut &stream, &mut &stream).map(drop)?)
        });
    }

    fn accept(
        self: &Arc<Self>,
        listener: TcpListener,
        serve: impl Fn(&Self, TcpStream, SocketAddr) -> Result<()> + Copy + Send + 'static,
    ) {
        let servers = self.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Ok(own) = stream.local_addr() else { continue };
                let (servers, own) =
                    (servers.clone(), (own.ip().to_canonical(), own.port()).into());
                servers.note(format!("{own} connection"));
                thread::spawn(move || serve(&servers, stream, own));
            }
        });
    }

    fn answer(
        self: &Arc<Self>,
        socket: UdpSocket,
        reply: fn(&Self, &[u8], SocketAddr) -> Result<Vec<u8>>,
    ) {
        let servers = self.clone();
        thread::spawn(move || -> Result<()> {
            let mut buffer = [0; 2048];
            loop {
                let (len, client) = socket.recv_from(&mut buffer)?;
                socket.send_to(&reply(&servers, &buffer[..len], socket.local_addr()?)?, client)?;
            }
        });
    }

    fn serve_http(&self, stream: impl Read + Write, own: SocketAddr) -> Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let head = read_head(&mut stream)?;
            self.note(format!("{own} {head}"));
            if header(&head, "upgrade").is_some() {
                let reply = "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
                stream.get_mut().write_all(reply.as_bytes())?;
                let mut line = String::new();
                stream.read_line(&mut line)?;
                return Ok(stream.get_mut().write_all(line.as_bytes())?);
            }
            let mut content = vec![0; header(&head, "content-length").unwrap_or("0").parse()?];
            stream.read_exact(&mut content)?;
            let path = head.split(' ').nth(1).context("no path")?;
            let status = match path.strip_prefix("/to/") {
                Some(url) => format!("302 Found\r\nLocation: {url}"),
                None => "200 OK".into(),
            };
            let page = self.pages.lock().unwrap().get(path).cloned();
            let body = page.unwrap_or([format!("{}\n{head}", own.ip()).into(), content].concat());
            let fields = format!("Content-Type: text/html\r\nContent-Length: {}", body.len());
            let reply = [format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n").into(), body].concat();
            stream.get_mut().write_all(&reply)?;
            stream.get_mut().flush()?;
        }
    }

    pub(super) fn serve_dns(self: &Arc<Self>, address: IpAddr) -> Result<()> {
        self.answer(UdpSocket::bind((address, 53))?, |servers, query, _| {
            servers.resolve(query, 512)
        });
        self.accept(TcpListener::bind((address, 53))?, |servers, mut stream, _| {
            let mut len = [0; 2];
            stream.read_exact(&mut len)?;
            let mut query = vec![0; u16::from_be_bytes(len).into()];
            stream.read_exact(&mut query)?;
            let reply = servers.resolve(&query, usize::MAX)?;
            Ok(stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat())?)
        });
        Ok(())
    }

    fn resolve(&self, query: &[u8], max_len: usize) -> Result<Vec<u8>> {
        let mut reply = Packet::parse(query)?.into_reply();
        let question = reply.questions.first().context("no question")?.clone();
        let name = question.qname.to_string();
        self.note(format!("dns {name}"));
        let text = "big".repeat(80);
        let records = match (self.address_of(&name), question.qtype) {
            (Some(IpAddr::V4(address)), QTYPE::TYPE(TYPE::A)) => vec![RData::A(address.into())],
            (Some(IpAddr::V6(address)), QTYPE::TYPE(TYPE::AAAA)) => {
                vec![RData::AAAA(address.into())]
            }
            (Some(_), _) => Vec::new(),
            _ if name == "big.test" => vec![RData::TXT(TXT::new().with_string(&text)?); 4],
            _ => {
                *reply.rcode_mut() = RCODE::NameError;
                Vec::new()
            }
        };
        let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, 300, data);
        reply.answers = records.into_iter().map(record).collect();
        if reply.build_bytes_vec()?.len() > max_len {
            reply.answers.clear();
            reply.set_flags(PacketFlag::TRUNCATION);
        }
        Ok(reply.build_bytes_vec()?)
    }

    pub(super) fn serve_proxy(
        self: &Arc<Self>,
        authorization: &'static str,
        (hidden_name, hidden_address): (&'static str, IpAddr),
    ) -> Result<()> {
        self.accept(TcpListener::bind(("::", 3128))?, move |servers, client, own| {
            let mut from_client = BufReader::new(&client);
            let head = read_head(&mut from_client)?;
            servers.note(format!("{own} {head}"));
            if header(&head, "proxy-authorization") != Some(authorization) {
                return Ok((&client).write_all(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")?);
            }
            let target = head.split(' ').nth(1).context("no target")?;
            let url = target.strip_prefix("http://").and_then(|rest| rest.split_once('/'));
            let authority = url.map_or(target, |(authority, _)| authority);
            let (name, port) = authority.split_once(':').unwrap_or((authority, "80"));
            let known =
                servers.address_of(name).or((name == hidden_name).then_some(hidden_address));
            let server =
                TcpStream::connect((known.map_or_else(|| name.parse(), Ok)?, port.parse()?))?;
            match url {
                Some((_, path)) => write!(&server, "GET /{path} HTTP/1.1\r\nHost: {name}\r\n\r\n")?,
                None => (&client).write_all(b"HTTP/1.1 200 OK\r\n\r\n")?,
            }
            thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &server, &mut &client));
                let _ = io::copy(&mut from_client, &mut &server);
                Ok(server.shutdown(Shutdown::Write)?)
            })
        });
        Ok(())
    }
}

fn read_head(stream: &mut impl BufRead) -> Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        anyhow::ensure!(stream.read_line(&mut head)? > 0, "the client has gone");
    }
    Ok(head)
}

fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = head.lines().filter_map(|line| line.split_once(": "));
    fields.find(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}
