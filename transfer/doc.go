// Package transfer moves blocks of memory, such as the pages of a KV cache, between
// processes that come and go and share no communicator.
//
// Each process has an [Agent], which registers named regions and links to other agents.
// It then pushes to their regions and pulls from them, without their applications' help.
//
//	err = errors.Join(agent.Link(ctx, prefill)...)
//	theirs, err := agent.Lookup(ctx, prefill, "kv")
//	err = agent.Do(ctx, transfer.PullBlocks(cache, theirs, transfer.Blocks{Dst: free, Src: filled}))
//
// Only a region's own agent ever writes it. So its owner can take pages back at any time,
// whatever state a peer is in: once [Grant.Revoke] or [Region.Revoke] returns, no late write lands.
package transfer
