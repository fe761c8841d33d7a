#!/usr/bin/env bash
# Prints a container engine's seccomp profile with io_uring's three system calls allowed. Needs jq.
#   seccomp.sh DEFAULT_PROFILE >ringwake-seccomp.json
set -euo pipefail
jq '["io_uring_setup", "io_uring_enter", "io_uring_register"] as $calls
    | if has("defaultAction") then . else error("this is not a seccomp profile") end
    | .syscalls = [(.syscalls // [])[] | .names -= $calls | select(.names != [])]
        + [{names: $calls, action: "SCMP_ACT_ALLOW"}]' "${1:?name the default profile of Docker or Podman}"
