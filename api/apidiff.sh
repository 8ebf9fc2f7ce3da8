#!/usr/bin/env bash
# Fails if the Go API differs from the one in api/go/. With --record it takes in additions, but nothing incompatible.
set -euo pipefail
cd "$(dirname "$0")/.."

# Export data has the paths of source files, which must not be those of one machine.
GOFLAGS="$(go env GOFLAGS) -trimpath"
export GOFLAGS
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
GOBIN=$tools go install golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f
apidiff=$tools/apidiff

module=$(go list -m)
packages=$(go list -f '{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}' ./... | grep -vE "/internal/|^$module/e2e$")
status=0
fail() {
	printf '%s\n' "$@" >&2
	status=1
}

for baseline in api/go/*.export; do
	[[ ! -e $baseline ]] || grep -q "/$(basename "$baseline" .export)$" <<<"$packages" || fail "incompatible with $baseline: the package is gone"
done

for package in $packages; do
	baseline=api/go/${package##*/}.export
	incompatible='' changes='the package is new'
	if [[ -e $baseline ]]; then
		changes=$("$apidiff" "$baseline" "$package")
		[[ -z $changes ]] || incompatible=$("$apidiff" -incompatible "$baseline" "$package")
	fi
	if [[ -n $incompatible ]]; then
		fail "incompatible with $baseline:" "$incompatible"
	elif [[ -n $changes && ${1-} == --record ]]; then
		"$apidiff" -w "$baseline" "$package"
	elif [[ -n $changes ]]; then
		fail "$baseline lacks these; to support them for good, run api/record.sh:" "$changes"
	fi
done
exit $status
