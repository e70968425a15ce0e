//! Carries out the supervisor's requests.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use calve_protocol::control::Reply;
use calve_protocol::network::NetRequest;
use calve_protocol::{During, Error, Fd, Result, channel};
use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::net::TcpListener;
use tokio::task::spawn_local;

use crate::egress::Egress;
use crate::group::Group;
use crate::readiness::watch;
use crate::stack::{Stack, relay};

/// How long a listener rests after a failure, such as the lack of an fd.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Returns once the supervisor has gone.
pub(crate) async fn serve(
    socket: UnixStream,
    stack: Stack,
    egress: Rc<Egress>,
    group: Option<Rc<Group>>,
) -> io::Result<()> {
    let watched = watch(OwnedFd::from(socket.try_clone()?), Interest::READABLE)?;
    let peek =
        |_: &_| Ok(rustix::net::recv(&socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT)?);
    loop {
        // The supervisor sends a message whole, so once it has begun this does not block for long.
        watched.async_io(Interest::READABLE, peek).await?;
        let request = channel::receive(&socket)?;
        let reply: Reply<()> =
            carry_out(request, &stack, &egress, group.as_ref()).map_err(Into::into);
        channel::send(&socket, &reply)?;
    }
}

fn carry_out(
    request: NetRequest,
    stack: &Stack,
    egress: &Egress,
    group: Option<&Rc<Group>>,
) -> Result<()> {
    match request {
        NetRequest::Link(peer) => {
            let group = group.ok_or(Error::UnexpectedAnswer)?;
            group.add(peer).during(|| "watch the link to another member")?;
        }
        NetRequest::SetPolicy(policy) => egress.set_policy(policy),
        NetRequest::Listen { listener, guest_port } => {
            let listener = adopt(listener).during(|| "listen on a published port")?;
            spawn_local(pass_connections(listener, guest_port, stack.clone()));
        }
    }
    Ok(())
}

fn adopt(listener: Fd) -> io::Result<TcpListener> {
    let listener = std::net::TcpListener::from(OwnedFd::from(listener.into_file()?));
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

async fn pass_connections(listener: TcpListener, guest_port: u16, stack: Stack) {
    loop {
        let caller = match listener.accept().await {
            Ok((caller, _)) => caller,
            // The supervisor has closed the port.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let stack = stack.clone();
        spawn_local(async move {
            match stack.connect(guest_port).await {
                Ok(guest) => relay(guest, caller).await,
                Err(_) => {
                    _ = rustix::net::sockopt::set_socket_linger(&caller, Some(Duration::ZERO))
                }
            }
        });
    }
}
