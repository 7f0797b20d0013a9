package pagewarden

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	_ "google.golang.org/grpc/balancer/ringhash" // for ringConfig
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

const (
	affinityHeader = "pagewarden-affinity"

	// It has no retry policy, since every retry would return to the same replica.
	ringConfig = `{
		"loadBalancingConfig": [{"ring_hash_experimental": {"minRingSize": 4096, "requestHashHeader": "` + affinityHeader + `"}}],
		"healthCheckConfig": {"serviceName": "pagewarden.v1.InferenceService"}
	}`

	preferredQueueTime = time.Second
	// How many replicas are then asked to run the request at once, before it waits anywhere else.
	offers = 4
	// A replica that has said nothing for so long is asked whether it is alive.
	probeAfter   = preferredQueueTime + 500*time.Millisecond
	probeTimeout = time.Second
)

var errSilent = status.Error(codes.Unavailable, "the replica does not answer")

type affinityKey struct{}

// ContextWithAffinity makes Generate, Complete and Score prefer the replica that other calls with
// the same text prefer, where their shared prefix is cached. Only a digest of the text is sent.
//
// Without it, a chat takes its affinity from its opening, and a prompt has none. Nor has a chat
// under [WithoutRetries]. An empty text turns affinity off.
func ContextWithAffinity(ctx context.Context, text string) context.Context {
	return context.WithValue(ctx, affinityKey{}, text)
}

// withAffinityHeader adds a call's affinity to its headers, and reports whether it has one.
func withAffinityHeader(ctx context.Context, chat *pb.Chat) (context.Context, bool) {
	headers, _ := metadata.FromOutgoingContext(ctx)
	if len(headers[affinityHeader]) > 0 { // the caller's own header stands
		return ctx, true
	}
	text, given := ctx.Value(affinityKey{}).(string)
	if !given {
		text = opening(chat)
	}
	if text == "" {
		return ctx, false
	}
	digest := sha256.Sum256([]byte(text))
	return metadata.AppendToOutgoingContext(ctx, affinityHeader, hex.EncodeToString(digest[:16])), true
}

// opening is the part of a chat that all of its turns share: up to the first message of the user.
func opening(chat *pb.Chat) string {
	var text strings.Builder
	for _, message := range chat.GetMessages() {
		text.WriteString(message.GetRole() + "\x00" + message.GetContent() + "\x00")
		if message.GetRole() == "user" {
			break
		}
	}
	return text.String()
}

// watched guards a call on a connection that leads it to one replica. If that has gone silent, it
// would hold the call until a ping fails, so it is probed, and given up with errSilent.
func watched[T any](rpc call[T]) call[T] {
	return func(ctx context.Context, conn grpc.ClientConnInterface, options ...grpc.CallOption) (T, error) {
		attempt, abandon := context.WithCancel(ctx)
		var decided atomic.Bool // by the attempt's result or the probe's, whichever is first
		probe := time.AfterFunc(probeAfter, func() {
			if silent(attempt, conn) && decided.CompareAndSwap(false, true) {
				abandon()
			}
		})
		defer probe.Stop()

		result, err := rpc(attempt, conn, options...)
		if decided.Swap(true) {
			var none T
			return none, errSilent
		}
		if err != nil {
			abandon() // a stream that was admitted needs its context
		}
		return result, err
	}
}

func silent(ctx context.Context, conn grpc.ClientConnInterface) bool {
	// Not a deadline, so that the caller's own is never taken for the replica's silence.
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	defer time.AfterFunc(probeTimeout, func() { end(errSilent) }).Stop()
	_, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	return err != nil && context.Cause(ctx) == errSilent
}
