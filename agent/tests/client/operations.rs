//! Requests, replies and processes.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use calve_agent::RandomState::Fresh;
use calve_agent::{Agent, Error, Event, Exec, INIT, Identity};

use crate::script::*;

const MAX_MESSAGE_BYTES: usize = 1 << 20;

fn identity(hostname: &str, message_bytes: usize) -> Identity {
    Identity { hostname: hostname.into(), message: vec![7; message_bytes], ..Identity::default() }
}

#[test]
fn the_init_is_small_and_needs_no_dynamic_linker() {
    const PT_INTERP: [u8; 4] = 3_u32.to_le_bytes();
    assert!(INIT.starts_with(b"\x7fELF") && INIT.len() < 1536 << 10, "{} bytes", INIT.len());
    let start = u64::from_le_bytes(INIT[32..40].try_into().unwrap()) as usize;
    let count = u16::from_le_bytes([INIT[56], INIT[57]]).into();
    let mut program_headers = INIT[start..].chunks(56).take(count);
    assert!(count > 0 && program_headers.all(|header| header[..4] != PT_INTERP));
}

/// `IDENTIFY` fails with `errno` in an agent of this version. Returns the requests that it gets.
fn requests_after_identify_fails(version: u32, errno: u32) -> Vec<u8> {
    let (record, requests) = mpsc::channel();
    let agent = agent(move |operation, _, mut stream| {
        record.send(operation).unwrap();
        stream.write_all(&match operation {
            1 => failure(FAILED, errno, b"no"),
            5 => [number(STARTED, 1), number(EXIT, 0)].concat(),
            _ => number(DONE, version),
        })?;
        io::copy(&mut stream, &mut io::sink()).map(drop)
    });
    let result = agent.identify_with(&identity("a", 0), Fresh, generous_deadline());
    assert!(matches!(result, Err(Error::Guest { .. })), "{result:?}");
    requests.try_iter().collect()
}

#[test]
fn only_an_agent_of_version_1_that_cannot_write_is_thawed_for_a_repair() {
    const ENODEV: u32 = 19;
    const EROFS: u32 = 30;
    // IDENTIFY, SIGNAL, COPY_IN, THAW, EXEC, FREEZE and IDENTIFY.
    assert_eq!(requests_after_identify_fails(1, EROFS), [1, 8, 10, 3, 5, 2, 1]);
    assert_eq!(requests_after_identify_fails(2, EROFS), [1, 8]);
    assert_eq!(requests_after_identify_fails(1, ENODEV), [1]);
}

#[test]
fn a_refusal_differs_from_a_lost_connection() {
    let refused = vmm(|_| Ok(())).identify_with(
        &identity("a", MAX_MESSAGE_BYTES),
        Fresh,
        generous_deadline(),
    );
    assert!(matches!(refused, Err(Error::NotListening)), "{refused:?}");
    assert!(matches!(replying(&[]).thaw(generous_deadline()), Err(Error::Disconnected)));
}

#[test]
fn silence_and_an_unread_request_time_out() {
    let silent = agent(|_, _, mut stream| io::copy(&mut stream, &mut io::sink()).map(drop));
    assert!(matches!(silent.freeze_for_snapshot(within(20)), Err(Error::TimedOut)));
    let (keep, _kept) = mpsc::channel();
    let never_reads = vmm(move |stream| keep.send(stream).map_err(io::Error::other));
    let result = never_reads.identify_with(&identity("a", MAX_MESSAGE_BYTES), Fresh, within(20));
    assert!(matches!(result, Err(Error::TimedOut)));
}

#[test]
fn an_endless_greeting_is_refused() {
    let agent = vmm(|mut stream| io::copy(&mut io::repeat(b'O'), &mut stream).map(drop));
    assert!(matches!(agent.thaw(None), Err(Error::Protocol(_))));
}

#[test]
fn each_identity_has_its_own_entropy_and_machine_id() {
    let (record, requests) = mpsc::channel();
    let agent = agent(move |_, fields, mut stream| {
        record.send(fields.to_vec()).unwrap();
        stream.write_all(&frame(DONE, b"\x09\0\0\0\0\0\0\0 and a later version's field"))
    });
    let [one, other] = [(); 2].map(|()| {
        assert_eq!(
            agent.identify_with(&identity("w1", 2), Fresh, generous_deadline()).unwrap().version,
            9
        );
        requests.recv().unwrap()
    });
    assert!(one[12..44] != other[12..44] && one[44..60] != other[44..60]);
    assert_eq!(one[60..], [string(b"w1"), vec![0], string(&[7, 7]), vec![0]].concat());
}

#[test]
fn what_the_guest_could_not_use_is_refused_on_the_host() {
    let agent = replying(&[number(DONE, 1)]);
    for bad in [identity("", 0), identity("a\nb", 0), identity("a", MAX_MESSAGE_BYTES + 1)] {
        assert!(matches!(
            agent.identify_with(&bad, Fresh, generous_deadline()),
            Err(Error::Invalid(_))
        ));
    }
    let exec = |argument: &str, name: &str| Exec {
        argv: vec![argument.into()],
        env: vec![(name.into(), "".into())],
        ..Exec::default()
    };
    for bad in
        [Exec::default(), exec("a\0", "A"), exec("a", "A="), exec(&"a".repeat(17 << 20), "A")]
    {
        assert!(matches!(agent.exec(&bad, generous_deadline()), Err(Error::Invalid(_))));
    }
}

#[test]
fn an_oversized_frame_is_refused_before_it_arrives() {
    let result = replying(&[vec![DONE, 1, 0, 1]]).thaw(generous_deadline());
    assert!(matches!(result, Err(Error::Protocol(_))));
}

#[test]
fn the_guests_text_is_escaped_and_cut() {
    let text = "\x1b[2J\n\u{202e}é".bytes().chain([0xff]).chain([b'x'; 60_000]).collect::<Vec<_>>();
    let message =
        replying(&[failure(FAILED, 5, &text)]).thaw(generous_deadline()).unwrap_err().to_string();
    assert!(message.starts_with(r"\u{1b}[2J\n\u{202e}é\xffx") && message.len() < 2000, "{message}");

    let missing = start(&replying(&[failure(CANNOT_EXEC, 2, b"cannot run a:")])).unwrap_err();
    assert!(matches!(missing, Error::CannotExec { errno: 2, .. }));
    assert!(missing.to_string().starts_with("cannot run a: No such file"));
}

#[test]
fn a_timeout_within_a_frame_loses_nothing() {
    let (go_on, permission) = mpsc::channel::<()>();
    let permission = Mutex::new(permission);
    let agent = agent(move |_, _, mut stream| {
        let rest = [frame(STDOUT, b"\0\xff"), frame(STDERR, b"e"), number(EXIT, 0x8b)].concat();
        stream.write_all(&[&number(STARTED, 1), &rest[..5]].concat())?;
        let _ = permission.lock().unwrap().recv();
        stream.write_all(&rest[5..])
    });
    let mut process = start(&agent).unwrap();
    assert!(matches!(process.next(within(20)), Err(Error::TimedOut)));
    drop(go_on);
    let expected = [
        Event::Stdout(vec![0, 255]),
        Event::Stderr(vec![b'e']),
        Event::Exit(0x8b),
        Event::Exit(0x8b),
    ];
    assert_eq!([(); 4].map(|()| process.next(generous_deadline()).unwrap()), expected);
}

#[test]
fn endless_output_does_not_outlast_the_deadline() {
    let agent = repeating(&[number(STARTED, 1)], frame(STDOUT, &[0; 1000]));
    let (mut process, deadline) = (start(&agent).unwrap(), within(30));
    let end = std::iter::repeat_with(|| process.next(deadline)).find_map(Result::err);
    assert!(matches!(end, Some(Error::TimedOut)));
}

#[test]
fn empty_output_and_impossible_statuses_are_refused() {
    for bad in [frame(STDOUT, b""), number(EXIT, 0x137f), number(EXIT, 1 << 16), frame(EXIT, b"")] {
        let mut process = start(&replying(&[number(STARTED, 1), bad])).unwrap();
        assert!(matches!(process.next(generous_deadline()), Err(Error::Protocol(_))));
    }
}

/// Reports each connection once it has ended: its operation, its fields and all that followed.
fn recorder() -> (Agent, mpsc::Receiver<(u8, Vec<u8>)>) {
    let (record, records) = mpsc::channel();
    let agent = agent(move |operation, fields, mut stream| {
        let is_exec = operation == 5;
        stream.write_all(&if is_exec { number(STARTED, 42) } else { number(DONE, 1) })?;
        let mut received = if is_exec { Vec::new() } else { fields.to_vec() };
        stream.read_to_end(&mut received)?;
        record.send((operation, received)).map_err(io::Error::other)
    });
    (agent, records)
}

#[test]
fn input_and_signals_have_connections_of_their_own() {
    let (agent, records) = recorder();
    let process = start(&agent).unwrap();
    let mut input = process.input(None).unwrap();
    assert!(process.input(None).is_err());
    input.write_all(b"data").unwrap();
    process.control().signal(15).unwrap();
    assert_eq!(records.recv().unwrap(), (8, vec![42, 0, 0, 0, 15, 0, 0, 0]));

    // Both connections end with the process, though the input lives on.
    drop(process);
    let mut ended = [(); 2].map(|()| records.recv().unwrap());
    ended.sort();
    assert_eq!(ended, [(5, vec![]), (7, b"\x2a\0\0\0data".to_vec())]);
    assert_eq!(input.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn unused_input_costs_no_connection() {
    let (agent, records) = recorder();
    drop(start(&agent).unwrap().input(None));
    assert_eq!(records.recv().unwrap(), (5, frame(NO_INPUT, b"")));
}

#[test]
fn input_that_is_never_read_does_not_outlast_the_deadline() {
    let (keep, _kept) = mpsc::channel();
    let never_reads = agent(move |operation, _, mut stream| {
        stream.write_all(&number(if operation == 5 { STARTED } else { DONE }, 1))?;
        keep.send(stream).map_err(io::Error::other)
    });
    let process = start(&never_reads).unwrap();
    let flood = io::copy(&mut io::repeat(0), &mut process.input(within(50)).unwrap());
    assert_eq!(flood.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn ending_the_input_does_not_wait_for_a_full_connection() {
    let (client, mut server) = UnixStream::pair().unwrap();
    server.write_all(&[&b"OK 1\n"[..], &number(STARTED, 1)].concat()).unwrap();
    let shared = client.try_clone().unwrap();
    let process = start(&Agent::new(move || shared.try_clone())).unwrap();
    while rustix::net::send(&client, &[0; 4096], rustix::net::SendFlags::DONTWAIT).is_ok() {}
    let (report, dropped) = mpsc::channel();
    std::thread::spawn(move || report.send(process.input(None).map(drop)));
    dropped.recv_timeout(Duration::from_secs(30)).unwrap().unwrap();
}

/// Snapshots hold agents that read exactly these bytes.
#[test]
fn requests_keep_the_form_of_version_1() {
    let (record, requests) = mpsc::channel();
    let agent = agent(move |operation, fields, mut stream| {
        record.send([&[operation], fields].concat()).unwrap();
        stream.write_all(&number(if operation == 5 { STARTED } else { DONE }, 9))
    });
    let exec = Exec {
        argv: vec!["a".into()],
        env: vec![("B".into(), "c".into())],
        workdir: Some("d".into()),
        user: Some("e".into()),
        terminal: Some((2, 3)),
        is_main: true,
        starts_detached: false,
        timeout: None,
        stop_signal: None,
        has_no_input: false,
    };
    agent.exec(&exec, None).unwrap().control().resize(2, 3).unwrap();
    let read_only = calve_agent::MountOptions { is_read_only: true, ..Default::default() };
    agent.mount("a", "b".as_ref(), read_only, None).unwrap();
    agent.freeze_for_snapshot(None).unwrap();
    for call in [Agent::thaw, Agent::wait_until_ready] {
        call(&agent, None).unwrap();
    }
    assert!(agent.attach(None).unwrap().is_none());
    let expected = [
        "5 1000 1000a 1000 3000B=c 1000d 1000e 1 1 2000 3000 0 0 0 0",
        "9 9000 2000 3000",
        "\x0c 1000a 1000b 1",
        "2",
        "3",
        "4",
        "6 0",
    ];
    let byte = |it: u8| if it.is_ascii_digit() { it - b'0' } else { it };
    let bytes = |text: &str| Vec::from_iter(text.bytes().filter(|&it| it != b' ').map(byte));
    assert_eq!(Vec::from_iter(requests.try_iter()), expected.map(bytes));
}
