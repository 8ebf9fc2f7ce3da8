package tutti_test

import "github.com/tutti-ccl/tutti"

type sliceOf[E tutti.Element] []E

func isData[_ tutti.Data]() {}

// apidiff does not look into a union. These fail to compile if Element or Data loses a type.
var _ = []func(){
	isData[sliceOf[int]], isData[sliceOf[int8]], isData[sliceOf[int16]], isData[sliceOf[int32]], isData[sliceOf[int64]],
	isData[sliceOf[uint8]], isData[sliceOf[uint16]], isData[sliceOf[uint32]], isData[sliceOf[uint64]],
	isData[sliceOf[float32]], isData[sliceOf[float64]], isData[sliceOf[tutti.Float16]], isData[sliceOf[tutti.BFloat16]],
	isData[sliceOf[tutti.Float8E4M3]], isData[sliceOf[tutti.Float8E5M2]], isData[tutti.Buffer],
}
