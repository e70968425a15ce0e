//! `cp`. A boot is slow in the lab, so each test checks several things.

use calve_tests::needs::releases;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::exec::start;
use super::python;

#[test]
fn a_directory_is_the_same_after_a_copy_in_and_out() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = start("")?;
    workspace.sh(
        r"mkdir -p tree/empty back; install -m 750 noise tree/$'odd \xff'; ln -s /etc tree/link
        calve cp tree a:/srv; calve cp a:/srv/tree back; diff -r --no-dereference tree back/tree",
    )?;
    assert_eq!(workspace.sh("stat -c %a back/tree/odd*")?, "750");
    workspace.sh("calve cp noise a:/renamed; calve exec a -- cat /renamed | cmp - noise")?;
    for paths in ["a:/absent .", "absent a:/", "noise a:/absent/noise"] {
        assert_mentions(&workspace.refusal(&format!("calve cp {paths}"))?, &["absent"]);
    }
    Ok(())
}

#[test]
fn a_copy_loses_nothing_and_leaves_nothing_behind() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = start("--user daemon --workdir /srv")?;
    let checks: [fn(&Workspace) -> Result<()>; 6] = [
        a_replaced_file_keeps_its_mode_and_its_symlink,
        the_umask_applies_on_the_host,
        a_new_file_is_the_users_in_the_working_directory,
        a_sparse_file_stays_sparse,
        a_file_that_vanishes_is_left_out,
        a_signal_leaves_no_partial_file,
    ];
    let failures: Vec<_> = checks.iter().filter_map(|check| check(&workspace).err()).collect();
    anyhow::ensure!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

#[test]
fn a_copy_to_the_first_releases_agent_keeps_modes_symlinks_and_content() -> Result<()> {
    require!(StandardKvm, Root, Python, Releases);
    let workspace = python::workspace()?;
    // The releases would replace each other's conversions in the cache that all tests share.
    workspace.sh(&format!(
        "rm home/images; mkdir -p root/bin; cp py/bin/busybox root/bin; cp -rL py/lib64 root
        mkdir root/lib; cp -L py/lib/x86_64-linux-gnu/lib{{c.so.6,resolv.so.2}} root/lib
        for name in sh cat chmod ln mkdir stat touch; do ln -s busybox root/bin/$name; done
        {:?} run -d --name a --rootfs root --mem 128M --workdir /bin",
        releases()[0].directory.join("calve")
    ))?;
    let script = "mkdir tree; echo new >tree/file; truncate -s 1M sparse; echo end >>sparse
        guest 'mkdir /tree; touch /tree/file /script; chmod 700 /tree/file /script; ln -s ../script link'
        calve cp tree a:/; calve cp tree/file a:link; calve cp sparse a:/; calve cp a:/sparse again
        echo deep | calve fs write a made/here; calve fs read a made/here | grep -q deep
        cmp sparse again; guest 'stat -c %a /tree/file /script; cat /tree/file /script made/here'";
    prints(&workspace, script, "700\n700\nnew\nnew\ndeep")?;
    for command in [
        "exec -d a -- touch /started",
        "process ls a",
        "process kill a 1",
        "fs stat a /",
        "fs rm a /script",
        "fs watch a /",
        "fs read a /script --offset 1",
        "fs write a /script --append",
    ] {
        assert_mentions(&workspace.refusal(&format!("calve {command}"))?, &["too old", "0.1.0"]);
    }
    let socket = workspace.scratch.path(&workspace.sh("find home -type s -name agent")?);
    let agent = calve_agent::Agent::new(move || std::os::unix::net::UnixStream::connect(&socket));
    let identity = calve_agent::Identity { hostname: "b".into(), ..Default::default() };
    let resumed = agent.resume(&identity, Default::default(), None).map(drop);
    for refused in
        [agent.check_can_resume(None), resumed, agent.usage(None).map(drop), agent.trim(None)]
    {
        assert_mentions(&refused.unwrap_err().to_string(), &["too old", "0.1.0"]);
    }
    prints(&workspace, "guest 'test ! -e /started; cat /script /etc/hostname'", "new\na")
}

/// Runs a script in which `guest SCRIPT` runs another as the guest's root.
fn prints(workspace: &Workspace, script: &str, expected: &str) -> Result<()> {
    let printed =
        workspace.sh(&format!("guest() {{ calve exec a -u 0 -- sh -ec \"$1\"; }}\n{script}"))?;
    anyhow::ensure!(printed == expected, "`{script}` printed {printed:?}, not {expected:?}");
    Ok(())
}

fn a_replaced_file_keeps_its_mode_and_its_symlink(workspace: &Workspace) -> Result<()> {
    let script = "echo new >new; install -m 600 noise secret
        guest 'touch /script; chown 5:6 /script; chmod 4750 /script
            ln -s ../script link; ln -s /made dangling; ln -s loop loop'
        calve cp new a:/srv/link; calve cp new a:/srv/dangling; calve cp a:/script secret
        calve cp new a:/srv/loop 2>&1 | grep -c 'symbolic links' || :
        guest 'stat -c \"%a %u:%g\" /script; cat /script /made; readlink link'
        stat -c %a secret; cat secret";
    prints(workspace, script, "1\n4750 5:6\nnew\nnew\n../script\n600\nnew")
}

fn the_umask_applies_on_the_host(workspace: &Workspace) -> Result<()> {
    let script = "guest 'mkdir -p /open/fixed; touch /open/f; chmod 777 /open /open/f; chmod 555 /open/fixed'
        umask 077; calve cp a:/open .; stat -c %a open open/f open/fixed";
    prints(workspace, script, "700\n700\n500")
}

fn a_new_file_is_the_users_in_the_working_directory(workspace: &Workspace) -> Result<()> {
    let script = "mkdir src; echo x >src/main.py; ln -s main.py src/link
        calve cp src a:.; guest 'stat -c %u:%g src src/*'; calve cp a:src/main.py .; cat main.py";
    prints(workspace, script, "1:1\n1:1\n1:1\nx")
}

fn a_sparse_file_stays_sparse(workspace: &Workspace) -> Result<()> {
    let script = "truncate -s 8M sparse; cat noise >>sparse; truncate -s +8M sparse
        calve cp sparse a:/; calve cp a:/sparse again; cmp sparse again
        echo $(($(guest 'stat -c %b /sparse') < 2000)) $(($(stat -c %b again) < 2000))
        calve cp a:/proc/version version; calve cp /proc/version a:/; cut -c-5 version
        guest 'cat /version' | cmp - /proc/version";
    prints(workspace, script, "1 1\nLinux")
}

/// The agent lists this directory through an fd that it has closed by the time it gets to it.
fn a_file_that_vanishes_is_left_out(workspace: &Workspace) -> Result<()> {
    let script = "calve cp a:/proc/self/fd fds 2>&1 | grep -c vanished; echo fds/[012]";
    prints(workspace, script, "1\nfds/0 fds/1 fds/2")
}

fn a_signal_leaves_no_partial_file(workspace: &Workspace) -> Result<()> {
    let script = r#"mkdir into; head -c 24M /dev/urandom >large; guest 'mkdir /into
            dd if=/dev/zero of=/large bs=1M count=24 2>/dev/null'
        signal_once_open() {
            until ls -l /proc/$!/fd 2>&1 | grep -q -e "$2" -e 'No such'; do :; done
            kill -$1 $! 2>/dev/null || :; wait
        }
        calve cp a:/large into & signal_once_open TERM $PWD/into/
        calve cp a:/large into & signal_once_open KILL $PWD/into/
        calve cp large a:/into & signal_once_open KILL $PWD/large
        find into -type f ! -size 24576k; guest 'find /into -type f ! -size 24576k'"#;
    prints(workspace, script, "")
}
