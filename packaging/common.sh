# The scripts in this directory share these functions.
# shellcheck shell=bash

fail() {
  echo "$0: $*" >&2
  exit 1
}

# Each argument is PROGRAM=PACKAGE.
need() {
  local pair missing=()
  for pair; do command -v "${pair%=*}" >/dev/null || missing+=("${pair#*=}"); done
  ((${#missing[@]} == 0)) || fail "install what Debian calls: ${missing[*]}"
}

# Prints the path of every library that these files link to.
libraries_of() {
  local file
  for file; do ldd "$file"; done | grep -o '/[^ ]*' | sort -u
}

# Prints the Debian package that owns this file, or nothing.
package_of() {
  { dpkg-query -S "*/${1#/}" "$1" "${1#/usr}" 2>/dev/null || true; } | awk -F '[:,]' '!/^diversion/ && !found++ { print $1 }'
}

# Usage: copy_licence PACKAGE DIR
copy_licence() {
  [[ ! -f /usr/share/doc/$1/copyright ]] || install -D -m 644 "/usr/share/doc/$1/copyright" "$2/$1"
}
