//! The names of Linux's signals.

/// From number 1 on.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
/// As glibc and Docker number the real-time signals.
const RTMIN: u8 = 34;
const RTMAX: u8 = 64;

/// The signal that an image's `StopSignal` names, such as `SIGQUIT`, `3` or `SIGRTMIN+3`.
pub fn parse_signal(text: &str) -> Option<u8> {
    let upper = text.trim().to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let offset = |rest: &str| if rest.is_empty() { Some(0) } else { rest.parse::<i8>().ok() };
    let number = match name.split_at_checked(5) {
        Some(("RTMIN", rest)) => RTMIN.checked_add_signed(offset(rest)?),
        Some(("RTMAX", rest)) => RTMAX.checked_add_signed(offset(rest)?),
        _ => (1..).zip(NAMES).find(|it| it.1 == name).map(|it| it.0).or(name.parse().ok()),
    };
    number.filter(|number| (1..=RTMAX).contains(number))
}

#[cfg(test)]
mod tests {
    use super::parse_signal;

    #[test]
    fn a_signal_is_a_name_a_number_or_a_real_time_offset() {
        let good = ["SIGQUIT", "winch", "SIGPWR", "9", "SIGRTMIN+3", "RTMAX-1", "SIGRTMIN"];
        assert_eq!(good.map(parse_signal), [3, 28, 30, 9, 37, 63, 34].map(Some));
        assert_eq!(["", "0", "65", "SIGRTMAX+1", "SIGNONE", "ééé"].map(parse_signal), [None; 6]);
    }
}
