package pagewarden

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"net"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/health" // without it gRPC ignores healthCheckConfig
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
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

// replicas reaches the servers in two ways: all together on one channel, which gRPC balances and
// retries, and each by itself, for what such a channel cannot do.
type replicas struct {
	addresses []string // one name for them all, or one address each
	options   []grpc.DialOption
	tlsName   string // what every certificate must hold, if the caller chose it
	noRetries bool
	balanced  *grpc.ClientConn
	connected connectedPeers

	lifetime context.Context
	end      context.CancelFunc
}

func newReplicas(addresses []string, s settings) (*replicas, error) {
	if len(addresses) == 0 {
		return nil, errors.New("no address was given")
	}
	var state resolver.State
	for _, address := range addresses {
		host, port, _ := net.SplitHostPort(address)
		if number, err := strconv.ParseUint(port, 10, 16); host == "" || number == 0 || err != nil {
			return nil, fmt.Errorf("the address %q is not HOST:PORT", address)
		}
		state.Addresses = append(state.Addresses, resolver.Address{Addr: address, ServerName: address})
	}

	r := &replicas{addresses: addresses, noRetries: s.noRetries}
	if s.tls != nil {
		r.tlsName = s.tls.ServerName
	}
	r.connected.open = map[string]int{}
	r.options = append(dialOptions(s), grpc.WithStatsHandler(&r.connected))
	options := append(slices.Clone(r.options), grpc.WithDefaultServiceConfig(serviceConfig))
	endpoint, finder := url.PathEscape(addresses[0]), resolver.Builder(followName{})
	if len(addresses) > 1 {
		list := manual.NewBuilderWithScheme(scheme)
		list.InitialState(state)
		endpoint, finder = "replicas", list
	}
	var err error
	r.balanced, err = grpc.NewClient(scheme+":///"+endpoint, append(options, grpc.WithResolvers(finder))...)
	if err != nil {
		return nil, err
	}
	r.lifetime, r.end = context.WithCancel(context.Background())
	return r, nil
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
	if s.noRetries {
		options = append(options, grpc.WithDisableRetry())
	}
	return options
}

func (r *replicas) close() error {
	r.end()
	return r.balanced.Close()
}

// list returns an address for each replica, healthy or not.
func (r *replicas) list(ctx context.Context) ([]string, error) {
	if len(r.addresses) > 1 {
		return slices.Clone(r.addresses), nil
	}
	// A draining replica may have left the DNS while it still runs our requests.
	found := r.connected.addresses()
	published, err := lookUp(ctx, r.addresses[0])
	if ctx.Err() != nil {
		return nil, typed(ctx, status.FromContextError(ctx.Err()).Err())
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
		return result, status.Error(codes.Canceled, "the client is closed")
	}
	name := address // what its certificate must hold
	if len(r.addresses) == 1 {
		name = r.addresses[0]
	}
	options := append(slices.Clone(r.options), grpc.WithAuthority(cmp.Or(r.tlsName, name)))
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

// onAny runs a call on whichever replica accepts it. The caller must end ctx.
//
// gRPC's retries come first, but they are not enough. Concurrent calls share round_robin's turn, so
// every attempt of one call can land on the same full replica. And when no replica is healthy,
// gRPC reaches none, so none can say why. Hence, once it gives up, each replica is asked directly:
// with afterBusy in place of rpc, if the call was refused as busy.
func onAny[T any](ctx context.Context, r *replicas, rpc, afterBusy call[T]) (T, error) {
	var last peer.Peer
	result, err := rpc(ctx, r.balanced, grpc.Peer(&last))
	if err = typed(ctx, err); !temporary(err) {
		return result, err
	}
	if busy(err) {
		rpc = afterBusy
	}
	addresses, listErr := r.list(ctx)
	if listErr != nil && !temporary(listErr) {
		return result, listErr
	}
	if fromServer(err) && last.Addr != nil { // its pushback has not yet passed
		addresses = slices.DeleteFunc(addresses, func(a string) bool { return a == last.Addr.String() })
	}
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	for _, address := range addresses {
		if r.noRetries && fromServer(err) {
			break
		}
		result, directErr := direct(ctx, r, address, rpc)
		if !temporary(directErr) {
			return result, directErr
		}
		if !fromServer(err) { // a server's reason says more than a refused connection
			err = directErr
		}
	}
	return result, err
}

// onEvery runs a call on all replicas at once. It returns an answer that is positive if there is
// one. A negative answer counts only if every replica that gave none is unavailable.
func onEvery[T any](ctx context.Context, r *replicas, rpc call[T], positive func(T) bool) (T, error) {
	var none T
	addresses, err := r.list(ctx)
	if err != nil {
		return none, err
	}
	answers, errs := make([]T, len(addresses)), make([]error, len(addresses))
	var group sync.WaitGroup
	for i, address := range addresses {
		group.Go(func() { answers[i], errs[i] = direct(ctx, r, address, rpc) })
	}
	group.Wait()

	if i := slices.IndexFunc(answers, positive); i >= 0 {
		return answers[i], nil
	}
	if i := slices.IndexFunc(errs, inconclusive); i >= 0 {
		return none, errs[i]
	}
	if i := slices.Index(errs, nil); i >= 0 {
		return answers[i], nil
	}
	return none, errs[max(0, slices.IndexFunc(errs, fromServer))]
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
