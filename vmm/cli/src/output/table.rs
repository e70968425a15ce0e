//! Tables for people to read, and the sizes and ages in their cells.

use std::io::{self, Write};
use std::time::SystemTime;

/// Prints rows in aligned columns.
pub(crate) fn print<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> io::Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; COLUMNS] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let mut out = io::stdout().lock();
    for row in rows {
        // A guest can make a cell wider than `format!` will pad.
        let (mut line, mut padding) = (String::new(), 0);
        for (cell, width) in row.iter().zip(widths) {
            line.extend(std::iter::repeat_n(' ', padding));
            line.push_str(cell);
            padding = width + 2 - cell.chars().count();
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

pub(crate) fn age(since: SystemTime) -> String {
    match since.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}
