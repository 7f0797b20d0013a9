package pagewarden

import (
	"context"
	"errors"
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
	atOnce    call[T] // for a replica that is to run it now or refuse it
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
	plan := attempts[T]{usual: send(request), atOnce: waitingAtMost(0)}
	chat := request.GetChat()
	if r.retries == noRetries { // with no way to move on, chats that open alike would depend on one replica
		chat = nil
	}
	ctx, hasAffinity := withAffinityHeader(ctx, chat)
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

// round tries the preferred replica and a few others, then those that gRPC picks, and then each in turn.
//
// gRPC's retries are not enough. Concurrent calls share the balancer's turn, so every attempt of one
// call can land on the same full replica, even the preferred one. And when no replica is healthy, gRPC
// reaches none, so none can say why.
func round[T any](ctx context.Context, r *replicas, plan attempts[T]) (T, error) {
	if plan.preferred != nil {
		var preferred peer.Peer
		result, err := watched(plan.preferred)(ctx, r.hashed, grpc.Peer(&preferred))
		if err = typed(ctx, err); r.isFinal(err) {
			return result, err
		}
		wasSilent := err == errSilent && preferred.Addr != nil
		if r.retries != noRetries {
			if result, err = moveOn(ctx, r, plan, err, preferred); r.isFinal(err) {
				return result, err
			}
		}
		if wasSilent { // gRPC may still take it for healthy
			return inTurn(ctx, r, plan.usual, err, preferred)
		}
	}

	var last peer.Peer
	result, err := plan.usual(ctx, r.balanced, grpc.Peer(&last))
	switch err = typed(ctx, err); {
	case r.isFinal(err):
		return result, err
	case busy(err):
		return inTurn(ctx, r, plan.atOnce, err, last) // whose pushback has not yet passed
	case fromServer(err):
		return inTurn(ctx, r, plan.usual, err, last)
	}
	return inTurn(ctx, r, plan.usual, err, peer.Peer{})
}

// moveOn offers a call to a few replicas, after the preferred one failed it with err. If none runs it
// at once, it waits at one that was only busy.
func moveOn[T any](ctx context.Context, r *replicas, plan attempts[T], err error, preferred peer.Peer) (T, error) {
	var none T
	addresses, listErr := r.others(ctx, preferred)
	if listErr != nil {
		return none, listErr
	}
	waitAt := ""
	for _, address := range addresses[:min(offers, len(addresses))] {
		result, offerErr := direct(ctx, r, address, watched(plan.atOnce))
		if r.isFinal(offerErr) {
			return result, offerErr
		}
		// By its id too, since a list of names does not hold the preferred one's address.
		if busy(offerErr) && refuser(offerErr) != refuser(err) {
			waitAt = address
		}
	}
	if waitAt == "" {
		return none, err
	}
	return direct(ctx, r, waitAt, watched(plan.usual))
}

// refuser returns the id of the replica that an error came from, if any.
func refuser(err error) string {
	if refusal, ok := errors.AsType[*ServerError](err); ok {
		return refusal.ReplicaID
	}
	return ""
}

// inTurn asks each replica but one directly, for a call that has so far failed with err.
func inTurn[T any](ctx context.Context, r *replicas, rpc call[T], err error, except peer.Peer) (T, error) {
	var none T
	addresses, listErr := r.others(ctx, except)
	if listErr != nil {
		return none, listErr
	}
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

// others lists the replicas but one, in a random order. A name that does not resolve has none.
func (r *replicas) others(ctx context.Context, except peer.Peer) ([]string, error) {
	addresses, err := r.list(ctx)
	if err != nil && !temporary(err) {
		return nil, err
	}
	if except.Addr != nil {
		addresses = slices.DeleteFunc(addresses, func(a string) bool { return a == except.Addr.String() })
	}
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	return addresses, nil
}

// isFinal reports whether an attempt that ended with err, which may be nil, is a call's last.
func (r *replicas) isFinal(err error) bool {
	return !temporary(err) || r.retries == noRetries && fromServer(err)
}
