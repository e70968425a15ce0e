//! Sends and receives a message on a Unix socket: its length, its JSON, and each [`Fd`] in it.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::fd::{self, Fd};

/// A guest may have taken the worker over, so what it can send is bounded.
const MAX_LEN: usize = 8 << 20;
/// For as many fds as Linux lets one message carry.
const FD_SPACE: usize = rustix::cmsg_space!(ScmRights(253));

/// Sends a message.
pub fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let (json, fds) = fd::encode(message)?;
    send_encoded(socket, &json, &fds)
}

/// Sends a message of a few words that has no fds. It neither allocates nor locks, so a signal
/// handler may call it.
pub fn send_from_signal_handler(
    mut socket: &UnixStream,
    message: &impl Serialize,
) -> io::Result<()> {
    let mut bytes = [0; 128];
    let (len, json) = bytes.split_at_mut(size_of::<u32>());
    let mut json = io::Cursor::new(json);
    serde_json::to_writer(&mut json, message)?;
    len.copy_from_slice(&(json.position() as u32).to_le_bytes());
    let end = len.len() + json.position() as usize;
    socket.write_all(&bytes[..end])
}

/// Receives a message. The end of the stream is [`io::ErrorKind::UnexpectedEof`].
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    receive_with_unnamed_fds(socket).map(|(message, _)| message)
}

pub(crate) fn send_encoded(mut socket: &UnixStream, json: &[u8], fds: &[Fd]) -> io::Result<()> {
    let bytes = [&(json.len() as u32).to_le_bytes(), json].concat();
    let fds: Vec<_> = fds.iter().map(Fd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); FD_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&fds)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    let sent = retry_on_intr(|| {
        sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
    })?;
    socket.write_all(&bytes[sent..])
}

pub(crate) fn receive_with_unnamed_fds<T: DeserializeOwned>(
    mut socket: &UnixStream,
) -> io::Result<(T, Vec<Fd>)> {
    let mut len = [0; 4];
    let mut space = [MaybeUninit::uninit(); FD_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut len)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights.map(Fd::new));
        }
    }
    socket.read_exact(&mut len[received.bytes..])?;
    let len = u32::from_le_bytes(len) as usize;
    if len > MAX_LEN {
        let problem = format!("a message has {len} bytes, and the limit is {MAX_LEN}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    let mut json = vec![0; len];
    socket.read_exact(&mut json)?;
    // The kernel drops the fds that this process has no numbers for. That is reported only here,
    // so that the next message is read from its start.
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    Ok(fd::decode(&json, fds)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, Serialize, Deserialize)]
    struct Files {
        first: Fd,
        absent: Option<Fd>,
        rest: Vec<Fd>,
    }

    fn file_holding(byte: u8) -> Fd {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[byte]).unwrap();
        Fd::new(file)
    }

    fn content(fd: &Fd) -> u8 {
        let mut byte = [0];
        fd.file().read_exact_at(&mut byte, 0).unwrap();
        byte[0]
    }

    #[test]
    fn each_fd_arrives_in_the_field_that_it_was_sent_in() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        let rest = vec![file_holding(2), file_holding(3)];
        send(&sender, &Files { first: file_holding(1), absent: None, rest }).unwrap();
        let Files { first, absent, rest } = receive(&receiver).unwrap();
        assert_eq!([&first, &rest[0], &rest[1]].map(content), [1, 2, 3]);
        assert!(absent.is_none());
    }

    #[test]
    fn a_message_that_names_an_fd_twice_or_one_that_it_lacks_is_refused() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        for json in [r#"{"first": 0, "rest": [0]}"#, r#"{"first": 1, "rest": []}"#] {
            send_encoded(&sender, json.as_bytes(), &[file_holding(1)]).unwrap();
            assert_eq!(receive::<Files>(&receiver).unwrap_err().kind(), io::ErrorKind::InvalidData);
        }
    }

    #[test]
    fn a_message_past_the_limit_is_refused_before_it_arrives() {
        let (mut sender, receiver) = UnixStream::pair().unwrap();
        sender.write_all(&u32::MAX.to_le_bytes()).unwrap();
        assert_eq!(receive::<()>(&receiver).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
