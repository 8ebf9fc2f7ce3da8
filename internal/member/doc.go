// Package member decides who is in a communicator: which ranks are silent, dead
// or gone, and what the rest agree on.
//
// A Machine is one rank's part. It has no I/O, clock or goroutine: its owner feeds it
// messages, the time, and what happens to its connections. The owner sends its Message to each
// neighbour at every Tick and whenever the neighbour is Owed one. Messages may be lost,
// delayed, repeated or reordered. Each holds all that its sender knows.
//
// # Why there is only one outcome
//
// A decision is made by Paxos, with every rank an acceptor and a learner, and with the sets of
// promises and acceptances in the gossip. When all have voted there is only one possible value,
// which needs no leader: that is ballot 0.
//
// A quorum is a majority of the ranks that are not known to be gone, so that one rank of four
// goes on when three are killed. Plain Paxos does not allow that: two quorums, counted by ranks
// that know of different deaths, need not meet. Two invariants make it safe.
//
//  1. A rank that is taken for gone takes no further step. It has either said goodbye, or its
//     process has ended.
//  2. Whoever takes a rank for gone knows every promise and acceptance that the rank has made.
//
// If two quorums do not meet, one of them holds a rank that the other's counter takes for gone, and
// so knows the last word of. Either the later leader then knows the earlier proposal, and repeats
// it; or the earlier learner knows of the later ballot, and does not decide.
//
// A goodbye meets both invariants, since it is a message. A death meets them through the lifeline, a
// connection between two neighbours that carries no data.
//
// For the first invariant, a rank is dead only when its lifeline has reached an orderly end and its port
// refuses connections. A firewall can forge a refusal or a reset, so neither proves anything alone. The
// orderly end comes from the rank's own kernel, and only when its process ends: a rank that
// lets go of a lifeline first revokes it, by writing the one byte that a lifeline ever carries.
// A proxy is the exception, since its own kernel ends the connections that it holds. So the two ends compare the
// addresses that they see, and a lifeline on which those differ proves nothing. The refusal keeps a proxy that merely drops
// a connection from failing the job.
//
// For the second, a rank makes no promise or acceptance until every neighbour at the other end of one of
// its lifelines has heard of the ballot or the proposal. If such a neighbour is silent, the rank revokes
// the lifeline first. The byte is ahead of the end in the same stream, so the neighbour cannot miss it, and
// can no longer declare the rank dead. A new lifeline counts only after a message that names it, which brings all
// that the rank did before. News of a death then travels with all that its witness knew.
//
// None of this depends on time. The silence limit decides only how long ranks wait for each other.
package member
