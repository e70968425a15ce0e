//! `calve images`

use std::io::{self, Write};
use std::time::SystemTime;

use anyhow::Result;
use calve_sandbox::{Home, ImageInfo};
use serde_json::{Value, json};

use crate::output::table;
use crate::status;

/// List the images that were built on this host or pulled to it
#[derive(clap::Args)]
#[command(after_help = "\
SIZE is that of an image's layers, which it may share with other images.

Example:
  calve images --json | jq -r '.[] | select(.built) | .name'")]
pub(super) struct Args {
    /// Print a JSON array, with each image's configuration
    #[arg(long)]
    json: bool,
    /// Print only the names
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let images = Home::from_env()?.images()?;
    if args.json {
        writeln!(io::stdout(), "{}", images.iter().map(to_json).collect::<Value>())?;
    } else if args.quiet {
        images.iter().try_for_each(|image| writeln!(io::stdout(), "{}", image.name))?;
    } else {
        let mut rows = vec![["NAME", "ID", "SOURCE", "AGE", "SIZE"].map(String::from)];
        for ImageInfo { name, id, created, is_built, layer_bytes, .. } in images {
            let id = id.trim_start_matches("sha256:").chars().take(12).collect();
            let source = if is_built { "built" } else { "pulled" };
            rows.push([name, id, source.into(), table::age(created), table::size(layer_bytes)]);
        }
        table::print(&rows)?;
    }
    Ok(status::SUCCESS)
}

fn to_json(image: &ImageInfo) -> Value {
    let created = image.created.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    json!({
        "name": image.name,
        "id": image.id,
        "built": image.is_built,
        "created": created.as_secs(),
        "layer_bytes": image.layer_bytes,
        "entrypoint": image.entrypoint,
        "command": image.command,
        "env": image.env,
        "workdir": image.workdir,
        "user": image.user,
        "ports": image.ports,
        "labels": image.labels,
    })
}
