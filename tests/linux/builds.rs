//! `calve build` with RUN steps. `builder/tests` has the builds that need no guest.

use calve_tests::manual::follow;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use crate::network::internet::with_internet;
use crate::sandboxes::python;

const DOCKERFILE: &str = r##"FROM scratch AS base
COPY busybox /bin/
COPY <<passwd <<group /etc/
root:x:0:0::/root:/bin/sh
app:x:1000:100::/home/app:/bin/sh
passwd
users:x:100:
group
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN mkdir -p /out/gone/sub /out/kept && echo old | tee /out/edited >/out/gone/sub/file \
 && chown app /out && (sleep 1d >/dev/null 2>&1 &)

FROM base
ARG WORD=default
ENV GREETING="hello $WORD"
RUN rm -r /out/gone; echo new >>/out/edited; ln /out/edited /out/link; chmod 4754 /out/link; \
    mkfifo /out/fifo; (sleep 1d >/dev/null 2>&1 &)
RUN --mount=source=note,target=/mnt/note --mount=type=cache,target=/cache \
    --mount=type=tmpfs,target=/out/kept \
    cp /mnt/note /cache && touch /out/kept/hidden && ! touch /mnt/note && ! pidof sleep
RUN --mount=type=cache,target=/cache cp /cache/note /out/note
RUN wget -qO /out/fetched a.test/page && ! nc -w 5 lan.test 22
COPY --chown=app late /out/
USER app
WORKDIR /home/app
RUN <<EOF
#!/bin/sh -e
echo "$GREETING $WORD $(id -un) $PWD $HOME $(cat /out/late)" >/out/script
EOF
SHELL ["/bin/sh", "-ec"]
RUN cat <<ONE >/out/heredoc
$WORD
ONE
ENTRYPOINT ["sh", "-ec"]
CMD ["cd /out; stat -c '%n %a %u:%g %h' edited fifo late script; cat edited fetched heredoc note \
script; echo * kept/* /mnt* /cache* ${WORD-unset} $GREETING"]
"##;

const FILES: &str = "edited 4754 0:0 2
fifo 644 0:0 1
late 644 1000:1000 1
script 644 1000:100 1
old
new
page
given
noted
hello given given app /home/app /home/app one
edited fetched fifo heredoc kept late link note script kept/* /mnt* /cache* unset hello given";

const BUILD: &str = "calve build --mem 128M --cpus 1 --pull=never";

/// Gives a workspace an image cache of its own, and a context `app` with busybox.
fn prepare(workspace: &Workspace) -> Result<()> {
    workspace.sh("umask 022; rm home/images; mkdir app; cp /bin/busybox app").map(drop)
}

/// The steps in a build's log that were not cached.
fn steps_that_ran(log: &str) -> Vec<&str> {
    let steps = log.lines().filter(|line| line.starts_with('[') && !line.ends_with("(cached)"));
    steps.filter_map(|line| line.split_once(']')).map(|(place, _)| &place[1..]).collect()
}

#[test]
fn a_user_without_rights_builds_what_docker_documents_and_rebuilds_from_the_change() -> Result<()> {
    require!(StandardKvm, Root, Python);
    with_internet(|internet| {
        let workspace = internet.workspace()?;
        prepare(&workspace)?;
        internet.publish("/page", "page\n");
        workspace.scratch.file("app/Dockerfile", DOCKERFILE)?;
        workspace.sh("umask 022; echo noted >app/note; echo one >app/late")?;
        let build = format!("{BUILD} -t app --build-arg WORD=given app");
        let run = "calve run --mem 128M --pull never --image app";
        let first = workspace.exits_with(0, &build)?;
        assert_eq!(workspace.sh(run)?, FILES);
        let seen = internet.seen();
        assert!(!seen.iter().any(|entry| entry.ends_with(":22 connection")), "{seen:?}");

        let saved_on_windows = format!("\u{feff}{}", DOCKERFILE.replace('\n', "\r\n"));
        workspace.scratch.file("app/Dockerfile", saved_on_windows.replace("\nRUN ", "\nrun "))?;
        let again = workspace.exits_with(0, &build)?;
        assert_eq!((steps_that_ran(&again.stderr), again.stdout), (vec![], first.stdout));

        let changed = workspace.exits_with(0, &format!("echo two >app/late; {build}"))?;
        let last_steps = ["stage-1 5/8", "stage-1 6/8", "stage-1 7/8", "stage-1 8/8"];
        assert_eq!(steps_that_ran(&changed.stderr), last_steps);
        assert_eq!(workspace.sh(run)?, FILES.replace(" one", " two"));

        let confined = "FROM app
            RUN --network=none ! wget -q a.test/page
            RUN wget -q a.test/page; wget -q b.test/page || { echo why; exit 7; }";
        let build = format!("{BUILD} -q --allow a.test -f - app <<<'{confined}'");
        let failed = workspace.exits_with(1, &build)?;
        assert_mentions(&failed.stderr, &["why\n", "log says", "line 3", "status 7"]);

        // The second RUN changes no file of the image.
        let tricky = "FROM app
            USER root
            WORKDIR /private/app
            RUN chmod 700 /private && mkdir -m 777 /open
            ARG WORD
            RUN echo nameserver 192.0.2.1 >/etc/resolv.conf
            USER app
            RUN --mount=from=app,source=/home/app,target=/open,rw \\
                touch /open/mine && wget -qO- a.test/page";
        for word in ["one", "two"] {
            let build = format!("{BUILD} --build-arg WORD={word} -f - app <<<'{tricky}'");
            let log = workspace.exits_with(0, &build)?.stderr;
            assert!(steps_that_ran(&log).ends_with(&["3/4", "4/4"]), "{log}");
        }
        workspace.await_no_trace()
    })
}

#[test]
fn a_snapshot_waits_for_the_ready_call_and_is_not_made_without_it() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = python::workspace()?;
    prepare(&workspace)?;
    let build = |command: &str, flags: &str| {
        let start = r#"FROM scratch\nCOPY busybox /\nSHELL ["/busybox", "sh", "-c"]\nCMD"#;
        format!("printf '{start} {command}' | {BUILD} -f - --snapshot snap {flags} app")
    };
    // A child that holds the output open delays the exit, so the wait for the call fails first.
    for command in ["echo broken; exit 3", "/busybox sleep 1d & echo broken; exit 3"] {
        let ended = workspace.exits_with(1, &build(command, ""))?;
        assert_mentions(&ended.stderr, &["broken\n", "status 3 before it was ready"]);
    }
    workspace.exits_with(124, &build("/busybox sleep 1d", "--timeout 1s"))?;
    workspace.sh("test ! -e snap")?;

    let worker = "echo warming; /busybox cat /run/calve/ready >/dev/null; echo job";
    assert_mentions(&workspace.exits_with(0, &build(worker, ""))?.stderr, &["warming\n"]);
    assert_eq!(workspace.sh("calve prune images >&2; calve clone snap")?, "job");
    workspace.await_no_trace()
}

#[test]
fn the_guide_to_builds_works() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = python::workspace()?;
    prepare(&workspace)?;
    let keys = [
        "guides/builds.md#build-and-run-an-image",
        "guides/builds.md#build-and-run-an-image:2",
        "guides/builds.md#make-a-warm-snapshot",
        "guides/builds.md#make-a-warm-snapshot:2",
    ];
    follow(&workspace, &keys)?;
    workspace.await_no_trace()
}
