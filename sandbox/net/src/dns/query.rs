//! Parses a guest's DNS query, and builds the reply to it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use calve_protocol::network::policy::HostName;
use simple_dns::rdata::RData;
use simple_dns::{
    CLASS, OPCODE, Packet, PacketFlag, QCLASS, QTYPE, Question, RCODE, ResourceRecord, TYPE,
    header_buffer,
};

/// A standard query with one question, about a name that a rule could match.
pub(super) struct Query<'a> {
    id: u16,
    question: Question<'a>,
    pub(super) name: HostName,
    /// It is `None` for a request such as ANY or a zone transfer.
    pub(super) kind: Option<TYPE>,
}

impl<'a> Query<'a> {
    pub(super) fn parse(message: &'a [u8]) -> Option<Self> {
        // Counted first, because each further record could expand to a long name.
        let counts = message.get(4..12)?;
        if !matches!(counts, [0, 1, 0, 0, 0, 0, 0, 0 | 1]) {
            return None;
        }
        let mut packet = Packet::parse(message).ok()?;
        let question = packet.questions.pop()?;
        let labels: Vec<_> = question.qname.as_bytes().collect();
        // With a dot inside a label, one name would pass for another.
        let is_plain = packet.opcode() == OPCODE::StandardQuery
            && !packet.has_flags(PacketFlag::RESPONSE)
            && question.qclass == QCLASS::CLASS(CLASS::IN)
            && !labels.iter().any(|label| label.contains(&b'.'));
        let name = HostName::new(str::from_utf8(&labels.join(&b'.')).ok()?).filter(|_| is_plain)?;
        let kind = match question.qtype {
            QTYPE::TYPE(kind) => Some(kind),
            _ => None,
        };
        Some(Self { id: packet.id(), question, name, kind })
    }

    pub(super) fn address_record(&self, address: IpAddr, ttl: u32) -> ResourceRecord<'a> {
        let data = match address {
            IpAddr::V4(address) => RData::A(address.into()),
            IpAddr::V6(address) => RData::AAAA(address.into()),
        };
        ResourceRecord::new(self.question.qname.clone(), CLASS::IN, ttl, data)
    }

    /// The address that a reverse lookup is about.
    pub(super) fn reversed_address(&self) -> Option<IpAddr> {
        let reversed = |zone, separator| {
            Some(
                self.name
                    .as_str()
                    .strip_suffix(zone)?
                    .rsplit('.')
                    .collect::<Vec<_>>()
                    .join(separator),
            )
        };
        match reversed(".in-addr.arpa", ".") {
            Some(text) => text.parse::<Ipv4Addr>().ok().map(Into::into),
            None => u128::from_str_radix(&reversed(".ip6.arpa", "")?, 16)
                .ok()
                .map(|bits| Ipv6Addr::from_bits(bits).into()),
        }
    }

    /// A reply that would be longer than `max_len` tells the guest to ask over TCP.
    pub(super) fn reply(
        &self,
        outcome: Result<Vec<ResourceRecord<'a>>, RCODE>,
        max_len: usize,
    ) -> Option<Vec<u8>> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(self.question.clone());
        match outcome {
            Ok(records) => reply.answers = records,
            Err(code) => *reply.rcode_mut() = code,
        }
        let whole = reply.build_bytes_vec_compressed().ok()?;
        if whole.len() <= max_len {
            return Some(whole);
        }
        reply.answers.clear();
        reply.set_flags(PacketFlag::TRUNCATION);
        reply.build_bytes_vec().ok()
    }
}

/// The reply to a message that is no [`Query`].
pub(super) fn refusal(message: &[u8]) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(header_buffer::id(message.get(..12)?).ok()?);
    *reply.rcode_mut() = RCODE::Refused;
    reply.build_bytes_vec().ok()
}

#[cfg(test)]
mod tests {
    use super::super::resolver::read_reply;
    use super::*;

    fn query(labels: &[&str], kind: u8) -> Vec<u8> {
        let mut message = vec![7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in labels {
            message.push(label.len() as u8);
            message.extend(label.as_bytes());
        }
        [message, vec![0, 0, kind, 0, 1]].concat()
    }

    #[test]
    fn a_name_is_what_the_servers_would_take_it_for() {
        let name = |labels| Query::parse(&query(labels, 1)).map(|it| it.name.to_string());
        assert_eq!(name(&["X", "a", "TEST"]).as_deref(), Some("x.a.test"));
        assert_eq!([name(&["x.a", "test"]), name(&["a\0", "test"]), name(&[])], [None, None, None]);
        let reverse = query(&["4", "3", "2", "10", "in-addr", "arpa"], 12);
        assert_eq!(Query::parse(&reverse).unwrap().reversed_address(), "10.2.3.4".parse().ok());
    }

    /// The input is tried both as a guest's query and as a server's reply.
    #[test]
    fn fuzz_dns() {
        let plain = query(&["a", "test"], 1);
        let mut with_options = [&plain[..], &[0, 0, 41, 4, 208, 0, 0, 0, 0, 0, 0]].concat();
        with_options[11] = 1;
        let asked = Query::parse(&plain).unwrap();
        let mut reply = asked.reply(Ok(vec![asked.address_record([1; 4].into(), 9)]), 512).unwrap();
        reply.extend(b"\xc0\x0c\0\x0f\0\x01\0\0\0\x09\0\x06\0\x01\x01m\xc0\x0c");
        reply[7] = 2;
        let samples = [plain.clone(), with_options, query(&["1", "ip6", "arpa"], 12), reply];
        calve_fuzz::check(&samples, 20_000, |input| {
            let _ = refusal(input);
            if let Some(query) = Query::parse(input) {
                let _ = query.reversed_address();
                let reply = query.reply(Err(RCODE::NameError), 512).unwrap();
                assert!(matches!(read_reply(&reply, &query.name), Some(Err(_))));
            }
            if let Some(Ok(records)) = read_reply(input, &asked.name) {
                assert!(asked.reply(Ok(records), 512).is_none_or(|reply| reply.len() <= 512));
            }
        });
    }
}
