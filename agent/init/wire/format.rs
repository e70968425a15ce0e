//! The protocol's numbers, and how frames are parsed.
//!
//! Snapshots hold old agents, so a number here never changes its meaning. The probe guest compiles
//! this file too, so it uses only `core`.

/// The version of the protocol that this build speaks.
pub const VERSION: u32 = 2;
/// The vsock port that the agent listens on.
pub const PORT: u32 = 1023;
/// If the initramfs has this file, it stays the root file system.
pub const NO_DISK_MARK: &str = "/no-disk";
/// Run under this name, the init mounts writable files over those that hold the guest's identity.
pub const REPAIR_PROGRAM: &str = "/dev/.calve-agent";

/// The length of a frame's header: a type of 1 byte, and a payload length of 3.
pub const HEADER_BYTES: usize = 4;
/// The longest payload of a connection's first frame.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;
/// The longest payload of any other frame.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 10;
/// The longest message in an identity.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The most warnings in a reply to `IDENTIFY` or `FREEZE`.
pub const MAX_WARNINGS: usize = 16;
/// The most pages that a reply to `FREEZE` can ask to wipe. That many ranges fit in one frame.
pub const MAX_WIPED_PAGES: usize = 4096;
/// How deeply the directories of a copy can be nested.
pub const MAX_DEPTH: usize = 128;
/// How many symlinks a copy follows to reach a file, as in Linux.
pub const MAX_SYMLINKS: usize = 40;
/// The bits of a mode that a copy keeps: all but setuid and setgid.
pub const COPIED_MODE: u32 = 0o1777;
/// How much of its latest output the agent keeps for a detached process.
pub const KEPT_OUTPUT_BYTES: usize = 1 << 20;
/// The longest tag of a detached process.
pub const MAX_TAG_BYTES: usize = 256;
/// The most input in one `SEND`.
pub const MAX_SEND_BYTES: usize = 256 << 10;

/// The types of frames.
pub mod kind {
    /// Request: give the guest a new identity, and thaw its processes.
    pub const IDENTIFY: u8 = 1;
    /// Request: freeze the guest's processes for a snapshot.
    pub const FREEZE: u8 = 2;
    /// Request: let frozen processes run again.
    pub const THAW: u8 = 3;
    /// Request: wait until a process makes the ready call.
    pub const AWAIT_READY: u8 = 4;
    /// Request: start a program.
    pub const EXEC: u8 = 5;
    /// Request: take over the main process's output and status.
    pub const ATTACH: u8 = 6;
    /// Request: make this connection a process's standard input.
    pub const INPUT: u8 = 7;
    /// Request: send a signal to a process.
    pub const SIGNAL: u8 = 8;
    /// Request: resize a process's terminal.
    pub const RESIZE: u8 = 9;
    /// Request: copy the entry that follows into the guest.
    pub const COPY_IN: u8 = 10;
    /// Request: copy a path out of the guest.
    pub const COPY_OUT: u8 = 11;
    /// Request: mount a shared directory.
    pub const MOUNT: u8 = 12;
    /// Request: as `IDENTIFY`, for a guest that goes on as the same sandbox.
    pub const RESUME: u8 = 13;
    /// Request: start a detached process.
    pub const START: u8 = 14;
    /// Request: describe the detached processes, or one of them.
    pub const PROCESSES: u8 = 15;
    /// Request: send a detached process's output and status.
    pub const FOLLOW: u8 = 16;
    /// Request: write to a detached process's standard input, or close that.
    pub const SEND: u8 = 17;
    /// Request: end a detached process, with `SIGTERM` and then `SIGKILL`.
    pub const TERMINATE: u8 = 18;
    /// Request: report the guest's use of memory and of its root disk.
    pub const USAGE: u8 = 19;
    /// Request: discard the free blocks of the root file system.
    pub const TRIM: u8 = 20;
    /// Request: describe a path.
    pub const STAT: u8 = 21;
    /// Request: describe the entries of a directory.
    pub const LIST: u8 = 22;
    /// Request: make a directory.
    pub const MAKE_DIRECTORY: u8 = 23;
    /// Request: make a symlink or a hard link.
    pub const LINK: u8 = 24;
    /// Request: rename a path.
    pub const MOVE: u8 = 25;
    /// Request: remove a path.
    pub const REMOVE: u8 = 26;
    /// Request: report the changes within a directory.
    pub const WATCH: u8 = 27;
    /// Request: send the bytes of a file.
    pub const READ: u8 = 28;
    /// Request: write the bytes that follow to a file.
    pub const WRITE: u8 = 29;
    /// Request: carry TCP connections to the guest's ports over this connection.
    pub const RELAY: u8 = 30;

    /// The request succeeded.
    pub const DONE: u8 = 64;
    /// The request failed.
    pub const FAILED: u8 = 65;
    /// `execve` itself failed.
    pub const CANNOT_EXEC: u8 = 66;
    /// The program is running.
    pub const STARTED: u8 = 67;
    /// Bytes of the program's standard output.
    pub const STDOUT: u8 = 68;
    /// Bytes of the program's standard error.
    pub const STDERR: u8 = 69;
    /// The program's wait status.
    pub const EXIT: u8 = 70;
    /// From the host: the program gets no standard input.
    pub const NO_INPUT: u8 = 71;
    /// The description of a detached process.
    pub const PROCESS: u8 = 72;

    /// In a copy: starts a regular file.
    pub const FILE: u8 = 96;
    /// In a copy: starts a directory.
    pub const DIRECTORY: u8 = 97;
    /// In a copy: a symlink.
    pub const SYMLINK: u8 = 98;
    /// In a copy or a relay: bytes of a file or a stream.
    pub const DATA: u8 = 99;
    /// In a copy or a relay: ends a file, a directory or one direction of a stream.
    pub const END: u8 = 100;
    /// In a copy: a hole in a file.
    pub const HOLE: u8 = 101;
    /// In a copy: an entry that was skipped.
    pub const LEFT_OUT: u8 = 102;
    /// The description of a path.
    pub const METADATA: u8 = 103;
    /// A change within a watched directory.
    pub const CHANGE: u8 = 104;
    /// In a relay: the host opens a stream.
    pub const OPEN: u8 = 105;
    /// In a relay: a stream has reached its port.
    pub const OPENED: u8 = 106;
    /// In a relay: the other end may send more of a stream.
    pub const CREDIT: u8 = 107;
    /// In a relay: a stream has failed.
    pub const RESET: u8 = 108;
}

/// What ended a process, in `EXIT`.
pub mod cause {
    /// Its wait status says all that is known.
    pub const NONE: u8 = 0;
    /// The guest's kernel killed it, or a child of it, for lack of memory.
    pub const OUT_OF_MEMORY: u8 = 1;
    /// Its timeout passed.
    pub const TIMED_OUT: u8 = 2;
}

/// What `FOLLOW` asks for.
pub mod extent {
    /// Only the status, once there is one.
    pub const STATUS: u8 = 0;
    /// The output so far, and the status if there is one already.
    pub const SO_FAR: u8 = 1;
    /// The output as it comes, and then the status.
    pub const ALL: u8 = 2;
}

/// What `WRITE` does with a file that exists.
pub mod write_mode {
    /// A complete new file takes its place.
    pub const REPLACE: u8 = 0;
    /// It is emptied, and written in place.
    pub const OVERWRITE: u8 = 1;
    /// It grows.
    pub const APPEND: u8 = 2;
}

/// The kinds of `CHANGE`.
pub mod change {
    /// An entry was made.
    pub const CREATED: u8 = 1;
    /// A file was written.
    pub const MODIFIED: u8 = 2;
    /// An entry was removed.
    pub const REMOVED: u8 = 3;
    /// A rename took this name away.
    pub const MOVED_FROM: u8 = 4;
    /// A rename gave an entry this name.
    pub const MOVED_TO: u8 = 5;
    /// An entry's mode, owner or times changed.
    pub const ATTRIBUTES: u8 = 6;
    /// The kernel dropped some changes.
    pub const OVERFLOW: u8 = 7;
}

/// The header of a frame with `length` bytes of payload.
pub fn header(kind: u8, length: usize) -> [u8; HEADER_BYTES] {
    let [low, middle, high, _] = (length as u32).to_le_bytes();
    [kind, low, middle, high]
}

/// The type and payload length of the frame that `bytes` begin with, once its header is complete.
pub fn parse_header(bytes: &[u8]) -> Option<(u8, usize)> {
    let &[kind, low, middle, high] = bytes.first_chunk()?;
    Some((kind, u32::from_le_bytes([low, middle, high, 0]) as usize))
}

/// A payload ended in the middle of its fields.
#[derive(Debug, PartialEq, Eq)]
pub struct Truncated;

/// The unread part of a payload. Fields that are left unread belong to a later version.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// Reads a fixed number of bytes.
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Truncated> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Truncated)?;
        self.0 = rest;
        Ok(*array)
    }

    /// Reads one byte.
    pub fn u8(&mut self) -> Result<u8, Truncated> {
        self.array().map(u8::from_le_bytes)
    }

    /// Reads one byte, which is true unless it is zero.
    pub fn flag(&mut self) -> Result<bool, Truncated> {
        Ok(self.u8()? != 0)
    }

    /// Reads a little-endian number.
    pub fn u32(&mut self) -> Result<u32, Truncated> {
        self.array().map(u32::from_le_bytes)
    }

    /// Reads a little-endian number.
    pub fn u64(&mut self) -> Result<u64, Truncated> {
        self.array().map(u64::from_le_bytes)
    }

    /// Reads a string: a `u32` length, and that many bytes.
    pub fn bytes(&mut self) -> Result<&'a [u8], Truncated> {
        let length = self.u32()? as usize;
        let (bytes, rest) = self.0.split_at_checked(length).ok_or(Truncated)?;
        self.0 = rest;
        Ok(bytes)
    }
}

/// Whether `name` can only mean an entry of the directory in which it is looked up.
pub fn is_single_component(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.iter().any(|byte| b"/\0".contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_a_type_and_three_bytes_of_length() {
        assert_eq!(header(kind::DATA, 0x01_0203), [99, 3, 2, 1]);
        assert_eq!(parse_header(&[99, 3, 2, 1, 0xff]), Some((kind::DATA, 0x01_0203)));
        assert_eq!(parse_header(&[99, 3, 2]), None);
    }

    #[test]
    fn a_string_cannot_reach_past_the_payload() {
        assert_eq!(Fields(b"\x02\0\0\0abc").bytes(), Ok(&b"ab"[..]));
        assert_eq!(Fields(b"\x04\0\0\0abc").bytes(), Err(Truncated));
        assert_eq!(Fields(b"\xff\xff\xff\xff").bytes(), Err(Truncated));
    }

    #[test]
    fn only_plain_names_are_single_components() {
        for name in ["a", "...", ".a", "a b"] {
            assert!(is_single_component(name.as_bytes()), "{name:?}");
        }
        for name in ["", ".", "..", "a/b", "/", "a\0"] {
            assert!(!is_single_component(name.as_bytes()), "{name:?}");
        }
    }
}
