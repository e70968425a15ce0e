//! Tables of rules and what they decide. Nothing here sends a packet.

use std::io::{BufRead, BufReader};

use calve_protocol::network::policy::{Hosts, Rule, RuleChanges};

use super::*;

/// Each word is a rule, after `+` to allow or `!` to deny.
fn changes(words: &str) -> RuleChanges {
    let marked =
        |mark| words.split(' ').filter_map(|it| Some(it.strip_prefix(mark)?.into())).collect();
    RuleChanges { allow: marked('+'), deny: marked('!'), ..RuleChanges::default() }
}

fn policy(words: &str) -> Policy {
    Policy::default().with(&changes(words)).unwrap()
}

fn gate(policy: Policy) -> Gate {
    Gate::new(policy, io::pipe().unwrap().1).unwrap()
}

/// `HOST:PORT`, or `NAME:PORT@ADDRESS`.
fn target(text: &str) -> Target {
    let (host, address) = text.split_once('@').map_or((text, None), |(a, b)| (a, b.parse().ok()));
    if let Ok(address) = host.parse() {
        return Target::at(address);
    }
    let Rule { hosts: Hosts::Name(name), port } = host.parse().unwrap() else { panic!("{text}") };
    Target { name: Some(name), address, port }
}

/// The addresses are chosen so that no host that runs this is likely to have one.
#[test]
fn the_more_specific_rule_wins_and_deny_wins_a_tie() {
    for (rules, allowed, denied) in [
        ("", "1.1.1.1:1 [2606:4700::1]:1 [64:ff9b::101:101]:1", "10.201.7.7:1 127.0.0.1:1"),
        ("", "a.test:1@1.1.1.1", "a.test:1@10.201.7.7 [::ffff:127.0.0.1]:1 0.0.0.0:1"),
        ("+private", "1.1.1.1:1 10.201.7.7:1 [fd12::7]:1", "100.100.100.200:1 [fd00:ec2::254]:1"),
        ("+private", "100.64.7.7:1", "169.254.7.7:1 [::1]:1 192.0.2.77:1 168.63.129.16:1"),
        ("+private !public", "10.201.7.7:1", "1.1.1.1:1 [2606:4700::1]:1"),
        ("+private !10.0.0.0/8", "192.168.207.7:1", "10.201.7.7:1 [::ffff:10.201.7.7]:1"),
        ("!private +10.0.0.0/8", "10.201.7.7:1", "192.168.207.7:1"),
        ("+0.0.0.0/0", "1.1.1.1:1", "10.201.7.7:1 127.0.0.1:1 [2606:4700::1]:1"),
        ("+10.0.0.0/7", "11.0.0.1:1", "10.201.7.7:1 1.1.1.1:1"),
        ("+100.100.0.0/16", "100.100.7.7:1", "100.100.100.200:1"),
        ("+127.0.0.1:80 +169.254.7.7", "127.0.0.1:80 169.254.7.7:1 1.1.1.1:1", "127.0.0.1:81"),
        ("+1.1.0.0/16 !1.1.1.0/24 +1.1.1.1:80", "1.1.2.2:1 1.1.1.1:80", "1.1.1.1:81 2.2.2.2:1"),
        ("!1.1.1.1", "1.1.1.2:1", "1.1.1.1:1 [::ffff:1.1.1.1]:1 [64:ff9b::101:101]:1"),
        ("+1.1.1.1 !1.1.1.1", "", "1.1.1.1:1 2.2.2.2:1"),
        ("!public:25", "1.1.1.1:80", "1.1.1.1:25"),
        ("+a.test", "a.test:1@1.1.1.1", "1.1.1.1:1 x.a.test:1 aa.test:1 a.test:1@10.201.7.7"),
        ("+a.test:443", "a.test:443", "a.test:80"),
        ("+*.a.test", "x.a.test:1 y.x.a.test:1", "a.test:1 xa.test:1 a.test.b:1"),
        ("+*.test !*.a.test +x.a.test", "a.test:1 x.a.test:1", "y.a.test:1"),
        ("+a.test !a.test:80", "a.test:443", "a.test:80"),
        ("+a.test !a.test", "", "a.test:1 b.test:1@1.1.1.1"),
        ("+a.test !public", "a.test:1@1.1.1.1", "b.test:1@1.1.1.1"),
        ("+a.test !1.1.1.0/24", "a.test:1@2.2.2.2", "a.test:1@1.1.1.1"),
        ("+1.1.1.1 !a.test", "b.test:1@1.1.1.1", "a.test:1@1.1.1.1"),
    ] {
        let gate = gate(policy(rules));
        for (targets, is_allowed) in [(allowed, true), (denied, false)] {
            for text in targets.split_whitespace() {
                assert_eq!(gate.check(&target(text)).is_ok(), is_allowed, "{text} under {rules}");
            }
        }
    }
}

#[test]
fn an_allowed_name_does_not_vouch_for_an_address_that_the_guest_chose() {
    let (gate, permit) = (gate(policy("+a.test")), Permit::default());
    assert!(gate.admit(&target("a.test:443@1.1.1.1"), &permit).is_ok());
    permit.has_guests_address.set(true);
    assert_eq!(gate.admit(&target("a.test:443@1.1.1.1"), &permit), Err(Denial::Unlisted));
}

#[test]
fn a_name_is_looked_up_only_if_it_can_be_reached() {
    for (rules, is_allowed) in [
        ("", true),
        ("+private !a.test:80", true),
        ("+a.test:443", true),
        ("+public:443", true),
        ("!*.test +a.test:22", true),
        ("+b.test", false),
        ("+1.1.1.1", false),
        ("+private !public", false),
        ("!0.0.0.0/0 !::/0", false),
        ("+a.test:80 !a.test:80", false),
        ("!*", false),
    ] {
        let outcome = Rules::new(policy(rules)).check_lookup(&HostName::new("a.test").unwrap());
        assert_eq!(outcome.is_ok(), is_allowed, "{rules}");
    }
}

#[test]
fn the_hosts_own_address_opens_only_if_its_user_names_it() {
    let address = "1.1.1.1".parse().unwrap();
    let opens = |policy| {
        let own = Classified { address, class: Class::Host, block_len: 0 };
        Rules::new(policy).judge_address(own, Some(80)).allows()
    };
    assert!(opens(policy("+1.1.1.1")));
    assert!(!opens(policy("+1.1.1.1").distrusted()));
    assert!(!opens(policy("+public +private +1.1.1.0/24")));
    let routes = Routes::open().unwrap();
    assert_eq!(routes.to(Ipv4Addr::LOCALHOST.into()), Route::Local);
    assert_ne!(routes.to(address), Route::Local);
}

#[test]
fn no_snapshot_lets_a_clone_reach_what_its_flags_alone_would_not() {
    let hosts = "public private * *.test *.a.test x.a.test a.test 0.0.0.0/0 1.0.0.0/8 1.1.1.1 \
                 10.0.0.0/7 10.201.7.7 127.0.0.1";
    let hosts: Vec<_> = hosts.split_whitespace().collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut some_rules = |count| {
        let mut rule = |_| {
            let (mark, port) = (rng.choice(["+", "!"]), rng.choice(["", "", ":80"]));
            [mark, rng.choice(hosts.iter().copied()), port].map(Option::unwrap).concat()
        };
        (0..count).map(&mut rule).collect::<Vec<_>>().join(" ")
    };
    for _ in 0..1000 {
        let (carried, own) = (some_rules(3), some_rules(2));
        let clone = gate(policy(&carried).distrusted().for_new_sandbox(&changes(&own)).unwrap());
        let alone = gate(policy(&own));
        for address in ["1.1.1.1", "11.0.0.1", "10.201.7.7", "127.0.0.1"] {
            for (name, port) in [("x.a.test", 80), ("x.a.test", 81), ("a.test", 80), ("b", 81)] {
                for text in [format!("{address}:{port}"), format!("{name}:{port}@{address}")] {
                    let [with, without] =
                        [&clone, &alone].map(|it| it.check(&target(&text)).is_ok());
                    assert!(without || !with, "{text} under {carried}, and then {own}");
                }
            }
        }
    }
}

#[test]
fn a_flood_of_denials_is_counted_and_not_listed() {
    let (reader, writer) = io::pipe().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let tasks = tokio::task::LocalSet::new();
    tasks.spawn_local(async {
        let log = DenialLog::new(writer);
        (0..1000).for_each(|number| log.denied("tcp", number.max(500), &Denial::Unlisted));
    });
    runtime.block_on(tasks);
    let lines: Vec<_> = BufReader::new(reader).lines().map(Result::unwrap).collect();
    assert_eq!(lines.len(), 101);
    assert!(lines[0].ends_with("Z denied tcp 500: no rule allows it"), "{}", lines[0]);
    assert!(lines[100].ends_with("Z 400 more are not listed"), "{}", lines[100]);
}

/// A rule that parses is stored as one that means the same, and a snapshot opens nothing with it.
#[test]
fn fuzz_network_rule() {
    let samples = ["*.a.test:443", "10.0.0.0/8:80", "[fd00::/8]:1", "private", "127.0.0.1", "::1"];
    calve_fuzz::check(&samples.map(Vec::from), 5000, |input| {
        let Ok(Ok(rule)) = str::from_utf8(input).map(str::parse::<Rule>) else { return };
        assert_eq!(rule.to_string().parse::<Rule>().unwrap(), rule);
        let addresses: Vec<_> = rule.hosts.ranges().iter().map(ipnet::IpNet::addr).collect();
        let port = rule.port;
        let rules = Rules::new(Policy { allow: [rule].into(), ..Policy::default() }.distrusted());
        for address in addresses {
            let (class, block_len) = classify(address);
            let verdict = rules.judge_address(Classified { address, class, block_len }, port);
            assert!(class == Class::Public || !verdict.allows());
        }
    });
}
