//! Tables for people to read, and the sizes and ages in their cells.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

/// Prints rows in aligned columns.
pub(crate) fn print(rows: &[impl AsRef<[String]>]) -> io::Result<()> {
    let rows = Vec::from_iter(rows.iter().map(AsRef::as_ref));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let columns = rows.first().map_or(0, |row| row.len());
    let widths = Vec::from_iter((0..columns).map(|column| width(column).unwrap_or(0)));
    let mut out = io::stdout().lock();
    for row in rows {
        // A guest can make a cell wider than `format!` will pad.
        let (mut line, mut padding) = (String::new(), 0);
        for (cell, width) in row.iter().zip(&widths) {
            line.extend(std::iter::repeat_n(' ', padding));
            line.push_str(cell);
            padding = width + 2 - cell.chars().count();
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

pub(crate) fn age(since: SystemTime) -> String {
    duration(since.elapsed().unwrap_or_default())
}

pub(crate) fn duration(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}

/// In the largest binary unit of which there is one.
pub(crate) fn size(bytes: u64) -> String {
    let (shift, unit) = match bytes.checked_ilog2() {
        None | Some(..10) => return bytes.to_string(),
        Some(..20) => (10, 'K'),
        Some(..30) => (20, 'M'),
        Some(_) => (30, 'G'),
    };
    format!("{:.1}{unit}", bytes as f64 / f64::from(1 << shift))
}
