// Package plan describes one rank's part in a collective, as plain data. Package algo makes plans, and package engine
// runs them. A plan never changes once it is made, so any goroutine may read it. This package imports only transport,
// for the dimensions of the staging buffer, and the packages that name reductions and their formats.
//
// A message is cut into chunks, and a plan lists the steps that move one chunk. Running those steps for one chunk is a
// round. So the size of a plan, like the memory that it stages through, does not depend on the size of the message.
//
// Rounds overlap as in a software pipeline. Time passes in ticks. In tick t the steps run in order, each for round
// t-Lag. Then round t-Depth+1 retires: its transfers are waited for, and its scratch space and slot are given up.
//
// A plan for device memory follows some further rules, which device.go states. So do a quantised plan and a zero-copy plan,
// in quantized.go and zerocopy.go.
package plan
