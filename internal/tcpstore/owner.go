package tcpstore

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// These structures are those of sock_diag(7) and linux/inet_diag.h.
type (
	diagSocketID struct {
		LocalPort, RemotePort       [2]byte
		LocalAddress, RemoteAddress [16]byte
		Interface                   uint32
		Cookie                      [2]uint32
	}
	diagRequest struct {
		Header                          unix.NlMsghdr
		Family, Protocol, Extensions, _ uint8
		States                          uint32
		ID                              diagSocketID
	}
	diagReply struct {
		Header                                    unix.NlMsghdr
		Family, State, Timer, Retransmissions     uint8
		ID                                        diagSocketID
		Expires, Unread, Unacknowledged, UID, Ino uint32
	}
)

// errNoOwner means that no process has the socket open.
var errNoOwner = errors.New("no process has the socket")

// owner returns the user who made the TCP socket that has these two ends. A listener's remote end is zero.
// The kernel looks the socket up in its hash table, so the cost does not grow with the number of sockets.
// It also finds an IPv6 socket that is connected to an IPv4 address, as those of PyTorch's clients are.
func owner(local, remote *unix.SockaddrInet4) (uid int, err error) {
	const all = ^uint32(0) // as states it means any, and as a cookie it means none
	request := diagRequest{Family: unix.AF_INET, Protocol: unix.IPPROTO_TCP, States: all}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	request.ID.Cookie = [2]uint32{all, all}
	binary.BigEndian.PutUint16(request.ID.LocalPort[:], uint16(local.Port))
	binary.BigEndian.PutUint16(request.ID.RemotePort[:], uint16(remote.Port))
	copy(request.ID.LocalAddress[:], local.Addr[:])
	copy(request.ID.RemoteAddress[:], remote.Addr[:])

	reply, err := askKernel(request)
	if errors.Is(err, unix.ENOENT) {
		return 0, errNoOwner
	}
	if err != nil {
		return 0, fmt.Errorf("sock_diag: %w", err)
	}
	// A closed socket has no inode, and may show as root's. If the socket is gone, the kernel may answer for a listener on its port.
	if reply.Ino == 0 || reply.ID.RemotePort != request.ID.RemotePort {
		return 0, errNoOwner
	}
	return int(reply.UID), nil
}

func askKernel(request diagRequest) (reply diagReply, err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return reply, err
	}
	defer closeDescriptor(fd)
	message, err := binary.Append(nil, binary.NativeEndian, request)
	if err != nil {
		return reply, err
	}
	// The kernel has queued its answer by the time that this returns.
	if err := unix.Sendto(fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return reply, err
	}
	// Attributes follow the reply. They are of no use here, and the kernel cuts them off.
	message = make([]byte, binary.Size(reply))
	if _, err := unix.Read(fd, message); err != nil {
		return reply, err
	}
	if _, err := binary.Decode(message, binary.NativeEndian, &reply); err != nil {
		return reply, err
	}
	if reply.Header.Type != unix.SOCK_DIAG_BY_FAMILY {
		negated := int32(binary.NativeEndian.Uint32(message[unix.NLMSG_HDRLEN:]))
		return reply, unix.Errno(-negated)
	}
	return reply, nil
}
