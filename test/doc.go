// Package test holds the tests that need real processes or namespaces. It has no other code.
package test
