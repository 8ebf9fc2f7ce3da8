version: "2"
run:
  build-tags: [guest]
linters:
  default: standard
  enable: [copyloopvar, errorlint, misspell, nolintlint, revive, usestdlibvars]
  settings:
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [comments, std-error-handling]
    rules:
      - {linters: [revive], text: dot-imports, path: 'gen/'} # as avo is meant to be used
      - {linters: [unused], text: '(field link|\.links) is unused'} # it misses uses through a type parameter
      - {linters: [errcheck], source: '^\s*blames\('} # a test's assertion, which also returns what it found
formatters:
  enable: [gofmt]
