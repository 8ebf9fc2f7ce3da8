// Package onesided is the protocol behind package transfer.
package onesided
