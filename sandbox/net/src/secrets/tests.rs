//! Plays both the guest and the host of an intercepted connection, byte by byte.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use calve_protocol::secrets::{Authority, Binding, Value};
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio_rustls::{client, server};

use super::*;

const HOST: &str = "api.test";
const PLACEHOLDER: &str = "calve_secret_0123";
const VALUE: &str = "the-real-value";
const PIPE_LEN: usize = 16 << 10;

type Guest = client::TlsStream<DuplexStream>;
type Host = server::TlsStream<DuplexStream>;

fn authority(name: &str) -> Authority {
    Authority::derive(b"key", name)
}

fn replacement(host: &str, placeholder: &str, value: &str) -> Replacement {
    Replacement {
        binding: Binding { name: "KEY".into(), host: host.into(), port: 443 },
        placeholder: placeholder.into(),
        value: Value::new(value.into()),
    }
}

fn secrets() -> Secrets {
    let replacements = vec![
        replacement(HOST, PLACEHOLDER, VALUE),
        replacement(HOST, "calve_secret_long", &"x".repeat(16 << 10)),
        replacement("other.test", "calve_secret_4567", "another-hosts-value"),
    ];
    let confidential = Confidential { authority: authority("sandbox"), replacements };
    let roots = authority("public").certificate().unwrap();
    Secrets::read(SecretFds::new(&confidential, &roots).unwrap()).unwrap()
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), work).await.unwrap() })
}

/// Runs `play` on the two ends of a connection whose host has a certificate from `issuer` for `name`.
fn intercept_with(
    issuer: &str,
    name: &str,
    play: impl AsyncFnOnce(Guest, io::Result<Host>),
) -> io::Result<()> {
    let ((guest, mut guest_side), (host, host_side)) = (duplex(PIPE_LEN), duplex(PIPE_LEN));
    let trusted = authority("sandbox").certificate().unwrap();
    let connect = tls::connector(trusted.as_bytes())?.connect(HOST.try_into().unwrap(), guest);
    let accept = tls::acceptor(&authority(issuer), name)?.accept(host);
    let intercept = async {
        let mut start = vec![0; 20];
        guest_side.read_exact(&mut start).await?;
        secrets().intercept(HOST, 443, start, guest_side, host_side).await
    };
    let play = async {
        let (guest, host) = tokio::join!(connect, accept);
        play(guest.unwrap(), host).await;
    };
    block_on(async { tokio::join!(intercept, play).0 })
}

fn intercept(play: impl AsyncFnOnce(Guest, Host)) -> io::Result<()> {
    intercept_with("public", HOST, async |guest, host| play(guest, host.unwrap()).await)
}

async fn send(to: &mut (impl AsyncWrite + Unpin), text: &str) {
    to.write_all(text.as_bytes()).await.unwrap();
    to.flush().await.unwrap();
}

async fn expect(from: &mut (impl AsyncRead + Unpin), text: &str) {
    let mut bytes = vec![0; text.len()];
    from.read_exact(&mut bytes).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), text);
}

/// Sends `text`, and checks that it arrives unchanged.
async fn pass(from: &mut (impl AsyncWrite + Unpin), to: &mut (impl AsyncRead + Unpin), text: &str) {
    tokio::join!(send(from, text), expect(to, text));
}

/// All that is still to come, and whether it ended cleanly.
async fn rest(from: &mut (impl AsyncRead + Unpin)) -> (String, bool) {
    let mut bytes = Vec::new();
    let is_clean = from.read_to_end(&mut bytes).await.is_ok();
    (String::from_utf8_lossy(&bytes).into(), is_clean)
}

fn get(headers: &str) -> String {
    format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n{headers}\r\n")
}

#[test]
fn only_its_own_placeholders_in_headers_are_replaced_for_a_host_in_each_request() {
    let request = |secret: &str| {
        let basic = BASE64_STANDARD.encode(format!("git:{secret}"));
        format!(
            "POST /{PLACEHOLDER}?{PLACEHOLDER} HTTP/1.1\r\nHost: API.test.:443\r\n\
             X-API-Key: {secret}\r\ncookie: a={secret}; b={secret}\r\nAuthorization: Basic {basic}\r\n\
             Other: calve_secret_4567\r\nContent-Length: 17\r\n\r\n{PLACEHOLDER}"
        )
    };
    let response =
        |echo| format!("HTTP/1.1 200 Fine\r\nEcho: {echo}\r\nContent-Length: 2\r\n\r\nok");
    intercept(async |mut guest, mut host| {
        for _ in 0..3 {
            send(&mut guest, &request(PLACEHOLDER)).await;
            expect(&mut host, &request(VALUE)).await;
            send(&mut host, &response(VALUE)).await;
            expect(&mut guest, &response(PLACEHOLDER)).await;
        }
        host.shutdown().await.unwrap();
        assert_eq!(rest(&mut guest).await, (String::new(), true));
    })
    .unwrap();
}

#[test]
fn a_value_that_begins_with_another_is_hidden_whole() {
    let replacements =
        [replacement(HOST, "short", "client-1234"), replacement(HOST, "long", "client-1234:key")];
    let mut headers = hyper::HeaderMap::new();
    headers.insert("echo", "client-1234:key client-1234".parse().unwrap());
    Rules::new(HOST, 443, replacements.iter()).hide_secrets(&mut headers).unwrap();
    assert_eq!(headers["echo"], "long short");
}

#[test]
fn a_request_that_could_take_a_secret_elsewhere_never_reaches_the_host() {
    let key = format!("Key: {PLACEHOLDER}\r\n");
    for (request, status) in [
        (format!("GET / HTTP/1.1\r\nHost: other.test\r\n{key}\r\n"), 421),
        (format!("GET / HTTP/1.1\r\nHost: {HOST}:8443\r\n{key}\r\n"), 421),
        (format!("GET / HTTP/1.1\r\nHost: {HOST}@other.test\r\n{key}\r\n"), 421),
        (format!("GET https://other.test/ HTTP/1.1\r\nHost: {HOST}\r\n{key}\r\n"), 421),
        (format!("GET / HTTP/1.0\r\n{key}\r\n"), 421),
        (get(&format!("Host: other.test\r\n{key}")), 421),
        (format!("TRACE / HTTP/1.1\r\nHost: {HOST}\r\n{key}\r\n"), 405),
        (format!("CONNECT {HOST}:443 HTTP/1.1\r\nHost: {HOST}\r\n{key}\r\n"), 405),
        (get(&"Key: calve_secret_long\r\n".repeat(9)), 431),
        (get(&format!("Key: a\r\n {PLACEHOLDER}\r\n")), 400),
        (get(&format!("Content-Length: 1\r\nContent-Length: 2\r\n{key}")), 400),
    ] {
        let result = intercept(async |mut guest, mut host| {
            send(&mut guest, &request).await;
            let (response, _) = rest(&mut guest).await;
            assert!(response[8..].starts_with(&format!(" {status} ")), "{request}{response}");
            assert_eq!(rest(&mut host).await.0, "");
        });
        assert_eq!(result.is_err(), status != 400, "{request}");
    }
}

#[test]
fn a_host_that_cannot_prove_its_name_gets_nothing_and_the_guest_is_told_why() {
    for (issuer, name) in [("stranger", HOST), ("sandbox", HOST), ("public", "other.test")] {
        let result = intercept_with(issuer, name, async |mut guest, host| {
            assert!(host.is_err());
            send(&mut guest, &get(&format!("Key: {PLACEHOLDER}\r\n"))).await;
            let (response, _) = rest(&mut guest).await;
            assert!(response.starts_with("HTTP/1.1 502") && response.contains("certificate"));
        });
        assert!(result.is_err());
    }
}

#[test]
fn each_chunk_is_passed_on_before_the_next_is_sent_in_both_directions_at_once() {
    intercept(async |mut guest, mut host| {
        let chunked = "Transfer-Encoding: chunked\r\n\r\n";
        pass(&mut guest, &mut host, &format!("PUT / HTTP/1.1\r\nHost: {HOST}\r\n{chunked}")).await;
        pass(&mut host, &mut guest, &format!("HTTP/1.1 200 OK\r\n{chunked}")).await;
        for chunk in ["9\r\ndata: 1\n\n\r\n", "9\r\ndata: 2\n\n\r\n", "0\r\n\r\n"] {
            pass(&mut guest, &mut host, chunk).await;
            pass(&mut host, &mut guest, chunk).await;
        }
        pass(&mut guest, &mut host, &get("")).await;
    })
    .unwrap();
}

#[test]
fn a_side_that_does_not_read_holds_the_other_back_and_then_gets_every_byte() {
    const LEN: usize = 4 << 20;
    async fn check(from: &mut (impl AsyncWrite + Unpin), to: &mut (impl AsyncRead + Unpin)) {
        let (body, mut sent) = ("0123456789abcdef".repeat(LEN / 16), 0);
        // There is one thread and no real I/O, so a write that is still pending is blocked.
        let blocked = async || {
            for _ in 0..1000 {
                tokio::task::yield_now().await;
            }
        };
        while sent < LEN {
            tokio::select! {
                count = from.write(&body.as_bytes()[sent..]) => sent += count.unwrap(),
                () = blocked() => break,
            }
        }
        assert!(sent < 512 << 10, "{sent} bytes were buffered");
        tokio::join!(send(from, &body[sent..]), expect(to, &body));
    }
    intercept(async |mut guest, mut host| {
        let length = format!("Content-Length: {LEN}\r\n\r\n");
        pass(&mut guest, &mut host, &format!("PUT / HTTP/1.1\r\nHost: {HOST}\r\n{length}")).await;
        check(&mut guest, &mut host).await;
        pass(&mut host, &mut guest, &format!("HTTP/1.1 200 OK\r\n{length}")).await;
        check(&mut host, &mut guest).await;
    })
    .unwrap();
}

#[test]
fn after_an_upgrade_bytes_pass_untouched() {
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    intercept(async |mut guest, mut host| {
        send(&mut guest, &get(&format!("{upgrade}Key: {PLACEHOLDER}\r\n"))).await;
        expect(&mut host, &get(&format!("{upgrade}Key: {VALUE}\r\n"))).await;
        let response = format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\nfirst frame");
        pass(&mut host, &mut guest, &response).await;
        pass(&mut guest, &mut host, &get(&format!("Key: {PLACEHOLDER}\r\n"))).await;
        guest.shutdown().await.unwrap();
        assert_eq!(rest(&mut host).await, (String::new(), true));
        pass(&mut host, &mut guest, "last frame").await;
    })
    .unwrap();
}

#[test]
fn a_host_that_hangs_up_ends_a_body_cleanly_only_if_that_is_whole() {
    for (response, is_whole) in [
        ("HTTP/1.0 200 OK\r\n\r\nuntil the end", true),
        ("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 3\r\n\r\nall", true),
        ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart", false),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n", false),
        ("", false),
    ] {
        intercept(async |mut guest, mut host| {
            pass(&mut guest, &mut host, &get("")).await;
            send(&mut host, response).await;
            drop(host);
            let (received, is_clean) = rest(&mut guest).await;
            assert_eq!(is_clean, is_whole, "{response}");
            assert!(if is_whole { received == response } else { response.starts_with(&received) });
        })
        .unwrap();
    }
}

/// Whatever the guest sends, a value reaches the host only in a header of a request for that host.
#[test]
fn fuzz_secret_requests() {
    let basic = BASE64_STANDARD.encode(format!("git:{PLACEHOLDER}"));
    let samples = [
        get(&format!("Key: {PLACEHOLDER}\r\nAuthorization: basic  {basic}\r\n")).repeat(2),
        format!(
            "POST https://{HOST}/{PLACEHOLDER} HTTP/1.1\r\nHost: {HOST}\r\nKey: {PLACEHOLDER}\r\n\
             Transfer-Encoding: chunked\r\n\r\n11\r\n{PLACEHOLDER}\r\n0\r\nKey: {PLACEHOLDER}\r\n\r\n"
        ),
    ];
    let (replacements, mut delivered) = ([replacement(HOST, PLACEHOLDER, VALUE)], 0);
    calve_fuzz::check(&samples.map(String::into_bytes), 1000, |input| {
        if String::from_utf8_lossy(input).contains(VALUE) {
            return;
        }
        let ((mut guest, guest_side), (mut host, host_side)) = (duplex(1 << 20), duplex(1 << 20));
        let serve =
            forward::serve(guest_side, host_side, Rules::new(HOST, 443, replacements.iter()));
        let play = async {
            let _ = guest.write_all(input).await;
            for _ in 0..20 {
                tokio::task::yield_now().await;
            }
            drop(guest);
            host.shutdown().await.unwrap();
            let mut sent = Vec::new();
            host.read_to_end(&mut sent).await.unwrap();
            sent
        };
        let sent = block_on(async { tokio::join!(serve, play).1 });
        let mut headers = [httparse::EMPTY_HEADER; 300];
        let mut request = httparse::Request::new(&mut headers);
        let has_value = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(VALUE);
        let Ok(httparse::Status::Complete(len)) = request.parse(&sent) else {
            return assert!(!has_value(&sent));
        };
        let hosts = request.headers.iter().filter(|it| it.name.eq_ignore_ascii_case("host"));
        let hosts: Vec<_> = hosts.map(|it| it.value.to_ascii_lowercase()).collect();
        let allowed =
            ["", ".", ":443", ".:443"].map(|end| vec![format!("{HOST}{end}").into_bytes()]);
        assert!(allowed.contains(&hosts), "{hosts:?}");
        assert!(!has_value(request.path.unwrap().as_bytes()) && !has_value(&sent[len..]));
        delivered += u32::from(has_value(&sent));
    });
    assert!(delivered > 0);
}
