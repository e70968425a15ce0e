//! The names of signals.

use anyhow::{Context, Result};

const NAMES: [(&str, i32); 13] = [
    ("HUP", libc::SIGHUP),
    ("INT", libc::SIGINT),
    ("QUIT", libc::SIGQUIT),
    ("ABRT", libc::SIGABRT),
    ("KILL", libc::SIGKILL),
    ("USR1", libc::SIGUSR1),
    ("USR2", libc::SIGUSR2),
    ("ALRM", libc::SIGALRM),
    ("TERM", libc::SIGTERM),
    ("CONT", libc::SIGCONT),
    ("STOP", libc::SIGSTOP),
    ("TSTP", libc::SIGTSTP),
    ("WINCH", libc::SIGWINCH),
];

pub(super) fn parse(text: &str) -> Result<i32> {
    let upper = text.to_ascii_uppercase();
    let named = NAMES.iter().find(|(name, _)| *name == upper.strip_prefix("SIG").unwrap_or(&upper));
    let number = named.map(|&(_, number)| number).or_else(|| text.parse().ok());
    number.filter(|number| (1..=64).contains(number)).with_context(|| {
        format!("give a number from 1 to 64, or one of {}", NAMES.map(|(name, _)| name).join(", "))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_signal_is_a_name_in_any_case_or_a_number() {
        let parsed =
            ["HUP", "sigkill", "34", "0", "65", "SIG", "-9"].map(|it| super::parse(it).ok());
        assert_eq!(parsed, [Some(1), Some(9), Some(34), None, None, None, None]);
    }
}
