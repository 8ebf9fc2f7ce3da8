"""Hands the KV-cache blocks of a request from a prefill engine to a decode engine. It knows nothing of vLLM.

An engine has one scheduler and a worker for each tensor-parallel rank, and each of those has an agent. Workers move
the blocks. Schedulers do all the talking, so the two engines may have any numbers of ranks.

1. In the step that ends a prompt, the prefill workers grant its blocks under a random name. So the grant is in force
   before anyone learns the name.
2. When the request has finished, its ticket leaves with the response, and the grant gets a lease.
3. The decode scheduler gets the ticket. It reads the prefill engine's manifest once, which is the handshake, and
   claims the grant. It repeats the claim, which renews the lease, for as long as the request waits.
4. Each decode worker pulls its heads of the blocks that it lacks, from the ranks that have them.
5. The decode scheduler releases the grant, whether the load succeeded or not. The prefill workers revoke it, and only
   then are the blocks free. The end of the lease, or of the decode engine, has the same effect.
   Several requests may share a ticket, as the samples of one prompt do. The grant then outlasts the last of their
   claims for a moment, in case another is on its way.

A pull succeeds only under the grant of that request in that run of the prefill engine. Nothing else is needed for
safety, so a lost or late message can only delay the freeing of blocks or fail a load.
"""
