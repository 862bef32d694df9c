#!/usr/bin/env bash
# prepare.sh FOLDER: fetches all that the live tests need, since they run with no network.
# That is Docker, Compose, and a Debian root with wheels and packages, to be the base image.
set -euo pipefail
live=$1
root=$(realpath "$(dirname "$0")/../..")
mkdir -p "$live" && cd "$live"

command -v dockerd debootstrap ssh rsync ip >/dev/null && [ -e tools ] || {
    apt-get update -q
    apt-get install -qy --no-install-recommends docker.io iptables debootstrap openssh-client rsync iproute2
    touch tools
}
[ -x compose/bin/docker-compose ] || micromamba create -y -q -p "$PWD/compose" -c conda-forge docker-compose
[ -e base.done ] && exit

rm -rf base
debootstrap --variant=minbase bookworm base >debootstrap.log
chroot base apt-get install -qy --no-install-recommends python3.11-venv libosmesa6 openssh-server rsync procps
chroot base apt-get clean
"$root/.venv/bin/pip" wheel --quiet --constraint "$root/constraints.txt" --wheel-dir base/wheels "$root" hatchling humanize
rm base/wheels/pgkq-*
printf '[global]\nno-index = true\nfind-links = /wheels\n' >base/etc/pip.conf
mkdir base/debs
chroot base sh -c 'cd /debs && apt-get download hello && mv hello_*.deb hello.deb'
(cd base/debs && dpkg-deb --field hello.deb && printf 'Filename: hello.deb\nSize: %s\nSHA256: %s\n' \
    "$(stat -c %s hello.deb)" "$(sha256sum <hello.deb | cut -d' ' -f1)") >base/debs/Packages
echo 'deb [trusted=yes] file:/debs ./' >base/etc/apt/sources.list
touch base.done
