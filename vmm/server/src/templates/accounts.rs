//! The accounts in a guest: finding their homes, and adding the one that E2B's programs expect.

use std::io::{ErrorKind, Read};
use std::time::Duration;

use calve_sandbox::{Error, Sandbox};

use crate::fault::{Kind, Result};

pub(crate) const DEFAULT_USER: &str = "user";
/// A script for `sh -c`, whose argument is the name of an account.
pub(crate) const ADD_ACCOUNT: &str = include_str!("add_account.sh");
const MAX_PASSWD_LEN: u64 = 4 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Adds [`DEFAULT_USER`].
pub(crate) fn add_account(sandbox: &Sandbox) -> Result<()> {
    let mut command = sandbox.command("/bin/sh");
    command.args(["-c", ADD_ACCOUNT, "sh", DEFAULT_USER]).user("root").current_dir("/");
    let output = command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").timeout(TIMEOUT).output()?;
    if output.status.success() {
        return Ok(());
    }
    let reason = String::from_utf8_lossy(output.stderr.trim_ascii());
    Err(Kind::Internal.because(format!("cannot add the account `user`: {reason:.500}")))
}

/// The home of the account with this name or uid, if the guest has one.
pub(crate) fn find_home(sandbox: &Sandbox, user: &str) -> Result<Option<String>> {
    let mut table = Vec::new();
    match sandbox.files().owner("root").open("/etc/passwd") {
        Err(Error::Guest(cause)) if cause.kind() == ErrorKind::NotFound => {}
        file => drop(file?.take(MAX_PASSWD_LEN).read_to_end(&mut table)?),
    }
    let home = home_in(&String::from_utf8_lossy(&table), user);
    Ok(home.or_else(|| (user == "root").then(|| "/root".into())))
}

fn home_in(passwd: &str, user: &str) -> Option<String> {
    passwd.lines().find_map(|line| match Vec::from_iter(line.split(':'))[..] {
        [name, _, uid, _, _, home, ..] if name == user || uid == user => {
            Some(if home.starts_with('/') { home } else { "/" }.into())
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::home_in;

    #[test]
    fn fuzz_e2b_passwd() {
        let sample = "root:x:0:0::/root:/bin/sh\napp:x:7:7::/srv:\n";
        assert_eq!(["app", "7"].map(|it| home_in(sample, it).unwrap()), ["/srv"; 2]);
        calve_fuzz::check(&[sample.into()], 5000, |input| {
            let table = String::from_utf8_lossy(input);
            assert!(home_in(&table, "app").is_none_or(|home| home.starts_with('/')));
            assert_eq!(home_in(&table, "app:7"), None);
        });
    }
}
