module github.com/tutti-ccl/tutti/bench

go 1.26.0
