//! Sizes and durations as people type them, in this crate's variables and in calve's flags.

use std::time::Duration;

/// Parses `512M`, `1g`, `1.5GiB` or `2 GB` into MiB. Units are binary, and a bare number is MiB.
pub fn parse_mib(text: &str) -> Result<u64, String> {
    let (number, unit) = split_unit(text);
    let mib_in_unit = match unit.as_str() {
        "k" | "kb" | "kib" => Some(1.0 / 1024.0),
        "" | "m" | "mb" | "mib" => Some(1.0),
        "g" | "gb" | "gib" => Some(1024.0),
        "t" | "tb" | "tib" => Some(1024.0 * 1024.0),
        _ => None,
    };
    match number.zip(mib_in_unit).map(|(number, unit)| number * unit) {
        None => Err("expected a size such as 512M, 1g or 2GiB".into()),
        Some(mib) if mib > f64::from(u32::MAX) => Err("it is too large".into()),
        Some(mib) if mib < 1.0 || mib.fract() != 0.0 => {
            Err("it must be a whole number of MiB, and at least 1".into())
        }
        Some(mib) => Ok(mib as u64),
    }
}

/// Parses `500K`, `1.5MiB/s` or `1g` into bytes a second. Units are binary, and one is needed.
pub fn parse_rate(text: &str) -> Result<u64, String> {
    let (number, unit) = split_unit(text);
    let shift = match unit.strip_suffix("/s").unwrap_or(&unit) {
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let rate = number.zip(shift).map(|(number, shift)| (number * f64::from(1 << shift)) as u64);
    rate.filter(|&rate| rate > 0)
        .ok_or_else(|| "expected bytes a second with a unit, such as 500K, 50M or 1G".into())
}

/// Parses `500ms`, `30s`, `1.5m`, `2h`, `1d` or a sum such as `1h30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = match split_unit(text) {
        (number, unit) if unit.is_empty() => number,
        _ => seconds_in_terms(text.trim()),
    };
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a time above zero, such as 500ms, 30s, 5m or 1h30m".into())
}

/// Each term needs a unit, since `1h30` could mean seconds or minutes.
fn seconds_in_terms(mut text: &str) -> Option<f64> {
    let mut seconds = 0.0;
    while !text.is_empty() {
        let unit_start = text.find(|c: char| c.is_ascii_alphabetic())?;
        let unit_len = text[unit_start..].bytes().take_while(u8::is_ascii_alphabetic).count();
        let (term, rest) = text.split_at(unit_start + unit_len);
        let (number, unit) = split_unit(term);
        let seconds_in_unit = match unit.as_str() {
            "ms" => 0.001,
            "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            "d" => 86_400.0,
            _ => return None,
        };
        seconds += number? * seconds_in_unit;
        text = rest;
    }
    Some(seconds)
}

fn split_unit(text: &str) -> (Option<f64>, String) {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    (number.parse().ok(), unit.trim_start().to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_have_units() {
        for text in ["90", "90s", "1.5m", "1.5 min", "90000ms", "0.025H", "1m30s", "0h 1min 30s"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "-1s", "1y", "1m30", "1m-1s", "1ms s", "99999999999999999999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_rate_is_in_bytes_and_needs_a_unit() {
        for text in ["1536K", "1.5m", "1.5 MiB/s"] {
            assert_eq!(parse_rate(text), Ok(1536 << 10), "{text}");
        }
        for text in ["", "100", "0M", "-1M", "10Mbit", "10mbps", "1,5M"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn usual_spellings_agree() {
        for text in ["1536", "1536M", "1536mb", "1536 MiB", "1.5g", "1.5GiB", "1572864K"] {
            assert_eq!(parse_mib(text), Ok(1536), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "M", "0", "-1G", "1,5G", "1e3", "512B", "0.3G", "18446744073709551616G"] {
            assert!(parse_mib(text).is_err(), "{text}");
        }
    }
}
