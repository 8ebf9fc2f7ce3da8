// Package e2e holds the tests that need real processes or namespaces. It has no other code.
package e2e
