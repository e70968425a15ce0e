//! Takes the guest's flows to their destinations.

use std::net::IpAddr;
use std::rc::Rc;

use calve_protocol::Subnet;
use calve_protocol::network::GATEWAY_V6;
use tokio::net::TcpStream;

use crate::stack::{Flow, relay, relay_ping, relay_udp};

pub(crate) struct Egress {
    subnet: Subnet,
}

impl Egress {
    pub(crate) fn new(subnet: Subnet) -> Self {
        Self { subnet }
    }

    pub(crate) async fn serve(self: Rc<Self>, flow: Flow) {
        match flow {
            Flow::Tcp(request) if self.allows(request.destination().ip()) => {
                if let Ok(host) = TcpStream::connect(request.destination()).await
                    && let Ok(guest) = request.accept().await
                {
                    relay(guest, host).await;
                }
            }
            Flow::Udp(flow) if self.allows(flow.destination().ip()) => {
                let to = flow.destination();
                relay_udp(flow, to).await;
            }
            Flow::Ping(flow) if self.allows(flow.destination().ip()) => {
                let to = flow.destination().ip();
                relay_ping(flow, to).await;
            }
            Flow::Tcp(_) => {}
            Flow::Udp(flow) | Flow::Ping(flow) => flow.refuse(),
        }
    }

    fn allows(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        !address.is_loopback() && address != self.subnet.gateway() && address != GATEWAY_V6
    }
}
