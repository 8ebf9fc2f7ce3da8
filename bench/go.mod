module github.com/tutti-ccl/tutti/bench

go 1.26.0

require (
	github.com/tutti-ccl/tutti v0.0.0
	golang.org/x/sys v0.50.0
)

replace github.com/tutti-ccl/tutti => ../
