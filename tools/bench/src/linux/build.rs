//! `calve build` from an empty cache, and again with nothing changed.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::commands::text;
use super::home::Home;
use super::setup::{Program, Setup};
use crate::report::{Samples, Unit};

const DOCKERFILE: &str = r#"FROM scratch
ADD root.tar /
WORKDIR /app
RUN python3 -c "import numpy; numpy.save('table', numpy.arange(1 << 20))"
CMD ["python3"]
"#;

/// `archive` is a root file system with Python and NumPy.
pub(super) fn measure(program: &Program, setup: &Setup, archive: &Path) -> Result<Samples> {
    let (context, kernel) = (program.directory.join("context"), setup.bzimage());
    fs::create_dir(&context)?;
    fs::copy(archive, context.join("root.tar"))?;
    fs::write(context.join("Dockerfile"), DOCKERFILE)?;
    let build = ["build", "-t", "app", "--kernel", text(&kernel)?, text(&context)?];
    let mut samples = Samples::default();
    for _ in 0..setup.slow_rounds() {
        let home = Home::new(program)?;
        let ((first_id, first), (second_id, second)) = (home.time(&build)?, home.time(&build)?);
        ensure!(first_id == second_id, "the second build made another image");
        samples.add("first build", Unit::Millis, first);
        samples.add("rebuild with nothing changed", Unit::Millis, second);
    }
    fs::remove_dir_all(context)?;
    Ok(samples)
}
