//! What a build tells its caller as it goes.

/// Something that a user may want to see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A step that changes files begins, or its result was found in the cache.
    Step {
        /// The name of its stage, which is empty if the Dockerfile has only one.
        stage: &'a str,
        /// Its place among the steps of the stage, from 1.
        number: usize,
        /// How many steps the stage has.
        count: usize,
        /// Its instruction on one line, without any heredoc.
        text: &'a str,
        /// Whether it does not have to run.
        is_cached: bool,
    },
    /// A command in the guest wrote this to either stream, so it may hold anything.
    Output(&'a [u8]),
    /// Slow work is under way.
    Progress {
        /// What it is, such as `downloading`.
        activity: &'a str,
        /// How far it has come.
        done_bytes: u64,
        /// How far it has to go, or 0 if that is not known.
        total_bytes: u64,
    },
    /// The build goes on, but may not do what was meant.
    Warning(&'a str),
}

/// Gets each event.
pub type Report<'a> = dyn FnMut(Event<'_>) + 'a;

/// Passes on the progress of the image cache.
pub(crate) fn of_cache(report: &mut Report) -> impl FnMut(calve_image::Phase, u64, u64) {
    |phase, done_bytes, total_bytes| {
        let activity = match phase {
            calve_image::Phase::Wait => "waiting for another command",
            calve_image::Phase::Download => "downloading",
            calve_image::Phase::Unpack => "unpacking",
            calve_image::Phase::Store => "storing",
        };
        report(Event::Progress { activity, done_bytes, total_bytes });
    }
}

/// Passes on the progress of a sandbox's start.
pub(crate) fn of_start(report: &mut Report) -> impl FnMut(calve_sandbox::Progress) {
    |calve_sandbox::Progress { done_bytes, total_bytes, .. }| {
        report(Event::Progress { activity: "making a root disk", done_bytes, total_bytes });
    }
}
