package pagewarden

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/resolver"
)

const scheme = "pagewarden"

var lookupInterval = 5 * time.Second

// A name is a HOST:PORT that may stand for many replicas. It builds resolvers that keep looking it
// up. gRPC's own looks again only when a connection ends, and a draining replica keeps its connections.
type name struct {
	hostPort string
	latest   atomic.Pointer[[]string] // from the last lookup that succeeded
}

// lookUp returns every address that the name stands for.
func (n *name) lookUp(ctx context.Context) ([]string, error) {
	host, port, _ := net.SplitHostPort(n.hostPort)
	addresses, err := net.DefaultResolver.LookupHost(ctx, host)
	if err != nil {
		return nil, err
	}
	for i, ip := range addresses {
		addresses[i] = net.JoinHostPort(ip, port)
	}
	n.latest.Store(&addresses)
	return addresses, nil
}

// isFleet takes an IPv4 and an IPv6 address, as localhost has, for two ways to one server.
func (n *name) isFleet(ctx context.Context) bool {
	if n.latest.Load() == nil {
		if _, err := n.lookUp(ctx); err != nil {
			return false // the call itself will say why
		}
	}
	var ipv4, ipv6 int
	for _, address := range *n.latest.Load() {
		if strings.HasPrefix(address, "[") {
			ipv6++
		} else {
			ipv4++
		}
	}
	return max(ipv4, ipv6) > 1
}

func (*name) Scheme() string { return scheme }

func (n *name) Build(_ resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	ctx, stop := context.WithCancel(context.Background())
	go n.follow(ctx, conn, lookupInterval)
	return follower(stop), nil
}

func (n *name) follow(ctx context.Context, conn resolver.ClientConn, interval time.Duration) {
	for ctx.Err() == nil {
		if addresses, err := n.lookUp(ctx); err != nil {
			conn.ReportError(err) // gRPC keeps the replicas that it has
		} else {
			var state resolver.State
			for _, address := range addresses {
				state.Addresses = append(state.Addresses, resolver.Address{Addr: address})
			}
			conn.UpdateState(state)
		}
		select {
		case <-time.After(interval):
		case <-ctx.Done():
		}
	}
}

type follower context.CancelFunc

func (stop follower) Close() { stop() }

// ResolveNow need not hurry: a call that finds no replica looks the name up by itself.
func (follower) ResolveNow(resolver.ResolveNowOptions) {}
