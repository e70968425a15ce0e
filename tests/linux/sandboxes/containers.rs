//! What an image that was made for Docker finds in a sandbox.

use calve_tests::prelude::*;

use super::python;
use super::sources::{publish, serve};

/// Prints a line for each thing that a container's user may do. `/capable` can read any file.
const SURVEY: &str = r#"trap 'got=quit' QUIT; trap 'got=term' TERM
cat /run/app/kept; pwd; echo $HOSTNAME; id -G; ulimit -n; ls -d /var/data
busybox httpd -p 80 && cat /proc/sys/net/ipv4/ping_group_range; grep search /etc/resolv.conf
/capable/busybox cat /secret; ls /run/calve/ready; cat /etc/conf
echo new >/etc/out; if (echo new >/etc/conf) 2>/dev/null; then echo written; fi
until [ "$got" ]; do sleep 1; done; echo $got"#;

const MAKE_ROOT: &str = r#"mkdir -p root/{bin,etc,run/app,capable}; cd root
cp /bin/busybox bin; cp /bin/busybox capable
for tool in sh cat id ls sleep grep; do ln -s busybox bin/$tool; done
echo kept >run/app/kept; echo secret >secret; chmod 600 secret
echo app:x:7:7::/:/bin/sh >etc/passwd; printf 'extra:x:8:app\nother:x:9:\n' >etc/group
python3 -c 'import os, struct
os.setxattr("capable/busybox", "security.capability", struct.pack("<5I", 0x2000001, 4, 0, 0, 0))'
printf '#!/bin/sh\necho $$ $container >/run/said; cat /run/calve/ready; exec sleep 1000' >init
chmod +x init; tar --xattrs --xattrs-include='*' -cf ../layer ."#;

#[test]
fn an_image_runs_as_under_docker_and_its_init_is_process_1() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = python::workspace()?;
    workspace.sh(MAKE_ROOT)?;
    workspace.scratch.file("survey", SURVEY)?;
    let config = json!({
        "Entrypoint": [""], "Cmd": ["/init"], "WorkingDir": "/not/there", "User": "app:other",
        "StopSignal": "SIGQUIT", "Volumes": {"/var/data": {}},
    });
    publish(&workspace, config)?;
    let (_server, address) = serve(&workspace)?;
    let run = format!("calve run -m 192M --image {address}/app:v1");

    // Only this script sees the resolver's file, which in the lab may be a link that leads nowhere.
    let script = format!(
        r#"echo conf >conf; echo old >out; printf 'nameserver 127.0.0.1\nsearch a.test b\n' >resolv
        [[ -e /etc/resolv.conf || ! -v CALVE_LAB ]] || install -D resolv $(realpath -m /etc/resolv.conf)
        mount --bind resolv /etc/resolv.conf
        {run} --name box --net user -v conf:/etc/conf:ro -v out:/etc/out --timeout 20s \
            --kill-after 10m -- sh -c "$(cat survey)""#
    );
    workspace.scratch.file("script", script)?;
    let survey = "unshare --mount bash -e script";
    let expected = "kept\n/not/there\nbox\n9\n65536\n/var/data\n0\t2147483647\nsearch a.test b\n\
        secret\n/run/calve/ready\nconf\nquit\n";
    assert_eq!(workspace.exits_with(124, survey)?.stdout, expected);
    assert_eq!(workspace.sh("cat conf out")?, "conf\nnew");

    // A clone's identity must not be written to the host's file.
    let seen = workspace.sh(&format!(
        r#"echo parent >name; echo clone >other
        {run} -d --name a -u 0 -v name:/etc/hostname >/dev/null
        calve snapshot a --when-ready -o snap >/dev/null
        show='busybox readlink /proc/1/exe; cat /run/said /etc/hostname /proc/sys/kernel/random/boot_id'
        calve exec a -- sh -c "$show"; calve rm a >/dev/null
        calve clone snap -v other:/etc/hostname -- sh -c "$show"; cat name other"#
    ))?;
    let mut lines = Vec::from_iter(seen.lines());
    assert_ne!(lines.remove(7), lines.remove(3), "{seen}");
    let init = ["/bin/busybox", "1 calve"];
    assert_eq!(lines, [&init[..], &["parent"], &init, &["clone", "parent", "clone"]].concat());
    let refusal = workspace.refusal("calve clone snap -v root:/etc/hostname -- true")?;
    assert_mentions(&refusal, &["/etc/hostname", "a file"]);

    workspace.scratch.file("wrapper", "#!/bin/sh\necho $$; exit\nexec /init\n")?;
    let wrapped = format!("chmod 755 wrapper; {run} -v wrapper:/wrapper:ro -- /wrapper");
    assert_eq!(workspace.sh(&wrapped)?, "1");
    Ok(())
}

#[test]
fn the_default_kernel_has_what_programs_confine_themselves_with_and_logs_no_error() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = python::workspace()?;
    workspace.scratch.file("k.py", include_str!("kernel.py"))?;
    let script = "calve run --rootfs py --mem 256M -v k.py:/k.py:ro -- python3 /k.py";
    assert_eq!(workspace.sh(script)?, "all there");
    Ok(())
}

/// Its cgroup's events change only if that is frozen, and it goes on only if that is thawed.
#[test]
fn a_process_in_a_cgroup_of_its_own_is_frozen_in_a_snapshot() -> Result<()> {
    const WATCH: &str = "import os, select, time
os.mkdir('engine'); print(0, file=open('engine/cgroup.procs', 'w'), flush=True)
events, poll = open('engine/cgroup.events'), select.poll()
events.read(); poll.register(events, select.POLLPRI); open('/watching', 'w')
poll.poll(); open('/was-frozen', 'w')
while not os.path.exists('/forked'): time.sleep(0.1)
open('/thawed', 'w')";
    require!(StandardKvm, Root, Python);
    let workspace = python::workspace()?;
    workspace.scratch.file("watch", WATCH)?;
    workspace.sh(
        r#"calve run -d --name a --rootfs py -m 128M -w /sys/fs/cgroup -- python3 -c "$(cat watch)"
        calve exec a -- sh -c 'until [ -e /watching ]; do sleep 0.2; done; test ! -e /was-frozen'
        calve fork a --timeout 5m -- sh -c ': >/forked; until [ -e /thawed ]; do sleep 0.2; done'"#,
    )?;
    Ok(())
}

#[test]
fn clones_and_forks_get_shares_that_their_parent_lacked() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = python::workspace()?;
    let worker = "cat /run/calve/ready >/dev/null; cat /in/words >/out/$(hostname)";
    workspace.sh(&format!(
        "mkdir in; echo words >in/words; echo file >file
        calve run -d --name parent --rootfs py --mem 128M -- sh -c '{worker}'
        calve snapshot parent --when-ready -o snap; calve rm parent
        calve clone snap --name 'job{{i}}' -v in:/in:ro -v 'out{{i}}:/out'
        calve clone snap -d --name a -v in:/in -v tmp:/out; calve suspend a"
    ))?;
    assert_eq!(workspace.sh("cat out0/job0")?, "words");
    let script = "calve exec a -- cat /in/words
        calve fork a -v file:/etc/file -v out0:/in/old -- cat /in/old/job0 /etc/file";
    assert_eq!(workspace.sh(script)?, "words\nwords\nfile");
    let refusal = workspace.refusal("calve fork a -v in:/1 -v in:/2 -v in:/3 -- true")?;
    assert_mentions(&refusal, &["/3", "no spare device"]);
    Ok(())
}
