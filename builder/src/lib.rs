//! Builds a Dockerfile into an image, with no Docker and no root. `docs/guides/builds.md` is the
//! user's guide.
//!
//! ```no_run
//! use calve_builder::Build;
//! use calve_sandbox::Builder;
//!
//! let image = Build::new("./app").tag("app").run(&mut |_| {})?;
//! let sandbox = calve_builder::warm_up(&Builder::from_image(image.id()), None, None, &mut |_| {})?;
//! sandbox.snapshot("app.snap")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An image is a configuration and a stack of layers, each a tar archive in the image cache. A
//! build first plans every step, so that a faulty Dockerfile runs nothing. Each step then adds a
//! layer, unless the cache has one from the same step on the same layers.
//!
//! This crate runs in the user's process. It writes the layers of COPY, ADD and WORKDIR itself. A
//! RUN runs in a sandbox, whose guest sends back a layer that is as hostile as one from a registry:
//! it is only ever unpacked into an image. No path in a Dockerfile leads out of the context.

mod build;
mod chmod;
mod context;
mod copy;
mod dockerfile;
mod error;
mod event;
mod execute;
mod key;
mod paths;
mod pattern;
mod plan;
mod select;
mod source;
mod step;
mod text;
mod users;
mod vm;
mod warm;

pub use build::{Build, Built};
pub use error::{Error, Result};
pub use event::{Event, Report};
pub use warm::warm_up;
