//! Looks up users and groups in the image's `/etc/passwd` and `/etc/group`.

use std::collections::BTreeMap;

use rustix::io::Errno;

use crate::failure::{Failure, Result, check};
use crate::files;
use crate::text::{lines, parse_decimal, split};

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";

#[derive(Debug, PartialEq)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// `gid`, and then the supplementary groups.
    pub(crate) groups: Vec<u32>,
    pub(crate) home: Vec<u8>,
}

/// A line of either file.
#[derive(Clone, Copy)]
struct Record<'a>(&'a [u8]);

impl<'a> Record<'a> {
    const NAME: usize = 0;
    const ID: usize = 2;
    const PRIMARY_GROUP: usize = 3;
    const MEMBERS: usize = 3;
    const HOME: usize = 5;

    fn text(self, field: usize) -> &'a [u8] {
        split(self.0, b':').nth(field).unwrap_or_default()
    }

    fn number(self, field: usize) -> Option<u32> {
        parse_decimal(self.text(field))
    }
}

impl User {
    /// From `USER` or `USER:GROUP`. A number needs no record, and neither does root.
    pub(crate) fn find(wanted: &[u8]) -> Result<Self> {
        let users = files::read(PASSWD).unwrap_or_default();
        let groups = files::read(GROUP).unwrap_or_default();
        Self::find_in(&users, &groups, wanted)
    }

    /// Makes this process the user's, for good.
    #[allow(unsafe_code)]
    pub(crate) fn switch_to(&self) -> rustix::io::Result<()> {
        // SAFETY: the first call only reads the groups, and the others involve no memory.
        unsafe {
            check(libc::setgroups(self.groups.len(), self.groups.as_ptr()))?;
            check(libc::setgid(self.gid))?;
            check(libc::setuid(self.uid)).map(drop)
        }
    }

    fn find_in(users: &[u8], groups: &[u8], wanted: &[u8]) -> Result<Self> {
        let mut parts = wanted.splitn(2, |&byte| byte == b':');
        let user = parts.next().filter(|it| !it.is_empty()).unwrap_or(b"0");
        let group = parts.next().filter(|it| !it.is_empty());

        let (uid, record) = look_up(users, user).ok_or_else(|| unknown("user", user, PASSWD))?;
        let gid = match group {
            Some(group) => look_up(groups, group).ok_or_else(|| unknown("group", group, GROUP))?.0,
            None => record.and_then(|it| it.number(Record::PRIMARY_GROUP)).unwrap_or(0),
        };
        // As under Docker, a group that is given is the only one.
        let name = record.filter(|_| group.is_none()).map(|it| it.text(Record::NAME));
        let mut all_groups = vec![gid];
        for group in records(groups) {
            if split(group.text(Record::MEMBERS), b',').any(|member| Some(member) == name) {
                all_groups.extend(group.number(Record::ID).filter(|&other| other != gid));
            }
        }
        let home = record.map(|it| it.text(Record::HOME)).filter(|home| !home.is_empty());
        let home = home.unwrap_or(if uid == 0 { b"/root" } else { b"/" }).into();
        Ok(Self { uid, gid, groups: all_groups, home })
    }
}

/// The names of users, or of groups.
pub(crate) struct Names(BTreeMap<u32, Vec<u8>>);

impl Names {
    pub(crate) fn of_users() -> Self {
        Self::read(PASSWD)
    }

    pub(crate) fn of_groups() -> Self {
        Self::read(GROUP)
    }

    fn read(path: &str) -> Self {
        const MAX_NAME_BYTES: usize = 256;
        let mut names = BTreeMap::new();
        for record in records(&files::read(path).unwrap_or_default()) {
            let name = record.text(Record::NAME);
            if let Some(id) = record.number(Record::ID).filter(|_| name.len() <= MAX_NAME_BYTES) {
                names.entry(id).or_insert_with(|| name.into());
            }
        }
        Self(names)
    }

    /// It is empty for an id that has no name.
    pub(crate) fn get(&self, id: u32) -> &[u8] {
        self.0.get(&id).map_or(b"", Vec::as_slice)
    }
}

fn records(table: &[u8]) -> impl Iterator<Item = Record<'_>> {
    lines(table).map(Record)
}

/// The id that a name or a number means, and its record if it has one.
fn look_up<'a>(table: &'a [u8], wanted: &[u8]) -> Option<(u32, Option<Record<'a>>)> {
    if let Some(id) = parse_decimal(wanted) {
        return Some((id, records(table).find(|it| it.number(Record::ID) == Some(id))));
    }
    match records(table).find(|it| it.text(Record::NAME) == wanted) {
        Some(record) => Some((record.number(Record::ID)?, Some(record))),
        None => (wanted == b"root").then_some((0, None)),
    }
}

fn unknown(what: &str, name: &[u8], file: &str) -> Failure {
    let name = String::from_utf8_lossy(&name[..name.len().min(256)]);
    let problem = format!("the image has no {what} \"{name}\" in {file}; add it, or use a number");
    Failure::new(Errno::INVAL, problem)
}

#[cfg(test)]
mod tests {
    use super::*;

    const USERS: &[u8] = b"\nbroken:x:?\napp:x:1000:100:App:/srv:/bin/sh\nbare:x:7:7:::\n";
    const GROUPS: &[u8] = b"users:x:100:app\naudio:x:29:apple,app\nvideo:x:44:apple\n";

    fn find(wanted: &str) -> Result<User> {
        User::find_in(USERS, GROUPS, wanted.as_bytes())
    }

    fn user(uid: u32, groups: &[u32], home: &str) -> User {
        User { uid, gid: groups[0], groups: groups.into(), home: home.into() }
    }

    #[test]
    fn a_name_and_its_number_give_the_same_user() {
        for wanted in ["app", "1000", "app:"] {
            assert_eq!(find(wanted).unwrap(), user(1000, &[100, 29], "/srv"), "{wanted}");
        }
    }

    #[test]
    fn a_group_replaces_all_others() {
        assert_eq!(find("app:video").unwrap(), user(1000, &[44], "/srv"));
        assert_eq!(find(":5").unwrap(), user(0, &[5], "/root"));
    }

    #[test]
    fn root_and_numbers_need_no_record() {
        for wanted in ["", "root", "root:root", "0"] {
            assert_eq!(find(wanted).unwrap(), user(0, &[0], "/root"), "{wanted}");
        }
        assert_eq!(find("4242").unwrap(), user(4242, &[0], "/"));
        assert_eq!(find("bare").unwrap(), user(7, &[7], "/"));
    }

    #[test]
    fn an_unknown_name_is_reported_with_its_file() {
        let message = |wanted| find(wanted).unwrap_err().to_string();
        assert!(message("ap").contains("no user \"ap\" in /etc/passwd"));
        assert!(message("broken").contains("no user \"broken\""));
        assert!(message("app:wheel").contains("no group \"wheel\" in /etc/group"));
    }
}
