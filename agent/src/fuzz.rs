//! Fuzzes each end of the protocol with any bytes from the other.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use calve_wire::relay::{Relay, Side};
use calve_wire::{Fields, Frame, HEADER_BYTES, Truncated, kind, request};

use crate::{Agent, Error, Event, Exec, Identity, Network, RandomState, Result, Timeout};

const COPY_LIMIT: u64 = 100;
const TIMEOUT: Timeout = Timeout { after: Duration::from_secs(3), grace: Duration::from_millis(5) };
/// A socket holds this much, so the guest needs no thread.
const MAX_INPUT_BYTES: usize = 100 << 10;

/// An input is an operation's number, and the guest's answer to it. With the top bit set in the
/// number, it is that request's fields.
#[test]
fn fuzz_agent() {
    let top = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let path = |name| top.path().join(name);
    ["in", "outside"].into_iter().for_each(|name| fs::create_dir(path(name)).unwrap());
    fs::write(path("outside/secret"), "kept").unwrap();
    let outside = || {
        let stats = ["", "outside", "outside/secret"].map(|name| path(name).metadata().unwrap());
        stats.map(|stat| (stat.ctime(), stat.ctime_nsec(), stat.size(), stat.mode()))
    };
    let before = outside();

    calve_fuzz::check(&samples(), 5000, |input| {
        let [operation, bytes @ ..] = &input[..input.len().min(MAX_INPUT_BYTES)] else { return };
        let result = match (operation & 0x7f, operation & 0x80 != 0) {
            (operation, true) => return parse_request(operation, bytes),
            (kind::EXEC | kind::ATTACH, _) => follow_process(*operation, bytes),
            // If the client had a bug, an absolute path would lead beyond this test's files.
            (kind::COPY_OUT, _) if bytes.windows(2).any(|pair| pair == b"\0/") => return,
            (kind::COPY_OUT, _) => {
                symlink("../outside", path("in/old")).unwrap();
                let result = answering(bytes).copy_out("/.".as_ref(), &path("in"), COPY_LIMIT);
                let written = check_and_empty(&path("in"));
                assert!(written <= COPY_LIMIT + "../outside".len() as u64, "{written} bytes");
                assert_eq!(outside(), before);
                result.map(|warnings| assert!(!warnings.concat().contains(char::is_control)))
            }
            (kind::COPY_IN, _) => {
                answering(bytes).copy_in(&path("outside"), "/".as_ref(), None).map(drop)
            }
            (kind::IDENTIFY, _) => {
                answering(bytes).identify_with(&identity(), RandomState::Fresh, None).map(drop)
            }
            (kind::FREEZE, _) => answering(bytes).freeze_for_snapshot(None).map(drop),
            (kind::PROCESSES, _) => answering(bytes).processes().map(drop),
            (kind::FOLLOW, _) => answering(bytes).detached(1).output_so_far(0).map(drop),
            (kind::USAGE, _) => answering(bytes).usage(None).map(drop),
            (kind::LIST | kind::WATCH, _) => check_paths(*operation, bytes),
            (kind::RELAY, _) => return check_relay(bytes),
            _ => answering(bytes).wait_until_ready(None),
        };
        if let Err(error) = result {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            assert!(error.to_string().len() < 8 << 10 && !matches!(error, Error::TimedOut));
        }
    });
}

/// A guest that sends these bytes on each connection, and no more.
fn answering(bytes: &[u8]) -> Agent {
    let (bytes, servers) = (bytes.to_vec(), Mutex::new(Vec::new()));
    Agent::new(move || {
        let (client, mut server) = UnixStream::pair()?;
        server.write_all(&bytes).and_then(|()| server.shutdown(Shutdown::Write))?;
        servers.lock().unwrap().push(server);
        Ok(client)
    })
}

fn follow_process(operation: u8, bytes: &[u8]) -> Result<()> {
    let process = match operation {
        kind::EXEC => Some(answering(bytes).exec(&exec(), None)?),
        _ => answering(bytes).attach(None)?,
    };
    let (Some(mut process), mut left) = (process, bytes.len()) else { return Ok(()) };
    loop {
        match process.next(None)? {
            Event::Stdout(data) | Event::Stderr(data) => {
                assert!(!data.is_empty() && data.len() < left);
                left -= data.len();
            }
            Event::Exit(status) => {
                use std::os::unix::process::ExitStatusExt;
                let status = std::process::ExitStatus::from_raw(status);
                assert!(status.code().is_some() || status.signal().is_some_and(|it| it <= 64));
                return Ok(());
            }
        }
    }
}

/// Whatever the guest says, a path stays below the directory that was asked about.
fn check_paths(operation: u8, bytes: &[u8]) -> Result<()> {
    let files = answering(bytes).files(None, false);
    let check = |path: &Path| {
        assert!(path.components().all(|it| matches!(it, std::path::Component::Normal(_))));
    };
    if operation == kind::LIST {
        return files.list("/".as_ref(), 9).map(|all| all.iter().for_each(|it| check(&it.path)));
    }
    let mut watcher = files.watch("/".as_ref(), true)?;
    while let Some(change) = watcher.next(None)? {
        check(&change.path);
    }
    Ok(())
}

/// Whatever the guest says, the relay comes to an end, and gives no client more than was sent.
fn check_relay(bytes: &[u8]) {
    let (link, mut guest) = UnixStream::pair().unwrap();
    let mut relay = Relay::new(link.into(), Side::Host).unwrap();
    let clients = [false, true].map(|reports_outcome| {
        let (client, socket) = UnixStream::pair().unwrap();
        relay.open(socket.into(), 80, reports_outcome);
        client
    });
    guest.write_all(bytes).and_then(|()| guest.shutdown(Shutdown::Write)).unwrap();
    while relay.advance(None).is_ok() {}
    drop(relay);
    let mut received = Vec::new();
    for mut client in clients {
        client.read_to_end(&mut received).unwrap();
    }
    assert!(received.len() <= bytes.len());
}

/// Returns the bytes that its files and links had.
fn check_and_empty(directory: &Path) -> u64 {
    fs::set_permissions(directory, Permissions::from_mode(0o700)).unwrap();
    let remove = |entry: std::io::Result<fs::DirEntry>| {
        let path = entry.unwrap().path();
        let stat = path.symlink_metadata().unwrap();
        assert_eq!(stat.mode() & 0o6000, 0, "{path:?}");
        if !stat.is_dir() {
            return fs::remove_file(path).map(|()| stat.size()).unwrap();
        }
        // It is reached through an fd, because a deep tree's paths would be too long.
        let opened = fs::set_permissions(&path, Permissions::from_mode(0o700));
        let handle = opened.and_then(|()| fs::File::open(&path)).unwrap();
        let short = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
        (check_and_empty(short.as_ref()), fs::remove_dir(path).unwrap()).0
    };
    fs::read_dir(directory).unwrap().map(remove).sum()
}

/// What a later host adds to a request changes nothing.
fn parse_request(operation: u8, bytes: &[u8]) {
    fn agree<T: PartialEq + std::fmt::Debug>([own, later]: [std::result::Result<T, Truncated>; 2]) {
        own.into_iter().for_each(|own| assert_eq!(Some(&own), later.as_ref().ok()));
    }
    let longer = [bytes, b"\x01later"].concat();
    let both = [Fields(bytes), Fields(&longer)];
    match operation {
        kind::IDENTIFY => agree(both.map(request::Identity::parse)),
        _ => agree(both.map(request::Command::parse)),
    }
}

fn exec() -> Exec {
    Exec {
        argv: vec!["ls".into(), "".into()],
        env: vec![("A".into(), "=".into())],
        workdir: Some("/srv".into()),
        user: Some("www:1".into()),
        terminal: Some((24, 80)),
        is_main: true,
        starts_detached: false,
        timeout: Some(TIMEOUT),
        stop_signal: Some(3),
        has_no_input: true,
    }
}

fn identity() -> Identity {
    let [address, gateway] = [2, 1].map(|last| [10, 0, 0, last].into());
    let ipv6 = Some(crate::Ipv6Network {
        address: [2; 16].into(),
        prefix_len: 64,
        gateway: [1; 16].into(),
    });
    let network =
        Network { mac: [6; 6], address, prefix_len: 30, gateway, nameservers: vec![gateway], ipv6 };
    Identity {
        hostname: "w".into(),
        network: Some(network),
        message: b"{}".into(),
        search_list: "a b".into(),
    }
}

fn fields_of(request: Result<Frame>) -> Vec<u8> {
    request.unwrap().finish().split_off(HEADER_BYTES + size_of::<u32>())
}

fn samples() -> Vec<Vec<u8>> {
    let number = |kind, value| Frame::new(kind).u32(value).finish();
    let data = |kind, bytes: &[u8]| Frame::new(kind).array(bytes).finish();
    let failure = |kind| Frame::new(kind).u32(2).bytes(b"cannot \x1b[ \xff:").finish();
    let entry = |kind, name: &str| Frame::new(kind).bytes(name.as_bytes()).u32(0o6755).finish();
    let end = || data(kind::END, b"");
    let file = |name| [entry(kind::FILE, name), data(kind::DATA, &[7; 30]), end()].concat();
    let directory =
        |name, inside: &[Vec<u8>]| [entry(kind::DIRECTORY, name), inside.concat(), end()].concat();
    let link = |name: &str, to: &str| {
        Frame::new(kind::SYMLINK).bytes(name.as_bytes()).bytes(to.as_bytes()).finish()
    };
    let output = [data(kind::STDOUT, b"out"), data(kind::STDERR, b"err")].concat();
    let trees = [
        vec![file("a"), directory("b", &[file("a"), link("c", "a")]), file("a"), file("d")],
        vec![link("a", "../outside/secret"), file("a")],
        vec![link("a", "../outside"), directory("a", &[file("secret")])],
        vec![file("old"), directory("..", &[file("secret")])],
        vec![directory("old", &[file("secret")])],
        vec![file("../outside/secret")],
        vec![entry(kind::FILE, "a"), data(kind::HOLE, &60_u64.to_le_bytes()), end()],
        vec![Frame::new(kind::LEFT_OUT).bytes(b"\x1b[").array(&[1]).finish()],
        vec![entry(kind::FILE, "a"), failure(kind::FAILED)],
    ];
    let frozen = Frame::new(kind::DONE).u32(2).u32(1).bytes(b"warning");
    let described = Frame::new(kind::PROCESS).array(&[1; 24]).bytes(&[9, 0, 0, 0, 1]).flag(true);
    let described = described.bytes(b"t").bytes(b"u").bytes(b"/").u32(1).bytes(b"ls").u32(1);
    let link = Frame::new(kind::METADATA).bytes(b"a/b").u32(0o120_777).array(&[0; 16]);
    let link = link.bytes(b"root").bytes(b"").u64(1).u32(2).bytes(b"c").bytes(b"/c").u32(0);
    let change = Frame::new(kind::CHANGE).u8(1).flag(false).bytes(b"a/.b").finish();
    let done = || number(kind::DONE, 2);
    let answers = [
        (kind::PROCESSES, vec![described.bytes(b"A=1").flag(false).finish(), done()]),
        (kind::FOLLOW, vec![number(kind::STARTED, 1), output.clone(), end()]),
        (kind::USAGE, vec![Frame::new(kind::DONE).u32(2).array(&[1; 65]).finish()]),
        (kind::LIST, vec![link.finish(), done()]),
        (kind::WATCH, vec![done(), change, done()]),
        (kind::EXEC, vec![number(kind::STARTED, 1), output.clone(), number(kind::EXIT, 1 << 8)]),
        (kind::EXEC, vec![failure(kind::CANNOT_EXEC)]),
        (kind::ATTACH, vec![number(kind::STARTED, 1), output, number(kind::EXIT, 9)]),
        (kind::AWAIT_READY, vec![failure(kind::FAILED)]),
        (kind::IDENTIFY, vec![number(kind::DONE, 1)]),
        (kind::FREEZE, vec![frozen.u32(1).array(&7_u64.to_le_bytes()).u32(2).finish()]),
        (kind::COPY_IN, vec![number(kind::DONE, 2)]),
    ];
    let copies = trees.map(|tree| (kind::COPY_OUT, vec![directory("", &tree)]));
    let answer = |(operation, frames): (u8, Vec<Vec<u8>>)| {
        [&[operation][..], b"OK 1\n", &frames.concat()].concat()
    };
    let requests = [
        (kind::EXEC, exec().encode()),
        (kind::IDENTIFY, identity().encode(kind::IDENTIFY, RandomState::Kept)),
    ];
    let requests = requests.map(|(kind, frame)| [vec![kind | 0x80], fields_of(frame)].concat());
    let of_stream = |kind, id, number| Frame::new(kind).u32(id).u32(number).finish();
    let relayed = [
        vec![kind::RELAY],
        number(kind::OPENED, 2),
        of_stream(kind::DATA, 2, 7),
        of_stream(kind::CREDIT, 1, 9),
        number(kind::END, 2),
        of_stream(kind::RESET, 1, 111),
    ];
    let answers = answers.into_iter().chain(copies).map(answer);
    answers.chain(requests).chain([relayed.concat()]).collect()
}

#[test]
fn the_agent_reads_what_the_host_writes() {
    let fields = fields_of(exec().encode());
    let expected = request::Command {
        arguments: vec![b"ls", b""],
        environment: vec![b"A=="],
        workdir: b"/srv",
        user: b"www:1",
        is_main: true,
        starts_detached: false,
        terminal_size: Some(request::TerminalSize { rows: 24, columns: 80 }),
        timeout: Some(TIMEOUT),
        stop_signal: Some(3),
        has_no_input: true,
    };
    assert_eq!(request::Command::parse(Fields(&fields)).ok(), Some(expected));

    let fields = fields_of(identity().encode(kind::IDENTIFY, RandomState::Kept));
    // As the agents in snapshots of version 1 expect it, after the time and the random bytes.
    let tail = b"\x01\0\0\0w\x01\x06\x06\x06\x06\x06\x06\n\0\0\x02\x1e\n\0\0\x01\x04\0\0\0\n\0\0\x01\x02\0\0\0{}";
    let ipv6 = [&[1][..], &[2; 16], &[64], &[1; 16]].concat();
    assert_eq!(fields[60..], [&tail[..], b"\x01", &ipv6, b"\x03\0\0\0a b"].concat());
    let read = request::Identity::parse(Fields(&fields)).unwrap();
    let network = identity().network;
    assert_eq!((read.hostname, read.network, read.message), (&b"w"[..], network, &b"{}"[..]));
    assert!(read.keeps_random_state && read.search_list == b"a b");
}
