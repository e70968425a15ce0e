//! Why a guest was refused, and the log that tells its user.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::io::{PipeWriter, Write};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use calve_protocol::network::policy::{Class, Rule};

/// Within this long, a line is logged only once, and only [`MAX_LINES`] are.
const PERIOD: Duration = Duration::from_secs(1);
const MAX_LINES: usize = 100;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Denial {
    #[error("--deny {0}")]
    Rule(Rule),
    #[error("no rule allows it")]
    Unlisted,
    #[error("it is {}", .0.description())]
    Closed(Class),
    #[error("the gateway serves only DNS")]
    Gateway,
    #[error("it names no host; allow NAME:PORT, or on ports 80 and 443 the address")]
    Nameless,
    #[error("QUIC would get round the rules for names, the secrets or the proxy; use TCP")]
    Quic,
    #[error("its ClientHello or request is malformed, too long or unfinished")]
    Malformed,
    #[error("calve does not pass this HTTP method on")]
    Method,
}

/// Lines for the supervisor, which stores them.
pub(crate) struct DenialLog {
    /// It does not block. What does not fit is counted.
    pipe: PipeWriter,
    period: RefCell<Period>,
}

#[derive(Default)]
struct Period {
    lines: HashSet<String>,
    left_out: u64,
}

impl DenialLog {
    pub(super) fn new(pipe: PipeWriter) -> Rc<Self> {
        Rc::new(Self { pipe, period: RefCell::default() })
    }

    pub(crate) fn denied(self: &Rc<Self>, protocol: &str, what: impl Display, why: &Denial) {
        self.add(format!("denied {protocol} {what}: {why}"));
    }

    /// For a failure that is calve's or its proxy's, and that the guest would see only as a reset.
    pub(crate) fn failed(self: &Rc<Self>, protocol: &str, what: impl Display, why: impl Display) {
        self.add(calve_protocol::printable(format!("failed {protocol} {what}: {why}")));
    }

    fn add(self: &Rc<Self>, line: String) {
        let mut period = self.period.borrow_mut();
        if period.lines.contains(&line) {
            return;
        }
        if period.lines.is_empty() {
            tokio::task::spawn_local(self.clone().end_period());
        }
        if period.lines.len() == MAX_LINES {
            period.left_out += 1;
            return;
        }
        period.left_out += u64::from(!self.write(&line));
        period.lines.insert(line);
    }

    async fn end_period(self: Rc<Self>) {
        tokio::time::sleep(PERIOD).await;
        let left_out = self.period.take().left_out;
        if left_out > 0 && !self.write(&format!("{left_out} more are not listed")) {
            self.period.borrow_mut().left_out = left_out;
        }
    }

    /// A line is shorter than `PIPE_BUF`, so it is written whole or not at all.
    fn write(&self, line: &str) -> bool {
        let time = humantime::format_rfc3339_seconds(SystemTime::now());
        (&self.pipe).write_all(format!("{time} {line}\n").as_bytes()).is_ok()
    }
}
