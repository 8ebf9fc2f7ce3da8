// Package etcd lets TUTTI_RENDEZVOUS be etcd://host:port,host:port/prefix. Import it for that effect:
//
//	import _ "github.com/tutti-ccl/tutti/etcd"
//
// The options ca, cert and key name files, as in ?ca=/etc/etcd/ca.pem. Any of them turns TLS on, as does tls=on.
// etcd holds addresses under leases, and no secret. A running job does not need it.
package etcd

import (
	"context"
	"errors"
	"fmt"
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
	"github.com/tutti-ccl/tutti/internal/port"
)

func init() { directory.OpenEtcd = open }

// callLimit bounds one call, so that a caller can say what it is waiting for.
const callLimit = 3 * time.Second

type store struct {
	client *clientv3.Client
	prefix string
}

func open(at *url.URL, needsTLS bool) (directory.Store, error) {
	// A server that restarts gives each lease one more lifetime, within which its holder must be back.
	prompt := grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second}, MinConnectTimeout: callLimit}
	config := clientv3.Config{
		Endpoints: strings.Split(at.Host, ","), Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithConnectParams(prompt), grpc.WithNoProxy()},
		DialKeepAliveTime: directory.Lifetime, DialKeepAliveTimeout: callLimit, MaxCallRecvMsgSize: 2 * directory.MaxEntries * directory.MaxValue,
	}
	var err error
	switch options := at.Query(); {
	case options.Has("tls") && options.Get("tls") != "on":
		return nil, errors.New("etcd's option tls can only be on")
	case len(options) > 0:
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

func (s *store) explain(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("no answer; is it down, or does it want TLS or another certificate?")
	}
	return fmt.Errorf("etcd at %v: %w", s.client.Endpoints(), err)
}

func (s *store) put(ctx context.Context, key, value string) (clientv3.LeaseID, error) {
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

func (s *store) Post(ctx context.Context, topic, name, value string) (withdraw func(), err error) {
	key := path.Join(s.prefix, topic, name)
	lease, err := s.put(ctx, key, value)
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.Background())
	var keeping sync.WaitGroup
	keeping.Go(func() {
		for port.Pause(life, directory.Lifetime/10) {
			if s.renew(life, lease) {
				continue
			}
			if fresh, err := s.put(life, key, value); err == nil {
				lease = fresh
			}
		}
	})
	return sync.OnceFunc(func() {
		stop()
		keeping.Wait()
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
