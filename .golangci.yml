version: "2"
linters:
  default: standard
  enable: [copyloopvar, errorlint, misspell, nolintlint, revive, unconvert, usestdlibvars]
  settings:
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [comments, std-error-handling]
formatters:
  enable: [gofmt]
