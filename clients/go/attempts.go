package pagewarden

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// The server's limit on max_queue_time.
const longestQueueTime = time.Hour

// attempts are the forms in which one call is sent.
type attempts[T any] struct {
	preferred call[T] // nil if no replica is preferred
	usual     call[T]
	afterBusy call[T] // for a request that has had its wait, and must not queue again at every replica
}

// A queueable request may wait for pages.
type queueable interface {
	*pb.GenerateRequest | *pb.ScoreRequest
	proto.Message
	GetChat() *pb.Chat
	GetMaxQueueTime() *durationpb.Duration
}

// submit sends a request that may wait for pages to a replica that admits it. The caller must end ctx.
func submit[Request queueable, T any](ctx context.Context, r *replicas, request Request, send func(Request) call[T]) (T, error) {
	waitingAtMost := func(limit time.Duration) call[T] {
		return func(ctx context.Context, conn grpc.ClientConnInterface, options ...grpc.CallOption) (T, error) {
			return send(limitQueueTime(request, limit))(ctx, conn, options...)
		}
	}
	plan := attempts[T]{usual: send(request), afterBusy: waitingAtMost(0)}
	ctx, hasAffinity := withAffinityHeader(ctx, request.GetChat())
	if hasAffinity && r.isFleet(ctx) {
		plan.preferred = waitingAtMost(preferredQueueTime)
		if r.retries == noRetries {
			plan.preferred = plan.usual
		}
	}
	return onAny(ctx, r, plan)
}

// limitQueueTime leaves a time that is out of range as it is, for the server to refuse.
func limitQueueTime[Request queueable](request Request, limit time.Duration) Request {
	own := request.GetMaxQueueTime()
	if own != nil && (!own.IsValid() || own.AsDuration() <= limit || own.AsDuration() > longestQueueTime) {
		return request
	}
	limited := request.ProtoReflect().New().Interface()
	proto.Merge(limited, request)
	switch limited := limited.(type) {
	case *pb.GenerateRequest:
		limited.MaxQueueTime = durationpb.New(limit)
	case *pb.ScoreRequest:
		limited.MaxQueueTime = durationpb.New(limit)
	}
	return limited.(Request)
}

// onAny runs a call on whichever replica accepts it. The caller must end ctx.
func onAny[T any](ctx context.Context, r *replicas, plan attempts[T]) (T, error) {
	if r.retries == retriesUntilDeadline {
		return untilDeadline(ctx, r, plan)
	}
	return round(ctx, r, plan)
}

// round tries the preferred replica, then those that gRPC picks, and then each in turn.
//
// gRPC's retries are not enough. Concurrent calls share the balancer's turn, so every attempt of one
// call can land on the same full replica. And when no replica is healthy, gRPC reaches none, so none
// can say why.
func round[T any](ctx context.Context, r *replicas, plan attempts[T]) (T, error) {
	if plan.preferred != nil {
		var preferred peer.Peer
		result, err := onPreferred(ctx, r, plan.preferred, grpc.Peer(&preferred))
		if r.isFinal(err) {
			return result, err
		}
		if err == errSilent && preferred.Addr != nil { // gRPC may still take it for healthy
			return inTurn(ctx, r, plan.usual, err, preferred)
		}
	}

	var last peer.Peer
	result, err := plan.usual(ctx, r.balanced, grpc.Peer(&last))
	switch err = typed(ctx, err); {
	case r.isFinal(err):
		return result, err
	case busy(err):
		return inTurn(ctx, r, plan.afterBusy, err, last) // whose pushback has not yet passed
	case fromServer(err):
		return inTurn(ctx, r, plan.usual, err, last)
	}
	return inTurn(ctx, r, plan.usual, err, peer.Peer{})
}

// inTurn asks each replica but one directly, for a call that has so far failed with err.
func inTurn[T any](ctx context.Context, r *replicas, rpc call[T], err error, except peer.Peer) (T, error) {
	var none T
	addresses, listErr := r.list(ctx)
	if listErr != nil && !temporary(listErr) {
		return none, listErr
	}
	if except.Addr != nil {
		addresses = slices.DeleteFunc(addresses, func(a string) bool { return a == except.Addr.String() })
	}
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	for _, address := range addresses {
		result, directErr := direct(ctx, r, address, rpc)
		if r.isFinal(directErr) {
			return result, directErr
		}
		if !fromServer(err) { // a server's reason says more than a refused connection
			err = directErr
		}
	}
	return none, err
}

// isFinal reports whether an attempt that ended with err, which may be nil, is a call's last.
func (r *replicas) isFinal(err error) bool {
	return !temporary(err) || r.retries == noRetries && fromServer(err)
}
