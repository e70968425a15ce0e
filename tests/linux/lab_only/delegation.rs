//! A user who has been given subordinate ids and a cgroup, as a login under systemd has.

use calve_tests::cgroup::Cgroup;
use calve_tests::prelude::*;
use calve_tests::workspace::{NOBODY, Workspace};

use crate::sandboxes::python;
use crate::sandboxes::unprivileged::with_subordinate_ids;
use crate::sandboxes::workers::{check_unique_clones, count_distinct};

#[test]
fn each_of_that_users_clones_has_its_own_uid_and_limits() -> Result<()> {
    require!(Lab, Python);
    let cgroup = Cgroup::new()?;
    let directory = cgroup.directory.display();
    Workspace::new()?.sh(&format!(
        "echo +cpu +memory +pids >{directory}/../cgroup.subtree_control
        mkdir {directory}/shell; chown -R {NOBODY} {directory}"
    ))?;
    with_subordinate_ids("nobody:200000:1000\n", || {
        let mut workspace = python::nobodys_workspace()?;
        let join = format!("echo $$ >{directory}/shell/cgroup.procs && exec \"$@\"");
        workspace.launcher.splice(..0, ["sh", "-c", &join, "sh"].map(String::from));

        let clones = check_unique_clones(&workspace)?;
        assert_eq!(count_distinct(clones.iter().map(|info| &info["uid"])), clones.len());
        // The home is on a tmpfs, which is smaller than the root disk.
        let home = rustix::fs::statvfs(&workspace.home)?;
        let disk_writes = home.f_blocks * home.f_bsize;
        for info in clones {
            assert!(matches!(info["uid"].as_u64(), Some(200_000..201_000)), "{info}");
            let vmm = Process::of(serde_json::from_value(info["pid"].clone())?);
            assert_eq!(vmm.status("Uid")?, format!("{0} {0} {0} {0}", info["uid"]));
            let own = vmm.row("cgroup", &format!("0::/{}/", cgroup.name))?;
            assert_eq!(
                cgroup.read(&format!("{own}/memory.max"))?,
                ((264 << 20) + disk_writes).to_string()
            );
        }
        assert_eq!(workspace.exits_with(0, "calve clone snap -- true")?.stderr, "");
        workspace.sh("calve rm --all --wait")?;
        assert_mentions(&cgroup.read("cgroup.stat")?, &["nr_descendants 1\n"]);
        Ok(())
    })
}
