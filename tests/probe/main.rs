//! Tests that run the probe guest, which works on any KVM.

mod api;
mod attachments;
mod boot;
mod cgroups;
mod compatibility;
mod config_file;
mod confinement;
mod console;
mod cpu_config;
mod cpus;
mod demo;
mod devices;
#[allow(clippy::duplicate_mod, reason = "the same tests run on the other transport")]
#[path = "devices/mod.rs"]
mod devices_on_pci;
mod diffs;
mod doctor;
mod dump;
mod faults;
mod firmware;
mod flags;
mod gdb;
mod groups;
mod http;
mod jailer;
mod kernel_install;
mod kernels;
mod library;
mod logging;
mod manual;
mod memory_file;
mod metadata;
mod metrics;
mod network_process;
mod openapi;
mod outcomes;
mod power;
mod publishing;
mod run;
mod sandboxes;
mod serve;
mod state_file;
mod stores;
mod time;
mod userfault;
mod vcpus;
