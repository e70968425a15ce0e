#!/bin/sh
# Gives a guest the account $1 and its home, unless it has them. A new account can use sudo without a
# password. Of the image's programs, this needs only mkdir and chown.
set -eu
name=$1 owner='' home='' gid='' taken=' '
[ -d /etc ] || mkdir /etc
[ -e /etc/group ] || echo root:x:0: >/etc/group
[ -e /etc/passwd ] || echo 'root:*:0:0::/root:/bin/sh' >/etc/passwd

while IFS=: read -r entry _ id _ || { [ -n "$entry" ] && echo >>/etc/group; }; do
  taken="$taken$id "
  [ "$entry" != "$name" ] || gid=$id
done </etc/group
while IFS=: read -r entry _ id group _ directory _ || { [ -n "$entry" ] && echo >>/etc/passwd; }; do
  taken="$taken$id "
  [ "$entry" != "$name" ] || owner=$id:$group home=$directory
done </etc/passwd

if [ -z "$owner" ]; then
  id=1000 home=/home/$name shell=/bin/bash
  while [ "${taken#* "$id" }" != "$taken" ]; do id=$((id + 1)); done
  [ -x $shell ] || shell=/bin/sh
  [ -n "$gid" ] || echo "$name:x:$id:" >>/etc/group
  owner=$id:${gid:-$id}
  echo "$name:*:$owner::$home:$shell" >>/etc/passwd
  # It may be installed later, and then keeps this file.
  mkdir -p /etc/sudoers.d "$home"
  (umask 227 && echo "$name ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/calve-$id")
  chown "$owner" "$home"
elif [ "$home" = "/home/$name" ] && [ ! -d "$home" ]; then
  mkdir -p "$home"
  chown "$owner" "$home"
fi
