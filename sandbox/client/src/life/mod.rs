//! The operations that save a sandbox in its own directory, and give it a new VM from there.

mod attendant;
mod checkpoints;
mod doorway;
mod ports;
mod secrets;
mod stopped;
mod suspend;
mod transition;

pub use self::checkpoints::Checkpoint;
