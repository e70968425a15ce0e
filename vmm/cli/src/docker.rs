//! Tips for those of Docker's commands and flags that calve spells differently, or lacks.

use clap::error::{ContextKind, ContextValue, ErrorKind};

const COMMANDS: &[(&[&str], &str)] = &[
    (&["stop", "kill"], "`calve rm` ends a sandbox, and `calve suspend` keeps it for later"),
    (&["pause", "unpause"], "use `calve suspend` and `calve resume`"),
    (&["create"], "use `calve run -d`"),
    (&["commit"], "`calve snapshot` saves a sandbox"),
    (&["attach"], "use `calve logs -f`, or `calve exec -t NAME -- sh`"),
    (&["top"], "use `calve stats`, or `calve process ls`"),
    (&["login", "logout"], "calve uses the logins of `docker login` and `podman login`"),
    (&["ls", "list", "container"], "`calve ps` lists the sandboxes"),
    (&["info"], "`calve doctor` describes this host"),
];

const FLAGS: &[(&[&str], &str)] = &[
    (&["--hostname"], "--name sets the hostname"),
    (&["--mount"], "use --share HOST:GUEST[:ro]"),
    (&["--env-file"], "give each variable with --env; a name alone passes on your own value"),
    (&["--expose", "-P"], "use --publish PORT:GUEST_PORT"),
    (
        &["--privileged", "--cap-add", "--security-opt"],
        "leave it out: root has all rights in a guest",
    ),
    (&["--init"], "leave it out: calve's agent reaps orphaned processes"),
    (&["--platform"], "a guest always has the host's architecture"),
    (&["--gpus", "--device"], "a guest cannot have the host's devices"),
    (&["--restart"], "calve restarts nothing by itself; `calve start` boots a stopped sandbox"),
    (&["--tail"], "pipe the output into `tail`"),
    (&["--format"], "use --json"),
];

/// Puts a tip in place of the parser's guess at a similar word, which would mislead.
pub(crate) fn with_tip(mut error: clap::Error) -> clap::Error {
    let (tips, word, guess) = match error.kind() {
        ErrorKind::UnknownArgument => (FLAGS, ContextKind::InvalidArg, ContextKind::SuggestedArg),
        ErrorKind::InvalidSubcommand => {
            (COMMANDS, ContextKind::InvalidSubcommand, ContextKind::SuggestedSubcommand)
        }
        _ => return error,
    };
    let Some(ContextValue::String(word)) = error.get(word) else { return error };
    let is_of_subcommand = error.kind() == ErrorKind::InvalidSubcommand
        && std::env::args_os().nth(1).is_none_or(|first| first != **word);
    let tip = tips.iter().find(|(words, _)| words.contains(&word.as_str()));
    if let Some(&(_, tip)) = tip.filter(|_| !is_of_subcommand) {
        error.remove(guess);
        // Its usage line would show the guess too.
        error.remove(ContextKind::Usage);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
