//! The handle to a group: the sandboxes on one private network.

mod saving;
mod start;

use calve_home::Turn;
use calve_protocol::group::Member;

use crate::connection::Connection;
use crate::error::{During, from_protocol};
use crate::home::check_group_name;
use crate::source::find_member;
use crate::{Error, Home, Result, Sandbox};

/// The sandboxes that were on one [private network](crate::Builder::group) when this handle was
/// made. If it started them, dropping it removes them.
///
/// ```no_run
/// use calve_sandbox::{Builder, Home};
///
/// let db = Builder::from_rootfs("./redis").name("db").group("shop").start()?;
/// let app = Builder::from_rootfs("./py").name("app").group("shop").start()?;
/// db.command("redis-server").args(["--protected-mode", "no"]).start_main()?;
/// app.command("python3").args(["/srv/app.py", "redis://db"]).start_main()?;
///
/// let (builder, _report) = Home::from_env()?.open_group("shop")?.fork()?;
/// let copy = builder.start_group()?;
/// copy.member("app")?.command("python3").arg("/srv/test.py").status()?;
/// # Ok::<(), calve_sandbox::Error>(())
/// ```
#[derive(Debug)]
pub struct Group {
    home: Home,
    name: String,
    /// In the order of their addresses. There is at least one.
    members: Vec<(Member, Sandbox)>,
}

impl Home {
    /// A handle to the sandboxes that are in a group at present. Dropping it leaves them running.
    /// A group exists for as long as it has a member.
    pub fn open_group(&self, name: &str) -> Result<Group> {
        check_group_name(name)?;
        // No member is half way through joining, and no copy is half started.
        let _turn = self.take_turn(name, Turn::Join)?;
        let mut members = Vec::new();
        for (member, directory, record) in self.registry()?.members(name).map_err(from_protocol)? {
            let connection = Connection::new(directory, record, None);
            members.push((member, Sandbox::new(self.clone(), connection)));
        }
        if members.is_empty() {
            return Err(Error::NoGroup(name.into()));
        }
        Ok(Group { home: self.clone(), name: name.into(), members })
    }
}

impl Group {
    /// The most sandboxes that a group can have.
    pub const MAX_MEMBERS: usize = calve_protocol::group::MAX_MEMBERS;

    /// The group's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Each member after its hostname. They are in the order of their addresses, which is that in
    /// which they joined unless one has left.
    pub fn members(&self) -> impl DoubleEndedIterator<Item = (&str, &Sandbox)> {
        self.members.iter().map(|(member, sandbox)| (member.name.as_str(), sandbox))
    }

    /// The member that the others know by this name.
    pub fn member(&self, hostname: &str) -> Result<&Sandbox> {
        self.main_member(Some(hostname))
    }

    /// The last of [`Self::members`], or the one with this hostname. That is how
    /// [`Builder::main_member`](crate::Builder::main_member) chooses too.
    pub fn main_member(&self, hostname: Option<&str>) -> Result<&Sandbox> {
        Ok(&self.members[find_member(self.members.iter().map(|it| &it.0), hostname)?].1)
    }

    /// The members' own handles, in the same order.
    pub fn into_members(self) -> Vec<Sandbox> {
        self.members.into_iter().map(|(_, sandbox)| sandbox).collect()
    }

    /// [Detaches](Sandbox::detach) every member. If that fails, a group that this handle started is
    /// removed.
    pub fn detach(self) -> Result<()> {
        let (home, mut detached) = (self.home.clone(), Vec::new());
        for sandbox in self.into_members() {
            let is_owned = sandbox.connection.owner.is_some();
            match sandbox.detach() {
                Ok(info) if is_owned => detached.push(format!("{}@{}", info.name, info.id())),
                Ok(_) => {}
                Err(error) => {
                    for reference in detached {
                        let _ = home.open(&reference).and_then(Sandbox::remove);
                    }
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// [Removes](Sandbox::remove) every member that it can, the last first, and returns the first
    /// failure.
    pub fn remove(self) -> Result<()> {
        let mut outcome = Ok(());
        for sandbox in self.into_members().into_iter().rev() {
            outcome = outcome.and(sandbox.remove());
        }
        outcome
    }
}

/// Runs `work` on every item at once, and `meanwhile` in this thread. An item that gets no thread
/// is dropped, and has that error.
fn in_parallel<I: Send, T: Send, M>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
    meanwhile: impl FnOnce() -> M,
) -> (Vec<Result<T>>, M) {
    std::thread::scope(|scope| {
        let work = &work;
        let spawn = |item| std::thread::Builder::new().spawn_scoped(scope, move || work(item));
        let threads: Vec<_> = items.into_iter().map(spawn).collect();
        let own = meanwhile();
        let results = threads.into_iter().map(|thread| {
            let joined = thread.during(|| "start a thread")?.join();
            joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        (results.collect(), own)
    })
}
