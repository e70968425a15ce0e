//! The root file system. All tests share it and its conversion, which are slow to make in the lab.

use std::env;
use std::os::unix::fs::{chown, symlink};
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use calve_tests::prelude::*;
use calve_tests::workspace::{NOBODY, Workspace};

/// Serves one generation after another, for as long as its input is `again`.
const WORKER: &str = r#"
import json, os, socket, time
print("imported", flush=True)
inputs = []
while not inputs or inputs[-1] == "again":
    me = json.load(open("/run/calve/ready"))
    random, now = os.urandom(16).hex(), time.time()
    inputs.append(me["input"])
with open("/srv/notes", "a") as notes:
    notes.write(me["name"])
    notes.flush()
    os.fsync(notes.fileno())
address = None
if me["address"]:
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.connect((me["address"], 9))
    address = udp.getsockname()[0]
print(json.dumps(dict(
    me=me, inputs=inputs, random=random, now=now, address=address, hostname=socket.gethostname(),
    mac=open("/sys/class/net/eth0/address").read(), machine=open("/etc/machine-id").read(),
)))
"#;

const WEB_APP: &str = r#"
import socket
def app(environ, start_response):
    start_response("200 OK", [])
    return [b"served by " + socket.gethostname().encode()]
"#;

static SHARED: OnceLock<Scratch> = OnceLock::new();

#[allow(unsafe_code)]
fn shared() -> &'static Scratch {
    extern "C" fn remove() {
        let _ = SHARED.get().map(|shared| fs::remove_dir_all(shared.path("")));
    }
    SHARED.get_or_init(|| {
        // SAFETY: The function does not unwind, and runs after the last test.
        unsafe { libc::atexit(remove) };
        unpack().expect("cannot unpack the root file system")
    })
}

fn unpack() -> Result<Scratch> {
    let shared = Scratch::new()?;
    let (archive, root) = (env::var("CALVE_TEST_ROOTFS")?, shared.directory("py")?);
    anyhow::ensure!(
        Command::new("tar").args(["-xf", &archive, "-C"]).arg(root).status()?.success()
    );
    shared.directory("py/srv")?;
    for (name, text) in [("srv/worker.py", WORKER), ("srv/web.py", WEB_APP)] {
        shared.file(&format!("py/{name}"), text)?;
    }
    // With its config, which saves searching the image for drivers.
    let (kernel, kernels) =
        (calve_tests::linux::small_kernel()?, shared.directory("kernels/small")?);
    for name in calve_tests::scratch::names_in(kernel.with_file_name(""))? {
        fs::copy(kernel.with_file_name(&name), kernels.join(name))?;
    }
    chown(shared.directory("nobodys-images")?, Some(NOBODY), Some(NOBODY))?;
    shared.directory("images")?;
    Ok(shared)
}

fn link(place: &Path, name: &str, target: &str) -> Result<()> {
    Ok(symlink(shared().path(target), place.join(name))?)
}

fn populate(workspace: Workspace, images: &str) -> Result<Workspace> {
    link(&workspace.scratch.path(""), "py", "py")?;
    link(&workspace.home, "kernels", "kernels")?;
    link(&workspace.home, "images", images)?;
    Ok(workspace)
}

/// A workspace with the root file system as `py`, and the small kernel where calve looks for it.
pub(crate) fn workspace() -> Result<Workspace> {
    populate(Workspace::new()?, "images")
}

/// The same, for a user with no rights.
pub(crate) fn nobodys_workspace() -> Result<Workspace> {
    populate(Workspace::new()?, "nobodys-images")?.for_nobody()
}

/// How many clones to check.
pub(crate) fn clone_count() -> Result<usize> {
    Ok(env::var("CALVE_TEST_CLONES").map_or(Ok(2), |count| count.parse())?)
}
