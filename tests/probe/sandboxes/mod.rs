//! Sandboxes of the probe guest, which stands in for the agent.

mod batches;
mod caches;
mod cgroups;
mod chains;
mod clones;
mod commands;
mod confinement;
mod forks;
mod home;
mod kills;
mod library;
mod life;
mod pools;
mod ports;
mod races;
mod rules;
mod secrets;
mod settings;
mod spellings;
mod teardown;
mod tmpfs;
mod usage;
mod working_sets;

/// What the probe guest prints for `sum 4` in `Workspace::with_snapshot`'s snapshot.
fn stamped_sum() -> String {
    let mut arena = calve_probe::Arena::default();
    arena.stamp(4, 7);
    format!("= {:x}", arena.sum(4))
}
