//! Variables, stages and an image's configuration, and what is refused.

use crate::project::{Project, assert_mentions};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[test]
fn instructions_set_the_configuration() {
    let config = Project::new("")
        .build(
            r#"FROM scratch
            ENV abc=hello PATH=/app:$PATH
            ENV abc=bye def=$abc
            ENV ghi $abc  and "more"
            LABEL "com.example.vendor"="ACME Inc" v=$def
            WORKDIR /a
            WORKDIR $abc/../c/
            USER ${nobody:-1}:2
            EXPOSE 80 53/UDP
            VOLUME ["/data"]
            STOPSIGNAL SIGINT
            HEALTHCHECK --interval=5m CMD true
            MAINTAINER someone
            CMD ["$abc"]
            SHELL ["/bin/bash", "-ec"]
            ENTRYPOINT exec top $abc"#,
        )
        .config;
    let path = format!("PATH=/app:{PATH}");
    assert_eq!(config.env, [&path, "abc=bye", "def=hello", "ghi=bye  and more"]);
    assert_eq!([&config.labels["com.example.vendor"], &config.labels["v"]], ["ACME Inc", "hello"]);
    assert_eq!([config.working_dir, config.user, config.stop_signal], ["/a/c", "1:2", "SIGINT"]);
    assert_eq!(Vec::from_iter(config.exposed_ports), ["53/udp", "80/tcp"]);
    assert_eq!(Vec::from_iter(config.volumes), ["/data"]);
    assert_eq!(config.entrypoint, ["/bin/bash", "-ec", "exec top $abc"]);
    assert_eq!(config.cmd, ["$abc"]);
}

#[test]
fn an_arg_reaches_from_its_line_to_the_stages_built_on_its_own() {
    let project = Project::new("");
    let dockerfile = r#"ARG BASE=scratch GLOBAL=g HIDDEN=h
FROM $BASE AS first
LABEL early=${GIVEN:-none}
ARG GLOBAL GIVEN=default TARGETOS
ENV BOTH=env
ARG BOTH=arg
FROM absent AS unused
ARG UNRELATED=u
FROM FIRST AS second
COPY <<A <<"B" /
$GLOBAL $GIVEN $TARGETOS $BOTH [$HIDDEN$UNRELATED]
A
$GLOBAL
B
FROM absent"#;
    let build = project.describe(dockerfile).target("Second").arg("GIVEN", "$x y").arg("TYPO", "");
    let image = project.run(build.arg("http_proxy", "proxy")).unwrap();
    assert_eq!([image.read("A"), image.read("B")], ["g $x y linux env []\n", "$GLOBAL\n"]);
    assert_eq!(image.config.labels["early"], "none");
    assert_eq!(image.config.env, [&format!("PATH={PATH}"), "BOTH=env"]);
    assert_eq!(image.warnings, ["no ARG declares the build argument \"TYPO\""]);
}

#[test]
fn a_built_image_is_a_base_whose_triggers_run_once() {
    let project = Project::new("echo a >a");
    let base = "FROM scratch\nWORKDIR /w\nCMD a\nONBUILD COPY <<A .\n$PWD${PATH%%:*}\nA";
    assert_eq!(project.run(project.describe(base).tag("base")).unwrap().list(""), "w/");
    let image =
        project.build("FROM docker.io/library/base\nENTRYPOINT [\"e\"]\nCOPY --from=base / /b");
    assert_eq!([image.list(""), image.read("w/A")], ["b/w/ w/A", "/usr/local/sbin\n"]);
    assert!(image.config.cmd.is_empty() && image.config.on_build.is_empty());
    assert_eq!(project.build("FROM base").config.cmd, ["/bin/sh", "-c", "a"]);
}

#[test]
fn what_calve_lacks_is_refused_by_its_line_before_any_image_is_looked_for() {
    let project = Project::new("");
    for line in [
        "RUN --mount=type=secret,id=a true",
        "RUN --mount=type=ssh true",
        "RUN --mount=type=cache,target=/a,from=b true",
        "RUN --network=host true",
        "RUN --device=a true",
        "ADD git@example.invalid:a/b.git /",
        "FROM --platform=linux/s390x absent",
    ] {
        let refusal = project.refusal(&format!("FROM absent\nRUN true\n{line}"));
        assert_mentions(&refusal, &["the Dockerfile, line 3: calve does not support"]);
    }
}

#[test]
fn a_faulty_dockerfile_runs_nothing() {
    let project = Project::new("");
    let doubling = "ENV A=a\n".to_owned() + &"ENV A=$A$A\n".repeat(64);
    for (lines, words) in [
        (
            "COPY --from=later a b\nFROM scratch AS later\nCOPY --from=0 a b",
            "line 3: \"later\" is not an",
        ),
        ("COPY --chmod=999 a b", "line 3: \"999\" is not a mode"),
        ("COPY missing /", "line 3: \"missing\" is not in the context"),
        ("STOPSIGNAL SIGQIUT", "line 3: \"SIGQIUT\" is not a signal"),
        ("EXPOSE http", "line 3: \"http\" is not a port"),
        ("ENV A=\"${B:?set it}\"", "line 3: B has no value: \"set it\""),
        ("RUN --mount=type=tmpfs true", "line 3: a --mount needs a target"),
        ("FROM $NOTHING", "line 3: \"$NOTHING\" is empty"),
        ("FROM absent", "line 3: cannot pull \"absent\""),
        (&doubling, "longer than 1 MiB"),
        (&"WORKDIR a\n".repeat(500), "line 502: more than 500 steps"),
        (&"#".repeat(1 << 20), "longer than 1 MiB"),
    ] {
        assert_mentions(&project.refusal(&format!("FROM scratch\nWORKDIR /a\n{lines}")), &[words]);
    }
    assert!(project.describe("FROM scratch").tag("Upper").run(&mut |_| {}).is_err());
    assert!(project.home().images().unwrap().is_empty());
}
