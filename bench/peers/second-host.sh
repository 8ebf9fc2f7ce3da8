#!/bin/sh
# Stands in for ssh, so that mpirun starts its daemon in the network namespace of process $SECOND_HOST.
shift # the host's address
exec nsenter --net --target "$SECOND_HOST" unshare --uts sh -c "hostname second-host; $*"
