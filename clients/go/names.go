package pagewarden

import (
	"context"
	"net"
	"time"

	"google.golang.org/grpc/resolver"
)

const scheme = "pagewarden"

var lookupInterval = 5 * time.Second

// lookUp returns every address that a HOST:PORT stands for.
func lookUp(ctx context.Context, name string) ([]string, error) {
	host, port, _ := net.SplitHostPort(name)
	addresses, err := net.DefaultResolver.LookupHost(ctx, host)
	for i, ip := range addresses {
		addresses[i] = net.JoinHostPort(ip, port)
	}
	return addresses, err
}

// followName builds a resolver that keeps looking a name up. gRPC's own looks again only when a
// connection ends, and a draining replica keeps its connections.
type followName struct{}

func (followName) Scheme() string { return scheme }

func (followName) Build(target resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	ctx, stop := context.WithCancel(context.Background())
	go follow(ctx, target.Endpoint(), conn, lookupInterval)
	return follower(stop), nil
}

func follow(ctx context.Context, name string, conn resolver.ClientConn, interval time.Duration) {
	for ctx.Err() == nil {
		if addresses, err := lookUp(ctx, name); err != nil {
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
