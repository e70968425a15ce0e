//! Tests that need a standard KVM, or a kernel that is thrown away afterwards.

mod builds;
mod clients;
mod clones;
mod debugging;
mod devices;
mod generations;
mod groups;
mod guest;
mod lab_only;
mod manual;
mod metadata;
mod network;
mod releases;
mod run;
mod sandboxes;
mod services;
mod shares;
mod uniqueness;
mod unprivileged;
mod usage;
mod workbench;
