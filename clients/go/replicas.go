package pagewarden

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	_ "google.golang.org/grpc/balancer/weightedroundrobin" // for serviceConfig; it also reads ORCA trailers
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/health" // without it gRPC ignores healthCheckConfig
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
)

//go:embed service_config.json
var serviceConfig string

const (
	// The server's limit. It refuses more as RESOURCE_EXHAUSTED, which gRPC would retry in vain.
	maxRequestBytes = 8 << 20
	// No limit: the longest Detokenize depends on the vocabulary.
	maxResponseBytes = math.MaxInt32
)

// replicas reaches the servers in three ways: on a channel that gRPC balances and retries, on one
// that it routes by affinity, and each by itself, for what such channels cannot do.
type replicas struct {
	addresses []string // one name for them all, or one address each
	name      *name    // nil if each has its address
	options   []grpc.DialOption
	tlsName   string // what every certificate must hold, if the caller chose it
	retries   retryMode
	balanced  *grpc.ClientConn
	hashed    *grpc.ClientConn // it connects to a replica only when a call prefers that one
	connected connectedPeers

	lifetime context.Context
	end      context.CancelFunc
}

func newReplicas(addresses []string, s settings) (*replicas, error) {
	if len(addresses) == 0 {
		return nil, errors.New("no address was given")
	}
	for _, address := range addresses {
		host, port, _ := net.SplitHostPort(address)
		if number, err := strconv.ParseUint(port, 10, 16); host == "" || number == 0 || err != nil {
			return nil, fmt.Errorf("the address %q is not HOST:PORT", address)
		}
	}

	r := &replicas{addresses: addresses, retries: s.retries}
	if len(addresses) == 1 {
		r.name = &name{hostPort: addresses[0]}
	}
	if s.tls != nil {
		r.tlsName = s.tls.ServerName
	}
	r.connected.open = map[string]int{}
	r.options = append(dialOptions(s), grpc.WithStatsHandler(&r.connected))
	var err error
	if r.balanced, err = r.channel(grpc.WithDefaultServiceConfig(serviceConfig)); err != nil {
		return nil, err
	}
	if r.hashed, err = r.channel(grpc.WithDefaultServiceConfig(ringConfig)); err != nil {
		r.balanced.Close()
		return nil, err
	}
	r.lifetime, r.end = context.WithCancel(context.Background())
	return r, nil
}

// channel makes a channel to all the replicas, which is idle until its first call.
func (r *replicas) channel(config grpc.DialOption) (*grpc.ClientConn, error) {
	options := append(slices.Clone(r.options), config)
	if r.name != nil {
		return grpc.NewClient(scheme+":///"+url.PathEscape(r.name.hostPort), append(options, grpc.WithResolvers(r.name))...)
	}
	var state resolver.State
	for _, address := range r.addresses {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: address, ServerName: address})
	}
	list := manual.NewBuilderWithScheme(scheme)
	list.InitialState(state)
	return grpc.NewClient(scheme+":///replicas", append(options, grpc.WithResolvers(list))...)
}

func dialOptions(s settings) []grpc.DialOption {
	transport := insecure.NewCredentials()
	if s.tls != nil {
		transport = credentials.NewTLS(s.tls)
	}
	// The default, 1 s rising to 120 s, keeps calls failing long after a server is back.
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 100*time.Millisecond, 2*time.Second

	options := []grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 5 * time.Second}),
		// A queued request is silent, so only a ping tells it from a lost server.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 20 * time.Second, Timeout: 10 * time.Second}),
		// A connection's peer must be the replica itself.
		grpc.WithNoProxy(),
		grpc.WithDefaultCallOptions(
			grpc.MaxCallSendMsgSize(maxRequestBytes),
			grpc.MaxCallRecvMsgSize(maxResponseBytes),
			// By default a request above 256 KiB is never retried.
			grpc.MaxRetryRPCBufferSize(2*maxRequestBytes),
		),
	}
	switch s.retries {
	case noRetries:
		options = append(options, grpc.WithDisableRetry())
	case retriesUntilDeadline:
		options = append(options, grpc.WithStatsHandler(refusalWatcher{}))
	}
	return options
}

func (r *replicas) close() error {
	r.end()
	r.hashed.Close() // it can fail only as the other does, by being closed already
	return r.balanced.Close()
}

// isFleet reports whether there are several replicas to choose from.
func (r *replicas) isFleet(ctx context.Context) bool { return r.name == nil || r.name.isFleet(ctx) }

// list returns an address for each replica, healthy or not.
func (r *replicas) list(ctx context.Context) ([]string, error) {
	if r.name == nil {
		return slices.Clone(r.addresses), nil
	}
	// A draining replica may have left the DNS while it still runs our requests.
	found := r.connected.addresses()
	published, err := r.name.lookUp(ctx)
	if ctx.Err() != nil {
		return nil, endOf(ctx)
	}
	if err != nil && len(found) == 0 {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	found = append(found, published...)
	slices.Sort(found)
	return slices.Compact(found), nil
}

// A call is one RPC on the connection that it is given. It returns gRPC's error as it is.
type call[T any] func(context.Context, grpc.ClientConnInterface, ...grpc.CallOption) (T, error)

// direct calls one replica, with no health check and no retry. A call that succeeds keeps its
// connection until ctx ends, because its result may be a stream.
func direct[T any](ctx context.Context, r *replicas, address string, rpc call[T]) (result T, err error) {
	if r.lifetime.Err() != nil {
		return result, errClosed
	}
	host := address // what its certificate must hold
	if r.name != nil {
		host = r.name.hostPort
	}
	options := append(slices.Clone(r.options), grpc.WithAuthority(cmp.Or(r.tlsName, host)))
	conn, err := grpc.NewClient("passthrough:///"+address, options...)
	if err != nil {
		return result, err
	}
	forget := context.AfterFunc(r.lifetime, func() { conn.Close() })
	release := func() { forget(); conn.Close() }

	if result, err = rpc(ctx, conn); err != nil {
		release()
		return result, typed(ctx, err)
	}
	context.AfterFunc(ctx, release)
	return result, nil
}

// fromEvery runs a call on all replicas at once, and returns the answers that came. It also returns an
// error if none came, or if a replica failed for another reason than being unavailable.
func fromEvery[T any](ctx context.Context, r *replicas, rpc call[T]) ([]T, error) {
	addresses, err := r.list(ctx)
	if err != nil {
		return nil, err
	}
	results, errs := make([]T, len(addresses)), make([]error, len(addresses))
	var group sync.WaitGroup
	for i, address := range addresses {
		group.Go(func() { results[i], errs[i] = direct(ctx, r, address, rpc) })
	}
	group.Wait()

	var answers []T
	for i, result := range results {
		if errs[i] == nil {
			answers = append(answers, result)
		}
	}
	if i := slices.IndexFunc(errs, inconclusive); i >= 0 {
		return answers, errs[i]
	}
	if len(answers) == 0 {
		return nil, errs[max(0, slices.IndexFunc(errs, fromServer))]
	}
	return answers, nil
}

// onEvery runs a call on all replicas at once. It returns an answer that is positive if there is
// one. A negative answer counts only if every replica that gave none is unavailable.
func onEvery[T any](ctx context.Context, r *replicas, rpc call[T], positive func(T) bool) (T, error) {
	answers, err := fromEvery(ctx, r, rpc)
	if i := slices.IndexFunc(answers, positive); i >= 0 {
		return answers[i], nil
	}
	if err != nil {
		var none T
		return none, err
	}
	return answers[0], nil
}

func inconclusive(err error) bool { return err != nil && !gone(err) }

// connectedPeers is a [stats.Handler] that knows where the open connections lead.
type connectedPeers struct {
	mutex sync.Mutex
	open  map[string]int // connections, by remote address
}

type remoteAddressKey struct{}

func (p *connectedPeers) addresses() []string {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return slices.Collect(maps.Keys(p.open))
}

func (*connectedPeers) TagConn(ctx context.Context, info *stats.ConnTagInfo) context.Context {
	return context.WithValue(ctx, remoteAddressKey{}, info.RemoteAddr.String())
}

func (p *connectedPeers) HandleConn(ctx context.Context, event stats.ConnStats) {
	address := ctx.Value(remoteAddressKey{}).(string)
	p.mutex.Lock()
	defer p.mutex.Unlock()
	switch event.(type) {
	case *stats.ConnBegin:
		p.open[address]++
	case *stats.ConnEnd:
		if p.open[address]--; p.open[address] <= 0 {
			delete(p.open, address)
		}
	}
}

func (*connectedPeers) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }
func (*connectedPeers) HandleRPC(context.Context, stats.RPCStats)                       {}
