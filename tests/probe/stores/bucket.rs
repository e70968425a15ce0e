//! Transfers to and from a real S3 server, which go wrong on the way.

use std::path::Path;
use std::thread;

use calve_harness::S3Server;
use calve_tests::command::Running;

use super::*;

/// A workspace whose commands reach a server through its relay, and can reach nothing else.
struct Site {
    workspace: Workspace,
    server: S3Server,
    sum: String,
    chunk: String,
}

impl Site {
    fn new() -> Result<Self> {
        let (mut workspace, sum) = workspace_with_snapshot()?;
        let program = std::env::var("CALVE_TEST_S3")?;
        let server = S3Server::start(Path::new(&program), workspace.scratch.path("s3"))?;
        let namespace = format!("--net={}", server.namespace.path().display());
        workspace.launcher.extend(["nsenter".into(), namespace, "env".into()]);
        workspace
            .launcher
            .extend(server.variables(true).map(|(name, value)| format!("{name}={value}")));
        Ok(Self { chunk: last_chunk(&workspace)?, workspace, server, sum })
    }

    /// The MiB that pass while a script runs.
    fn traffic(&self, script: &str) -> Result<u64> {
        self.server.relay.state().bytes = 0;
        self.workspace.sh(script)?;
        Ok(self.server.relay.state().bytes >> 20)
    }

    /// Kills a command that has moved most of the snapshot, and is kept from moving the last chunk.
    fn kill_midway(&self, command: &str) -> Result<()> {
        withhold(&self.server, &self.chunk);
        let mut launch = self.workspace.command(&self.workspace.launcher[0]);
        let running =
            Running::start(launch.args(&self.workspace.launcher[1..]).args(command.split(' ')))?;
        eventually("the rest has passed", || Ok(self.server.relay.state().bytes > 15 << 20))?;
        drop(running);
        eventually("no page server is left", || Ok(page_server(&self.workspace)?.is_none()))?;
        self.server.relay.state().withheld = None;
        Ok(())
    }

    /// Runs a script, and restarts the server when that asks for the last chunk.
    fn restart_under(&mut self, script: &str) -> Result<String> {
        withhold(&self.server, &self.chunk);
        thread::scope(|scope| {
            let script =
                scope.spawn(|| self.workspace.sh(&format!("CALVE_STORE_PATIENCE=3m {script}")));
            eventually("it is asked for", || Ok(self.server.relay.state().times_withheld > 0))?;
            self.server.kill();
            self.server.relay.state().withheld = None;
            self.server.restart()?;
            script.join().expect("it panicked")
        })
    }
}

fn withhold(server: &S3Server, chunk: &str) {
    let mut state = server.relay.state();
    (state.withheld, state.times_withheld, state.bytes) = (Some(chunk.into()), 0, 0);
}

#[test]
fn killed_transfers_resume_and_damage_on_the_way_is_made_good() -> Result<()> {
    require!(Kvm, Root, S3);
    let site = Site::new()?;
    let Site { workspace, server, sum, chunk } = &site;
    site.kill_midway("calve push snap s3://bucket/team/py:v3")?;
    assert_mentions(
        &workspace.refusal("calve pull s3://bucket/team/py:v3")?,
        &["no such snapshot"],
    );
    server.relay.state().damaged = Some(format!("PUT /bucket/team/{chunk}"));
    assert!(site.traffic("calve push snap s3://bucket/team/py:v3")? < 12);
    assert_eq!(server.relay.state().damaged, None);
    assert_eq!(site.traffic("calve push snap 's3://bucket/team/a b+%41?'")?, 0);

    site.kill_midway("calve pull s3://bucket/team/py:v3 -o copy")?;
    server.relay.state().damaged = Some(chunk.clone());
    assert!(site.traffic("test ! -e copy; calve pull 's3://bucket/team/a b+%41?' -o copy")? < 12);
    workspace.sh("diff -r snap copy")?;
    assert_eq!(server.relay.state().damaged, None);

    site.kill_midway("calve clone s3://bucket/team/py:v3 -- sum 16")?;
    server.relay.state().damaged = Some(chunk.clone());
    assert!(site.traffic("calve clone s3://bucket/team/py:v3 -- sum 16 >answer")? < 12);
    assert_eq!(&workspace.sh("cat answer")?, sum);
    assert_eq!(server.relay.state().damaged, None);

    for (variables, message) in [
        ("AWS_SECRET_ACCESS_KEY=wrong", "403 SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID=", "set AWS_ACCESS_KEY_ID"),
    ] {
        let refusal =
            workspace.refusal(&format!("{variables} calve pull s3://bucket/team/py:v3"))?;
        assert_mentions(&refusal, &[message]);
        assert!(!refusal.contains("X-Amz"), "{refusal}");
    }
    workspace.await_no_trace()
}

#[test]
fn a_push_outlasts_a_restart_of_the_server() -> Result<()> {
    require!(Kvm, Root, S3);
    let mut site = Site::new()?;
    site.restart_under("calve push snap s3://bucket/x")?;
    site.workspace.sh("calve pull s3://bucket/x -o copy; diff -r snap copy").map(drop)
}

#[test]
fn a_pull_and_a_guest_wait_for_a_server_that_restarts_but_not_for_ever() -> Result<()> {
    require!(Kvm, Root, S3);
    let mut site = Site::new()?;
    site.workspace.sh("calve push snap s3://bucket/x")?;
    site.restart_under("calve pull s3://bucket/x -o copy; diff -r snap copy")?;
    assert_eq!(site.restart_under("calve clone s3://bucket/x -- sum 16")?, site.sum);

    let Site { workspace, server, chunk, .. } = &mut site;
    workspace.await_no_trace()?;
    withhold(server, chunk);
    workspace.sh("rm -r home/snapshots
        CALVE_STORE_PATIENCE=5s calve clone s3://bucket/x -d --name $TAG")?;
    let vmm = Process::of(workspace.pid(&workspace.tag, "pid")?);
    assert!(!vmm.read("environ")?.contains("AWS_"));
    server.kill();
    assert_eq!(
        workspace.refusal("calve exec $TAG -- sum 16 >answer").and(workspace.sh("cat answer"))?,
        ""
    );
    assert_mentions(
        &await_stop(workspace, &workspace.tag)?,
        &["could not be fetched", "cannot reach"],
    );
    Ok(())
}

#[test]
fn ctrl_c_leaves_nothing_of_a_pull() -> Result<()> {
    require!(Kvm, Root, S3);
    let Site { workspace, server, chunk, .. } = &Site::new()?;
    workspace
        .sh("calve push snap s3://bucket/x; cp -r snap copy; stat -c %i copy/state >before")?;
    withhold(server, chunk);
    let mut launch = workspace.command("env");
    launch.arg("--default-signal=INT").args(&workspace.launcher);
    let mut pull = Running::start(launch.args("calve pull s3://bucket/x -o copy".split(' ')))?;
    eventually("it is asked for", || Ok(server.relay.state().times_withheld > 0))?;
    Process::of(pull.pid()).signal(rustix::process::Signal::INT)?;
    assert!(!pull.wait()?.success());
    workspace.sh("stat -c %i copy/state | cmp - before")?;
    assert_eq!(workspace.sh("find . -maxdepth 1 -name '.?*'")?, "");
    Ok(())
}

/// This server takes an object's age from its file's.
#[test]
fn a_push_renews_the_old_chunks_of_a_real_server() -> Result<()> {
    require!(Kvm, Root, S3);
    let site = Site::new()?;
    site.workspace.sh("calve push snap s3://bucket/v1
        find s3/bucket -type f -exec touch -d '40 days ago' {} +
        calve push snap s3://bucket/v2
        find s3/bucket -type f -mtime +30 -delete; test ! -e s3/bucket/v1
        CALVE_STORE_PATIENCE=1m calve pull s3://bucket/v2 -o copy; diff -r snap copy")?;
    Ok(())
}

#[test]
fn a_bucket_is_listed_and_collected() -> Result<()> {
    require!(Kvm, Root, S3);
    let Site { workspace, server: _server, chunk, .. } = &Site::new()?;
    let count =
        |pattern: &str| workspace.sh(&format!("find s3/bucket -type f -name '{pattern}' | wc -l"));
    workspace
        .sh("calve run -d --name $TAG --kernel probe --mem 32M; calve snapshot $TAG -o small
        calve push small 's3://bucket/team/ a b+%41&?'; echo precious >s3/bucket/team/notes")?;
    let kept = count("*")?;
    let names =
        workspace.sh("calve push snap s3://bucket/x >&2; calve store ls s3://bucket --json")?;
    let names: Vec<Value> = serde_json::from_str(&names)?;
    assert_eq!(Vec::from_iter(names.iter().map(|it| &it["name"])), ["team/ a b+%41&?", "x"]);

    // The name comes back as that of a push would, which had skipped every chunk.
    workspace.sh(&format!(
        "cp s3/bucket/x name; calve store rm s3://bucket/x; test ! -e s3/bucket/x
        calve store gc s3://bucket --grace 1ms; test ! -e s3/bucket/{chunk}; cp name s3/bucket/x
        calve pull s3://bucket/x -o copy; diff -r snap copy
        calve store gc s3://bucket --grace 1ms; calve verify s3://bucket/x"
    ))?;
    assert_eq!(count("*.unused-*")?, "0");
    workspace.sh("calve store rm s3://bucket/x
        for run in 1 2; do calve store gc s3://bucket --grace 1ms; done
        calve verify 's3://bucket/team/ a b+%41&?'")?;
    assert_eq!(workspace.sh("find s3/bucket/team -type f | wc -l")?, kept);
    // A chunk at the root stays only if the name needs it, as one that calve 0.1 pushed would.
    let others = "cd s3/bucket; for key in $(find calve-chunks -type f); do ls team/$key; done";
    workspace.sh(others)?;
    Ok(())
}

#[test]
fn all_of_a_name_is_under_its_prefix_and_chunks_at_the_root_are_still_found() -> Result<()> {
    require!(Kvm, Root, S3);
    let Site { workspace, server: _server, chunk, .. } = &Site::new()?;
    let listed = workspace.sh(&format!(
        r#"url='s3://bucket/a b+/c'; under='s3/bucket/a b+/c'
        calve push snap "$url/x" >&2; ls s3/bucket
        cp "$under/x" name; calve store rm "$url/x"; calve store gc "$url" --grace 1ms >&2
        test ! -e "$under/{chunk}"; cp name "$under/x"; calve verify "$url/x" >&2
        calve store gc s3://bucket --grace 1ms >&2; test -e "$under/{chunk}"

        # This is how calve 0.1 stored it.
        mv "$under/calve-chunks" s3/bucket; calve store gc s3://bucket --now >&2
        calve store gc "$url" --now >&2; calve pull "$url/x" -o copy >&2; diff -r snap copy
        calve push snap s3://bucket/other/y >&2; calve store ls "$url/" | grep -o '^[^ ]* b[^ ]*'
        calve store rm "$url/x"; calve store rm s3://bucket/other/y
        calve store gc s3://bucket --now >&2; find s3/bucket -type f"#
    ))?;
    assert_eq!(listed, "a b+\na b+/c/x");
    Ok(())
}

#[test]
fn a_carriage_return_after_each_variable_changes_nothing() -> Result<()> {
    require!(Kvm, Root, S3);
    let Site { workspace, server: _server, .. } = &Site::new()?;
    workspace.sh(r#"export AWS_REGION=us-east-1
        for name in ${!AWS_*}; do export "$name=${!name}"$'\r'; done
        calve push snap s3://bucket/x; test -e s3/bucket/x"#)?;
    Ok(())
}

/// The process gives a key that the server does not know, and then the right one.
#[test]
fn a_profiles_credentials_are_fetched_again_when_they_are_refused() -> Result<()> {
    require!(Kvm, Root, S3);
    let Site { workspace, server: _server, sum, .. } = &Site::new()?;
    let answer =
        workspace.sh(r#"json='{"Version": 1, "AccessKeyId": "%s", "SecretAccessKey": "%s"}'
        printf "$json" $AWS_ACCESS_KEY_ID $AWS_SECRET_ACCESS_KEY >new; printf "$json" old old >keys
        echo 'cat keys; cp new keys' >issue
        printf '[profile job]\ncredential_process = sh issue\n' >config
        export AWS_PROFILE=job AWS_CONFIG_FILE=config AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY=
        calve push snap s3://bucket/x >&2; calve clone s3://bucket/x -- sum 16"#)?;
    assert_eq!(&answer, sum);
    Ok(())
}

/// The library reads this process's environment and uses its network, so the test runs itself again
/// with those of the site.
#[test]
fn the_library_clones_from_a_bucket() -> Result<()> {
    const URL: &str = "s3://bucket/py:v3";
    require!(Kvm, Root, S3);
    if let Ok(sum) = std::env::var("CALVE_TEST_EXPECTED_SUM") {
        let clone = calve_sandbox::Builder::from_url(URL).program(binary("calve")).start()?;
        let output = clone.command("sum 16").output()?;
        assert_eq!(String::from_utf8(output.stdout)?.trim_end(), sum);
        return Ok(());
    }
    let Site { workspace, server: _server, sum, .. } = &Site::new()?;
    let output = workspace.sh(&format!(
        "calve push snap {URL}
        CALVE_TEST_EXPECTED_SUM='{sum}' {:?} --exact stores::bucket::the_library_clones_from_a_bucket",
        std::env::current_exe()?
    ))?;
    assert_mentions(&output, &["1 passed"]);
    Ok(())
}
