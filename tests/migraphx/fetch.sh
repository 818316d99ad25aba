#!/bin/sh
# Unpacks Debian sid's MIGraphX, with the C library that it needs, into the folder given.
# It installs nothing, needs no root, and uses the Debian mirror of this machine's apt.
set -eu
packages="libmigraphx-c3 libmigraphx-c-dev migraphx-tools
    libc6 libstdc++6 libgcc-s1 libprotobuf32t64 libsqlite3-0 zlib1g"
keyring=${DEBIAN_KEYRING:-/usr/share/keyrings/debian-archive-keyring.gpg}
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' |
    grep -m 1 -E '/debian/$|/debian\.list/$' || true)}
if [ -z "$mirror" ]; then
    echo "apt's sources name no Debian mirror: set DEBIAN_MIRROR to one" >&2
    exit 1
fi

mkdir -p "$1"
cd "$1"
rm -rf apt root
mkdir -p apt/lists/partial apt/empty root
cd apt
touch status
echo "deb [signed-by=$keyring] $mirror sid main" > sources.list
# Read after the machine's own settings, so that its proxy still applies.
cat > apt.conf <<CONF
#clear APT::Update;
Acquire::Languages "none";
Dir::Cache "$PWD";
Dir::Etc::SourceList "$PWD/sources.list";
Dir::Etc::SourceParts "$PWD/empty";
Dir::State::Lists "$PWD/lists";
Dir::State::Status "$PWD/status";
CONF
apt-get -qq -c apt.conf update --error-on=any
apt-get -qq -c apt.conf download $packages
for package in *.deb; do
    # The GPU's kernels take 400 MB, and the `ref` target needs none of them.
    dpkg --fsys-tarfile "$package" |
        tar --extract --directory ../root --exclude 'libmigraphx_device.*'
done
cd ..
rm -r apt
