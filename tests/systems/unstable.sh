#!/usr/bin/env bash
# Packages of Debian unstable, without installing them. It needs a Debian system, and root.
#   unstable.sh fetch FOLDER PACKAGE...   unpacks them, with all that they need
#                                         ARCHITECTURE=arm64 takes another processor's, SUITE another release's
#   unstable.sh run FOLDER COMMAND...     lays them over /usr, for that command alone
set -euo pipefail
action=$1 folder=$(realpath -m "$2")
shift 2

if [ "$action" = run ]; then
    exec unshare --mount sh -c 'mount -t overlay -o "lowerdir=$0/usr:/usr" overlay /usr && exec "$@"' "$folder" "$@"
fi

apt-get update -qq
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -1)
state=$folder/apt
mkdir -p "$state"/{lists,archives}/partial
touch "$state/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror ${SUITE:-unstable} main" >"$state/sources.list"
private=(-qq -o "Dir::State::Lists=$state/lists" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
    -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=/dev/null -o APT::Sandbox::User=root)
if [ -n "${ARCHITECTURE:-}" ]; then
    private+=(-o "APT::Architecture=$ARCHITECTURE" -o "APT::Architectures=$ARCHITECTURE")
fi
apt-get "${private[@]}" update
apt-get "${private[@]}" install -y --download-only --no-install-recommends "$@"
for package in "$state"/archives/*.deb; do dpkg -x "$package" "$folder"; done
rm -r "$state"
