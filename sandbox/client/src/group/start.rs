//! Starts a copy of a whole group, on a new private network.

use calve_home::Turn;
use calve_protocol::group::{MAX_NAME_LEN, Membership, Peer};
use calve_protocol::manifest::{Manifest, Share};
use calve_protocol::random_hex;

use super::{Group, in_parallel};
use crate::error::from_protocol;
use crate::home::check_group_name;
use crate::source::{MemberSource, Source, find_member};
use crate::start::{Plan, new_link};
use crate::{Builder, Error, Home, Result};

impl Builder {
    /// Starts a copy of the group that this builder [clones](Self::from_group_snapshot) or
    /// [forks](Group::fork), on a new private network. If any member fails to start, none is kept.
    ///
    /// The members keep their hostnames, their addresses and their connections to each other. The
    /// builder's [name](Self::name) is the new group's, and each sandbox is called `GROUP-HOSTNAME`.
    /// Ports and gdb are for the [main member](Self::main_member). A shared directory goes to the
    /// members that have one at its path. A secret goes to those that had one of its name, or else
    /// to the main member. Every other setting is for all.
    pub fn start_group(&self) -> Result<Group> {
        let name = self.name_of_group()?;
        let builders = self.member_builders(&name)?;
        let plans = plan_all(&builders)?;
        let home = self.home.clone().map_or_else(Home::from_env, Ok)?;
        let _turn = home.take_turn(&name, Turn::Join)?;
        let find_members = || home.registry()?.members(&name).map_err(from_protocol);
        if self.name.is_some() && !find_members()?.is_empty() {
            return Err(Error::GroupExists(name));
        }

        // A member's sockets are made as late as they can be, so that few are open at a time.
        let mut peers = vec![Vec::new(); plans.len()];
        let mut launches = Vec::new();
        for (index, mut plan) in plans.into_iter().enumerate() {
            let member = &builders[index].0.member;
            plan.peers = std::mem::take(&mut peers[index]);
            for (later, (other, _)) in builders.iter().enumerate().skip(index + 1) {
                let [own, theirs] = new_link()?;
                plan.peers.push(Peer { member: other.member.clone(), link: own });
                peers[later].push(Peer { member: member.clone(), link: theirs });
            }
            launches.push((member, plan.begin()?, plan));
        }
        let (started, ()) = in_parallel(
            launches,
            |(member, launch, plan)| match plan.finish(launch) {
                Ok(sandbox) => Ok((member.clone(), sandbox)),
                Err(error) => Err(error.of_member(&member.name)),
            },
            || (),
        );
        let members: Vec<_> = started.into_iter().collect::<Result<_>>()?;
        Ok(Group { home: members[0].1.home.clone(), name, members })
    }

    /// The part of [`Self::start_group`] that needs no VM.
    pub(crate) fn prepare_group(&self) -> Result<()> {
        plan_all(&self.member_builders(&self.name_of_group()?)?).map(drop)
    }

    fn name_of_group(&self) -> Result<String> {
        match &self.name {
            Some(name) => check_group_name(name).map(|()| name.clone()),
            None => Ok(format!("net-{}", random_hex(4).map_err(from_protocol)?)),
        }
    }

    fn member_builders(&self, group: &str) -> Result<Vec<(Membership, Self)>> {
        let Source::Group(source) = &self.source else {
            return Err(Error::Config("only a group's snapshot or fork starts as a group".into()));
        };
        if self.group.is_some() {
            return Err(Error::Config(
                "the copy of a group gets a new network, and cannot join one; --name names it"
                    .into(),
            ));
        }
        let members = source.open()?;
        let main = find_member(members.iter().map(|it| &it.member), self.main_member.as_deref())?;
        let mut builders = Vec::new();
        for (index, MemberSource { member, source, mut inherited, secrets }) in
            members.into_iter().enumerate()
        {
            let name = format!("{group}-{}", member.name);
            if name.len() > MAX_NAME_LEN {
                return Err(Error::Config(format!(
                    "a member's copy would be called {name:?}, which is longer than {MAX_NAME_LEN} \
                     characters; give the group's copy a shorter name"
                )));
            }
            let place = Membership { group: group.into(), member };
            inherited.group = Some(place.clone());
            let mut builder = Self { source, inherited, name: Some(name), ..self.clone() };
            builder.secrets.inherited = secrets;
            if index != main {
                (builder.published, builder.gdb) = (Vec::new(), None);
            }
            builders.push((place, builder));
        }
        let manifests = builders.iter().map(|(_, builder)| manifest_of(&builder.source));
        let manifests = manifests.collect::<Result<Vec<_>>>()?;
        hand_out_shares(&mut builders, &manifests, &self.shares);
        hand_out_secrets(&mut builders, &manifests, main);
        Ok(builders)
    }
}

fn manifest_of(source: &Source) -> Result<Option<Manifest>> {
    Ok(match source {
        Source::Snapshot(snapshot) => Some(snapshot.open()?.manifest),
        Source::Fork(snapshot) => Some(snapshot.manifest.clone()),
        _ => None,
    })
}

/// Leaves each member the directories that it has a place for. One for which none has a place stays
/// with all, to be refused.
fn hand_out_shares(
    builders: &mut [(Membership, Builder)],
    manifests: &[Option<Manifest>],
    given: &[Share],
) {
    let mut places = Vec::new();
    for manifest in manifests {
        let shares = manifest.iter().flat_map(|it| &it.shares);
        places.push(Vec::from_iter(shares.map(Share::guest_path)));
    }
    for ((_, builder), own) in builders.iter_mut().zip(&places) {
        let is_for_others = |share: &Share| {
            let path = share.guest_path();
            !own.contains(&path) && places.iter().any(|other| other.contains(&path))
        };
        builder.shares = given.iter().filter(|share| !is_for_others(share)).cloned().collect();
    }
}

/// Leaves each member the secrets whose names it had. The main member also gets those that none had.
fn hand_out_secrets(
    builders: &mut [(Membership, Builder)],
    manifests: &[Option<Manifest>],
    main: usize,
) {
    let mut names = Vec::new();
    for manifest in manifests {
        let had = manifest.as_ref().and_then(|it| it.secrets.as_ref());
        names.push(had.map_or(&[][..], |it| &it.names));
    }
    for (index, (_, builder)) in builders.iter_mut().enumerate() {
        builder.secrets.own.retain(|secret| {
            let name = &secret.binding.name;
            names[index].contains(name)
                || index == main && !names.iter().any(|it| it.contains(name))
        });
    }
}

fn plan_all(builders: &[(Membership, Builder)]) -> Result<Vec<Plan<'_>>> {
    let mut plans = Vec::new();
    for (place, builder) in builders {
        plans.push(Plan::new(builder, &mut |_| {}).map_err(|it| it.of_member(&place.member.name))?);
    }
    Ok(plans)
}
