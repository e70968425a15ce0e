//! Parses the longer requests, from the field after the version.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use crate::format::{Fields, Truncated};
use crate::frame::Frame;

/// The fields of `IDENTIFY` and `RESUME`.
#[derive(Debug, PartialEq)]
pub struct Identity<'a> {
    /// The wall clock, in seconds since 1970.
    pub seconds: u64,
    /// The nanoseconds after that second.
    pub nanos: u32,
    /// A seed for the kernel's RNG.
    pub entropy: [u8; 32],
    /// The value of `/etc/machine-id`.
    pub machine_id: [u8; 16],
    /// The hostname.
    pub hostname: &'a [u8],
    /// The settings of eth0, if it is to be up.
    pub network: Option<Network>,
    /// What the ready call returns.
    pub message: &'a [u8],
    /// Whether Python's RNGs keep the parent's state.
    pub keeps_random_state: bool,
    /// The resolver's domains, with a space between them.
    pub search_list: &'a [u8],
}

impl<'a> Identity<'a> {
    /// Parses the request.
    pub fn parse(mut fields: Fields<'a>) -> Result<Self, Truncated> {
        let mut identity = Self {
            seconds: fields.u64()?,
            nanos: fields.u32()?,
            entropy: fields.array()?,
            machine_id: fields.array()?,
            hostname: fields.bytes()?,
            network: if fields.flag()? { Some(Network::parse(&mut fields)?) } else { None },
            message: fields.bytes()?,
            keeps_random_state: fields.flag()?,
            search_list: b"",
        };
        if let Some(network) = &mut identity.network
            && fields.flag()?
        {
            network.ipv6 = Some(Ipv6Network {
                address: fields.array::<16>()?.into(),
                prefix_len: fields.u8()?,
                gateway: fields.array::<16>()?.into(),
            });
        }
        if identity.network.is_some() {
            identity.search_list = fields.bytes()?;
        }
        Ok(identity)
    }
}

/// The settings of eth0.
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    /// Its hardware address.
    pub mac: [u8; 6],
    /// Its IPv4 address.
    pub address: Ipv4Addr,
    /// How many bits of that address name the subnet.
    pub prefix_len: u8,
    /// Where the default route leads.
    pub gateway: Ipv4Addr,
    /// With none, `/etc/resolv.conf` is left alone.
    pub nameservers: Vec<Ipv4Addr>,
    /// A kernel without IPv6 does without this, and so does an agent of version 1.
    pub ipv6: Option<Ipv6Network>,
}

/// The IPv6 settings of eth0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ipv6Network {
    /// Its address.
    pub address: Ipv6Addr,
    /// How many bits of that address name the subnet.
    pub prefix_len: u8,
    /// Where the default route leads.
    pub gateway: Ipv6Addr,
}

impl Network {
    fn parse(fields: &mut Fields) -> Result<Self, Truncated> {
        Ok(Self {
            mac: fields.array()?,
            address: fields.array::<4>()?.into(),
            prefix_len: fields.u8()?,
            gateway: fields.array::<4>()?.into(),
            nameservers: fields.bytes()?.as_chunks::<4>().0.iter().map(|&it| it.into()).collect(),
            ipv6: None,
        })
    }
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TerminalSize {
    /// Its height.
    pub rows: u32,
    /// Its width.
    pub columns: u32,
}

impl TerminalSize {
    /// Parses the two fields, which `EXEC` and `RESIZE` both have.
    pub fn parse(fields: &mut Fields) -> Result<Self, Truncated> {
        Ok(Self { rows: fields.u32()?, columns: fields.u32()? })
    }
}

/// When the agent ends a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout {
    /// The time until `SIGTERM`.
    pub after: Duration,
    /// The time from then until `SIGKILL`.
    pub grace: Duration,
}

impl Timeout {
    /// Parses a flag and, if that is set, the two times.
    pub fn parse(fields: &mut Fields) -> Result<Option<Self>, Truncated> {
        if !fields.flag()? {
            return Ok(None);
        }
        let after = Duration::from_millis(fields.u64()?);
        Ok(Some(Self { after, grace: Duration::from_millis(fields.u64()?) }))
    }

    /// Appends what [`parse`](Self::parse) reads.
    pub fn append(timeout: Option<Self>, frame: Frame) -> Frame {
        match timeout {
            Some(Self { after, grace }) => frame.flag(true).millis(after).millis(grace),
            None => frame.flag(false),
        }
    }
}

/// The fields of `EXEC`, which `START` has after its tag.
#[derive(Debug, Default, PartialEq)]
pub struct Command<'a> {
    /// The program and its arguments.
    pub arguments: Vec<&'a [u8]>,
    /// Each is `NAME=VALUE`.
    pub environment: Vec<&'a [u8]>,
    /// Empty for the default.
    pub workdir: &'a [u8],
    /// `USER` or `USER:GROUP`, or empty for root.
    pub user: &'a [u8],
    /// Whether it is the main process.
    pub is_main: bool,
    /// Whether the connection closes after `STARTED`.
    pub starts_detached: bool,
    /// The size of its terminal, if it runs on one.
    pub terminal_size: Option<TerminalSize>,
    /// When to end it.
    pub timeout: Option<Timeout>,
    /// The signal that asks it to end, in place of a `SIGTERM` to all that it started.
    pub stop_signal: Option<u8>,
    /// Whether its input is closed from the start.
    pub has_no_input: bool,
}

impl<'a> Command<'a> {
    /// Parses the request. The result has at least one argument.
    pub fn parse(mut fields: Fields<'a>) -> Result<Self, Truncated> {
        let arguments = parse_list(&mut fields)?;
        let environment = parse_list(&mut fields)?;
        let workdir = fields.bytes()?;
        let user = fields.bytes()?;
        let is_main = fields.flag()?;
        // The size is sent whether or not the flag is set.
        let terminal_size = fields.flag()?.then_some(TerminalSize::parse(&mut fields)?);
        let starts_detached = fields.flag()?;
        let timeout = Timeout::parse(&mut fields)?;
        let stop_signal = Some(fields.u8()?).filter(|&signal| signal != 0);
        let has_no_input = fields.flag()?;
        if arguments.is_empty() {
            return Err(Truncated);
        }
        Ok(Self {
            arguments,
            environment,
            workdir,
            user,
            is_main,
            starts_detached,
            terminal_size,
            timeout,
            stop_signal,
            has_no_input,
        })
    }
}

/// Parses a count, and that many strings.
pub fn parse_list<'a>(fields: &mut Fields<'a>) -> Result<Vec<&'a [u8]>, Truncated> {
    (0..fields.u32()?).map(|_| fields.bytes()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::HEADER_BYTES;

    fn exec_payload(arguments: &[&[u8]]) -> Vec<u8> {
        let mut frame = Frame::new(0).u32(arguments.len() as u32);
        for argument in arguments {
            frame = frame.bytes(argument);
        }
        frame = frame.u32(0).bytes(b"/srv").bytes(b"").flag(false);
        frame
            .flag(false)
            .u32(24)
            .u32(80)
            .flag(true)
            .flag(false)
            .u8(0)
            .flag(false)
            .finish()
            .split_off(HEADER_BYTES)
    }

    #[test]
    fn a_command_without_a_terminal_skips_the_size() {
        let payload = exec_payload(&[b"ls"]);
        let expected = Command {
            arguments: vec![b"ls"],
            workdir: b"/srv",
            starts_detached: true,
            ..Command::default()
        };
        assert_eq!(Command::parse(Fields(&payload)), Ok(expected));
    }

    #[test]
    fn a_command_that_is_cut_short_or_has_no_program_is_refused() {
        let payload = exec_payload(&[b"ls"]);
        for length in 0..payload.len() {
            assert_eq!(Command::parse(Fields(&payload[..length])), Err(Truncated), "{length}");
        }
        assert_eq!(Command::parse(Fields(&exec_payload(&[]))), Err(Truncated));
    }
}
