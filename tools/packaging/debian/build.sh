#!/usr/bin/env bash
# Makes a Debian package of a ringwake binary, and prints its path. Needs dpkg-dev, and no root.
#   build.sh PATH_TO_RINGWAKE [OUTPUT_DIRECTORY]
# DEBFULLNAME and DEBEMAIL name the maintainer.
set -euo pipefail
umask 022
here=$(dirname "$(readlink -f "$0")")
top=$here/../../..
binary=$(readlink -e "${1:?name a ringwake binary}") || { echo "there is no file $1" >&2; exit 1; }
version=$("$binary" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)
package=$(readlink -m "${2:-.}")/ringwake_${version}_$architecture.deb
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root

install -D "$binary" "$root/usr/bin/ringwake"
install -D -m 644 "$here/ringwake.service" "$root/lib/systemd/system/ringwake.service"
install -D -m 640 "$here/server.properties" "$root/etc/ringwake/server.properties"
install -D -m 644 "$here/../prometheus/alerts.yml" "$root/usr/share/ringwake/alerts.yml"
install -D -m 644 "$top/LICENSE" "$root/usr/share/doc/ringwake/copyright"
install -m 644 "$top/README.md" "$root/usr/share/doc/ringwake"
install -D -m 644 -t "$root/usr/share/doc/ringwake/docs" "$top"/docs/*
for completion in bash:bash-completion/completions/ringwake zsh:zsh/vendor-completions/_ringwake \
    fish:fish/vendor_completions.d/ringwake.fish; do
    "$binary" completions "${completion%:*}" | install -D -m 644 /dev/stdin "$root/usr/share/${completion#*:}"
done

# dpkg-shlibdeps works only beside a debian/control.
install -D /dev/null "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$binary" | sed 's/^shlibs:Depends=//')
size_kib=$(du -sk "$root" | cut -f1)
install -D -t "$root/DEBIAN" "$here"/{postinst,prerm,postrm}
echo /etc/ringwake/server.properties >"$root/DEBIAN/conffiles"
cat >"$root/DEBIAN/control" <<END
Package: ringwake
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-Ringwake} <${DEBEMAIL:-root@localhost}>
Installed-Size: $size_kib
Depends: passwd, $libraries
Section: net
Priority: optional
Description: Kafka-compatible replicated log that flushes every acknowledged write
 The broker, its operator commands and a systemd unit. It needs Linux 6.1 or later.
END
mkdir -p "$(dirname "$package")"
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
