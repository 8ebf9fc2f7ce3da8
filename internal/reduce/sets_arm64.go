package reduce

// Every arm64 processor has NEON. The runtime's copy already uses the widest loads and stores, so there is no kernel for that.
func vectorSets() []kernelSet {
	return []kernelSet{{name: "NEON", table: tableNEON}}
}
