#!/usr/bin/env bash
# Adds whatever is newly exported to the records in api/. It needs Go, make, a C compiler and Python.
set -euo pipefail
cd "$(dirname "$0")/.."

api/apidiff.sh --record
FAIL_ON_SKIP=1 go test ./capi ./cmd/tutti ./internal/settings ./python -run TheSurfaceIsAsRecorded -record
