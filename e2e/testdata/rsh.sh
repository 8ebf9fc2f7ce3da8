#!/bin/sh
# rsh.sh HOST COMMAND... stands in for ssh. It runs the command in the network namespace
# of the process $REMOTE_PID, and like ssh it passes on none of its own environment.
shift
exec nsenter --net --target "$REMOTE_PID" env -i PATH="$PATH" TMPDIR="$(mktemp -dp "$PWD")" sh -c "$*"
