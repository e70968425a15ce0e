//! Samples, and their medians as a table or as JSON.

use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub(crate) enum Unit {
    Millis,
    Micros,
    MibPerSecond,
    PerSecond,
    Count,
    Kib,
    Mib,
}

impl Unit {
    fn symbol(self) -> &'static str {
        match self {
            Self::Millis => "ms",
            Self::Micros => "µs",
            Self::MibPerSecond => "MiB/s",
            Self::PerSecond => "/s",
            Self::Count => "",
            Self::Kib => "KiB",
            Self::Mib => "MiB",
        }
    }

    /// How many times better `ours` is than `theirs`.
    fn advantage(self, ours: f64, theirs: f64) -> f64 {
        if matches!(self, Self::MibPerSecond | Self::PerSecond) {
            ours / theirs
        } else {
            theirs / ours
        }
    }
}

struct Row {
    name: String,
    unit: Unit,
    /// Sorted, and never empty.
    values: Vec<f64>,
}

impl Row {
    fn median(&self) -> f64 {
        let count = self.values.len();
        self.values[(count - 1) / 2].midpoint(self.values[count / 2])
    }

    fn range(&self) -> (f64, f64) {
        (self.values[0], self.values[self.values.len() - 1])
    }
}

/// One VMM's rows, in the order in which they were first measured.
#[derive(Default)]
pub(crate) struct Samples(Vec<Row>);

impl Samples {
    pub(crate) fn add(&mut self, name: &str, unit: Unit, value: f64) {
        match self.0.iter_mut().find(|row| row.name == name) {
            Some(row) => {
                row.values.insert(row.values.partition_point(|&other| other < value), value)
            }
            None => self.0.push(Row { name: name.into(), unit, values: vec![value] }),
        }
    }

    pub(crate) fn median(&self, name: &str) -> Option<f64> {
        self.get(name).map(Row::median)
    }

    fn get(&self, name: &str) -> Option<&Row> {
        self.0.iter().find(|row| row.name == name)
    }
}

/// Each VMM's name and samples. The first has every row, and the second is its peer.
type Columns<'a> = [(&'a str, &'a Samples)];

fn ratio(ours: &Row, columns: &Columns) -> Option<f64> {
    let theirs = columns.get(1)?.1.get(&ours.name)?;
    Some(ours.unit.advantage(ours.median(), theirs.median()))
}

/// How many times better the first VMM is, in each row that the peer has too.
pub(crate) fn ratios<'a>(columns: &Columns<'a>) -> Vec<(&'a str, f64)> {
    columns[0].1.0.iter().filter_map(|row| Some((&*row.name, ratio(row, columns)?))).collect()
}

pub(crate) fn table(columns: &Columns) -> String {
    let mut text = format!("{:<44}", "median (min..max)");
    text.extend(columns.iter().map(|(name, _)| format!("{name:>28}")));
    if columns.len() > 1 {
        text += "  times better";
    }
    for row in &columns[0].1.0 {
        text += &format!("\n{:<44}", format!("{}, {}", row.name, row.unit.symbol()));
        for (_, samples) in columns {
            let cell = samples.get(&row.name).map_or("-".into(), |row| {
                let (min, max) = row.range();
                format!("{:.2} ({min:.1}..{max:.1})", row.median())
            });
            text += &format!("{cell:>28}");
        }
        text.extend(ratio(row, columns).map(|ratio| format!("{ratio:>14.2}")));
    }
    text
}

pub(crate) fn json(columns: &Columns) -> String {
    let rows = columns[0].1.0.iter().map(|row| {
        let mut entry = json!({"row": row.name, "unit": row.unit.symbol()});
        for (name, samples) in columns {
            if let Some(row) = samples.get(&row.name) {
                let ((min, max), count) = (row.range(), row.values.len());
                entry[name] =
                    json!({"median": row.median(), "min": min, "max": max, "samples": count});
            }
        }
        if let Some(ratio) = ratio(row, columns) {
            entry["times_better"] = ratio.into();
        }
        entry
    });
    format!("{:#}", rows.collect::<Value>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compares_medians_where_the_peer_has_the_row() {
        let (mut ours, mut theirs) = (Samples::default(), Samples::default());
        [9.0, 1.0, 3.0, 2.0].into_iter().for_each(|value| ours.add("boot", Unit::Millis, value));
        ours.add("jailed", Unit::Millis, 1.0);
        theirs.add("boot", Unit::Millis, 5.0);
        let rows: Value = json(&[("calve", &ours), ("peer", &theirs)]).parse().unwrap();
        assert_eq!(rows[0]["calve"], json!({"median": 2.5, "min": 1.0, "max": 9.0, "samples": 4}));
        assert_eq!(rows[0]["times_better"], 2.0);
        assert_eq!(rows[1].get("times_better"), None);
    }
}
