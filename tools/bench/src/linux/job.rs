//! The jobs of `worker.py`, and their answers, worked out apart from any guest.

use anyhow::Result;

use crate::subject::check;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Job {
    Ping,
    Small,
    Large,
    Numpy,
}

impl Job {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ping => "ping",
            Self::Small => "small",
            Self::Large => "large",
            Self::Numpy => "numpy",
        }
    }

    /// This takes milliseconds, so call it once the clock has stopped.
    pub(super) fn check(self, answers: &[u64]) -> Result<()> {
        let expected = self.answer();
        answers.iter().try_for_each(|&answer| check(self.name(), answer, expected))
    }

    fn answer(self) -> u64 {
        let digits = |number: u64| u64::from(number.checked_ilog10().unwrap_or(0)) + 1;
        match self {
            Self::Ping => 1,
            // In JSON each row is `[N, "TEXT"], `. The outer brackets replace the last separator.
            Self::Small => (0..200).map(|n| digits(n) + 3 * digits(n * 997) + 8).sum(),
            Self::Large => (0..200_000).map(|n| 3 * digits(n)).sum(),
            Self::Numpy => {
                (0..500_000_u64).map(|n| (n * 7919 % 1000).abs_diff(500).pow(2) * (n % 500)).sum()
            }
        }
    }
}

/// What a guest's Python has loaded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Worker {
    Plain,
    Numpy,
}

impl Worker {
    /// The last argument of `worker.py`.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Numpy => "numpy",
        }
    }

    pub(super) fn jobs(self) -> &'static [Job] {
        match self {
            Self::Plain => &[Job::Ping, Job::Small, Job::Large],
            Self::Numpy => &[Job::Numpy],
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// The host need not have NumPy, so only the benchmark itself runs that job.
    #[test]
    fn the_workers_answers_pass_and_others_do_not() -> Result<()> {
        for job in Worker::Plain.jobs() {
            let script = format!("import worker; print(worker.plain_jobs()['{}']())", job.name());
            let mut python = Command::new("python3");
            python.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-B", "-c", &script]);
            let output = python.output()?;
            assert!(output.status.success(), "{output:?}");
            let answer = str::from_utf8(&output.stdout)?.trim_end().parse()?;
            job.check(&[answer])?;
            assert!(job.check(&[answer, answer + 1]).is_err());
        }
        Ok(())
    }
}
