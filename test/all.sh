#!/usr/bin/env bash
# Sets up a fresh machine, then lints, type-checks and runs every test. A skipped suite is a failure.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PATH:/usr/sbin"

npm ci

# Each of these Debian packages has a command of the same name.
missing=()
for program in redis-server redis-sentinel rabbitmq-server chromium firefox-esr openssl curl git; do
  command -v "$program" >/dev/null || missing+=("$program")
done
if ((${#missing[@]})); then
  if ! command -v apt-get >/dev/null; then
    echo "Install these, then run this again: ${missing[*]}" >&2
    exit 1
  fi
  as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

npm run lint
npm run typecheck
REQUIRE_ALL=1 npm test
