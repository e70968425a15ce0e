//! Who holds a published port through a sandbox's life. The probe guest serves no port, so a
//! connection that reaches its VMM is reset. `tests/linux` has those that carry data.

use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};

use calve_harness::Namespace;
use calve_sandbox::{Builder, Error, Home, Pool};
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

/// Runs `test` where no other test can take a port.
fn with_own_ports(test: impl FnOnce(&Workspace) -> Result<()>) -> Result<()> {
    Namespace::new()?.enter(|| {
        let workspace = Workspace::with_snapshot()?;
        workspace.sh("ip link set lo up")?;
        test(&workspace)?;
        workspace.sh("calve rm --all")?;
        workspace.await_no_trace()
    })
}

/// Whether some process takes a connection there.
fn is_served(address: &str) -> Result<bool> {
    let outcome = TcpStream::connect(address).and_then(|mut stream| {
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.read(&mut [0])
    });
    match outcome.map_err(|error| error.kind()) {
        Err(ErrorKind::ConnectionReset) => Ok(true),
        Err(ErrorKind::ConnectionRefused) => Ok(false),
        other => anyhow::bail!("a connection to {address} gave {other:?}"),
    }
}

/// The inode of the socket that listens there.
fn socket_at(address: &str) -> Result<String> {
    let port = format!(":{:04X}", address.parse::<SocketAddr>()?.port());
    let table = fs::read_to_string("/proc/thread-self/net/tcp")?;
    let mut rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let row = rows.find(|row| row[1].ends_with(&port) && row[3] == "0A");
    Ok(row.with_context(|| format!("nothing listens at {address}"))?[9].into())
}

fn state(workspace: &Workspace) -> Result<Value> {
    Ok(workspace.info(&workspace.tag)?["state"].take())
}

#[test]
fn a_port_stays_one_socket_through_suspends_and_rollbacks_and_wakes_its_sandbox() -> Result<()> {
    require!(Kvm, Root);
    with_own_ports(|workspace| {
        workspace.sh("calve clone snap -d --name $TAG -p 0:80; calve checkpoint $TAG a")?;
        let address = workspace.sh("calve port $TAG 80")?;
        let socket = socket_at(&address)?;
        for step in [
            "calve suspend $TAG",
            "calve suspend $TAG; calve suspend $TAG; calve resume $TAG",
            "calve rollback $TAG a",
            "calve suspend $TAG; calve rollback $TAG a",
            "mkdir store; calve suspend $TAG --to file://$PWD/store/it",
            "! calve suspend $TAG --to file:///dev/null/it",
        ] {
            workspace.sh(step)?;
            assert!(is_served(&address)?, "{step}");
            assert_eq!(state(workspace)?, "running", "{step}");
            assert_eq!(socket_at(&address)?, socket, "{step}");
            assert_eq!(workspace.sh("calve port $TAG 80")?, address);
        }
        for removal in ["calve rm $TAG", "calve suspend $TAG; calve rm $TAG"] {
            workspace.sh(removal)?;
            assert!(!is_served(&address)?, "{removal}");
            workspace.sh(&format!("calve clone snap -d --name $TAG -p {address}:80"))?;
        }
        Ok(())
    })
}

#[test]
fn an_idle_sandbox_with_a_port_is_suspended_and_woken_again_and_again() -> Result<()> {
    require!(Kvm, Root);
    with_own_ports(|workspace| {
        workspace.sh("calve clone snap -d --name $TAG --idle-suspend 1s")?;
        let address = workspace.sh("calve port $TAG --add 0:80")?;
        let socket = socket_at(&address)?;
        for _ in 0..2 {
            eventually("it is suspended", || Ok(state(workspace)? == "suspended"))?;
            assert!(is_served(&address)?);
            assert_eq!(socket_at(&address)?, socket);
        }
        Ok(())
    })
}

#[test]
fn a_rollback_that_fails_or_is_killed_leaves_the_ports_and_the_network() -> Result<()> {
    require!(Kvm, Root);
    with_own_ports(|workspace| {
        workspace.sh("calve run -d --name $TAG --kernel probe --mem 32M --net user -p 2000:80
            calve checkpoint $TAG bad
            echo spoilt >$(echo home/sandboxes/*/saved/checkpoint.bad)/state")?;
        let (info, socket) = (workspace.info(&workspace.tag)?, socket_at("127.0.0.1:2000")?);
        let children = format!("cat /proc/{0}/task/{0}/children", info["supervisor_pid"]);
        let processes = workspace.sh(&children)?;
        assert_eq!(processes.split_whitespace().count(), 2, "a VMM and a network process");
        workspace.refusal("calve rollback $TAG bad")?;
        let is_unharmed = || {
            assert!(is_served("127.0.0.1:2000")?);
            assert_eq!(workspace.sh(&children)?, processes);
            assert_eq!(socket_at("127.0.0.1:2000")?, socket);
            workspace.sh("calve exec $TAG -- ping")?;
            assert_eq!(workspace.info(&workspace.tag)?, info);
            anyhow::Ok(())
        };
        is_unharmed()?;
        // It is killed once the old VM has been stopped, unless it has already failed by then.
        workspace.sh("calve rollback $TAG bad &
            until [ -e home/sandboxes/*/agent.parked ] || ! kill -0 $!; do :; done
            kill -KILL $! || :; wait")?;
        is_unharmed()
    })
}

#[test]
fn ports_are_added_and_removed_in_any_state() -> Result<()> {
    require!(Kvm, Root);
    with_own_ports(|workspace| {
        workspace.sh("calve clone snap -d --name $TAG; calve checkpoint $TAG a")?;
        for (change, expected) in [(":", "running"), ("calve suspend $TAG", "suspended")] {
            workspace.sh(change)?;
            let added = workspace.sh("calve port $TAG --add 2000:80
                calve port $TAG --add 127.0.0.2:2000:81 --json")?;
            let json = json!({"address": "127.0.0.2", "port": 2000, "guest_port": 81});
            assert_eq!(added, format!("127.0.0.1:2000\n{json}"));
            let listed = "HOST            GUEST\n127.0.0.1:2000  80\n127.0.0.2:2000  81";
            assert_eq!(workspace.sh("calve port $TAG")?, listed);
            for (arguments, cause) in [
                ("--add 2000:82", "in use"),
                ("--add 2001:0", "GUEST_PORT"),
                ("--remove 2000", "both"),
                ("--remove 2001", "does not have"),
                ("--remove 127.0.0.3:2000", "has no port"),
                ("--remove http", "[ADDRESS:]PORT"),
                ("82", "--add 0:82"),
            ] {
                let refusal = workspace.refusal(&format!("calve port $TAG {arguments}"))?;
                assert_mentions(&refusal, &[cause]);
            }
            workspace.sh("calve port $TAG --remove 127.0.0.1:2000")?;
            assert!(!is_served("127.0.0.1:2000")?);
            assert_eq!(workspace.sh("calve port $TAG --json")?, json!([json]).to_string());
            assert_eq!(state(workspace)?, expected);
            // A checkpoint has no ports of its own.
            assert!(is_served("127.0.0.2:2000")?);
            workspace.sh("calve rollback $TAG a")?;
            assert!(is_served("127.0.0.2:2000")?);
            workspace.sh("calve port $TAG --remove 2000")?;
        }

        workspace.sh("calve port $TAG --add 2000:80; ! calve exec $TAG -- poweroff")?;
        workspace.await_no_process()?;
        assert_mentions(&workspace.refusal("calve port $TAG --add 0:80")?, &["has stopped"]);
        let _taken = TcpListener::bind("127.0.0.1:2000")?;
        let refusal = workspace.refusal("calve rollback $TAG a")?;
        assert_mentions(&refusal, &["127.0.0.1:2000", "in use"]);
        workspace.sh("calve port $TAG --remove 2000; calve rollback $TAG a").map(drop)
    })
}

#[test]
fn a_start_gets_all_its_ports_or_does_not_begin() -> Result<()> {
    require!(Kvm, Root);
    with_own_ports(|workspace| {
        let _taken = TcpListener::bind("127.0.0.1:2000")?;
        let many = |count| " -p 0:80".repeat(count);
        for (ports, cause) in [
            ("-p 2001:80 -p 2000:80", "127.0.0.1:2000: Address already in use"),
            ("-p 2001:80 -p 2001:81", "127.0.0.1:2001: Address already in use"),
            ("-p 192.0.2.1:2001:80", "192.0.2.1:2001"),
            (&many(129), "at most 128"),
        ] {
            // It would find that this root is missing next.
            let refusal = workspace.refusal(&format!("calve run -d --rootfs absent {ports}"))?;
            assert_mentions(&refusal, &[cause]);
        }
        workspace.sh(&format!(
            "calve clone snap -d --name $TAG {}; calve suspend $TAG; calve resume $TAG",
            many(128)
        ))?;
        assert_mentions(&workspace.refusal("calve port $TAG --add 0:80")?, &["at most 128"]);
        assert!(is_served(&workspace.sh("calve port $TAG 80 | tail -1")?)?);

        let builder = workspace.adopt(Builder::from_snapshot(workspace.scratch.path("snap")))?;
        let pool = Pool::start(&builder, 1)?;
        let info = builder.publish("127.0.0.1:0".parse()?, 80).start()?.detach()?;
        assert!(info.is_from_pool && is_served(&info.published[0].0.to_string())?);
        drop(pool);
        let refusal = Home::at(&workspace.home)?.open(&info.name)?.connect(80, None);
        let is_unsupported = |cause: &std::io::Error| cause.kind() == ErrorKind::Unsupported;
        assert!(
            matches!(&refusal, Err(Error::Guest(cause)) if is_unsupported(cause)),
            "{refusal:?}"
        );
        Ok(())
    })
}
