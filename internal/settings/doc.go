// Package settings holds the one table behind every option, every TUTTI_ variable and their docs, and reads them into [Values].
//
// Values are plain data, which the runtime interprets. The package imports only leaves, such as the tables of transports
// and of algorithms' names and the parser of fault rules, and so can refuse every bad value without importing what uses it.
//
// A Values belongs to whoever loaded it, and is read-only once it is shared. The package's own state is safe for concurrent use.
// No error or log line shows the secret, or a value that may be the secret by mistake.
package settings
