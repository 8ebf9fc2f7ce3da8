// Package etcd lets TUTTI_RENDEZVOUS be etcd://host:port,host:port/prefix. Import it for that effect:
//
//	import _ "github.com/tutti-ccl/tutti/etcd"
//
// The options ca, cert and key name files, as in ?ca=/etc/etcd/ca.pem. Any of them turns TLS on, as does tls=on.
// etcd holds addresses, and no secret. A running job does not need it.
package etcd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/socket"
)

func init() { directory.RegisterEtcd(open) }

// callLimit bounds one call, so that a caller can say what it is waiting for.
const callLimit = 3 * time.Second

// store is a [directory.Store] in etcd. An entry's key is prefix/topic/name. It is safe for concurrent use.
type store struct {
	client *clientv3.Client
	prefix string
}

func open(at *url.URL, needsTLS bool) (directory.Store, error) {
	// The back-off is short, since the members of an elastic group must be back within a second
	// of a server that restarts empty, before a newcomer takes it for unused.
	reconnect := grpc.ConnectParams{
		Backoff: backoff.Config{
			BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 300 * time.Millisecond,
		},
		MinConnectTimeout: callLimit,
	}
	config := clientv3.Config{
		Endpoints:            strings.Split(at.Host, ","),
		Logger:               zap.NewNop(),
		DialOptions:          []grpc.DialOption{grpc.WithConnectParams(reconnect), grpc.WithNoProxy()},
		DialKeepAliveTime:    directory.Lifetime,
		DialKeepAliveTimeout: callLimit,
		MaxCallRecvMsgSize:   2 * directory.MaxEntries * directory.MaxValue,
	}
	var err error
	options := at.Query()
	switch {
	case options.Has("tls"):
		files := transport.TLSInfo{TrustedCAFile: options.Get("ca"), CertFile: options.Get("cert"), KeyFile: options.Get("key")}
		if config.TLS, err = files.ClientConfig(); err != nil {
			return nil, fmt.Errorf("etcd's certificates: %w", err)
		}
	case needsTLS:
		return nil, errors.New("TUTTI_TLS is on, and etcd would be reached in clear: add ?ca=FILE or ?tls=on")
	}
	client, err := clientv3.New(config)
	return &store{client, path.Join(at.Path, "tutti")}, err
}

func (s *store) Close() { _ = s.client.Close() }

func (s *store) List(ctx context.Context, topic string) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	prefix := path.Join(s.prefix, topic) + "/"
	found, err := s.client.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithLimit(directory.MaxEntries))
	if err != nil {
		return nil, s.explain(err)
	}
	values := make(map[string]string)
	for _, pair := range found.Kvs {
		values[strings.TrimPrefix(string(pair.Key), prefix)] = string(pair.Value)
	}
	return values, nil
}

func (s *store) Scan(ctx context.Context, topic string, wanted func(name string) bool) (map[string]string, error) {
	values, err := s.List(ctx, topic)
	maps.DeleteFunc(values, func(name, _ string) bool { return !wanted(name) })
	return values, err
}

func (s *store) Put(ctx context.Context, topic, name, value string) error {
	_, err := s.do(ctx, clientv3.OpPut(path.Join(s.prefix, topic, name), value))
	return err
}

func (s *store) Get(ctx context.Context, topic, name string) (string, error) {
	answer, err := s.do(ctx, clientv3.OpGet(path.Join(s.prefix, topic, name)))
	if err != nil || len(answer.Get().Kvs) == 0 {
		return "", err
	}
	return string(answer.Get().Kvs[0].Value), nil
}

func (s *store) Remove(ctx context.Context, topic, name string) error {
	_, err := s.do(ctx, clientv3.OpDelete(path.Join(s.prefix, topic, name)))
	return err
}

func (s *store) do(ctx context.Context, op clientv3.Op) (clientv3.OpResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	answer, err := s.client.Do(ctx, op)
	if err != nil {
		return answer, s.explain(err)
	}
	return answer, nil
}

// explain names the servers in an error, and says what a timeout is likely to mean.
func (s *store) explain(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("no answer; is it down, or does it want TLS or another certificate?")
	}
	return fmt.Errorf("etcd at %v: %w", s.client.Endpoints(), err)
}

func (s *store) putLeased(ctx context.Context, key, value string) (clientv3.LeaseID, error) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	lease, err := s.client.Grant(ctx, int64(directory.Lifetime/time.Second))
	if err != nil {
		return 0, s.explain(err)
	}
	if _, err := s.client.Put(ctx, key, value, clientv3.WithLease(lease.ID)); err != nil {
		return 0, s.explain(err)
	}
	return lease.ID, nil
}

// Post stores an entry under a lease, so that it expires if this process dies. A goroutine renews the lease until
// withdraw is called, and stores the entry again if etcd has lost it.
func (s *store) Post(ctx context.Context, topic, name, value string) (withdraw func(), err error) {
	key := path.Join(s.prefix, topic, name)
	lease, err := s.putLeased(ctx, key, value)
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.Background())
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for socket.Sleep(life, directory.Lifetime/10) {
			if s.renew(life, lease) {
				continue
			}
			if fresh, err := s.putLeased(life, key, value); err == nil {
				lease = fresh
			}
		}
	})
	return sync.OnceFunc(func() {
		stop()
		renewing.Wait()
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = s.client.Revoke(ctx, lease) // or it expires
	}), nil
}

func (s *store) renew(ctx context.Context, lease clientv3.LeaseID) bool {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	_, err := s.client.KeepAliveOnce(ctx, lease)
	return err == nil
}
