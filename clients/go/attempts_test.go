package pagewarden

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// A recordingFleet is stand-ins that show what real servers do not: each attempt, as it arrives.
type recordingFleet struct {
	pb.UnimplementedInferenceServiceServer
	answer func(attempt int) error // counted from 1

	mutex      sync.Mutex
	waits      []string
	affinities []string
	path       []string        // each attempt's replica
	reached    map[string]bool // by the replica's address
}

func (f *recordingFleet) Score(ctx context.Context, request *pb.ScoreRequest) (*pb.ScoreResponse, error) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	wait := "unset"
	if request.MaxQueueTime != nil {
		wait = request.MaxQueueTime.AsDuration().String()
	}
	connection, _ := peer.FromContext(ctx)
	f.reached[connection.LocalAddr.String()] = true
	f.path = append(f.path, connection.LocalAddr.String())
	f.waits = append(f.waits, wait)
	f.affinities = append(f.affinities, strings.Join(metadata.ValueFromIncomingContext(ctx, affinityHeader), ","))
	grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", "1"))
	return &pb.ScoreResponse{}, f.answer(len(f.waits))
}

func recording(t *testing.T, size int, answer func(int) error, options ...Option) (*recordingFleet, *Client) {
	fleet, server := &recordingFleet{answer: answer, reached: map[string]bool{}}, grpc.NewServer()
	pb.RegisterInferenceServiceServer(server, fleet)
	var addresses []string
	for range size {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		go server.Serve(listener)
		addresses = append(addresses, listener.Addr().String())
	}
	client, err := NewClient(strings.Join(addresses, ","), options...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close(); server.Stop() })
	return fleet, client
}

func accept(int) error { return nil }

func busyFor(delay time.Duration) error {
	refusal, _ := status.New(codes.ResourceExhausted, "No.").WithDetails(
		&errdetails.ErrorInfo{Domain: errorDomain, Reason: "CACHE_BUSY"},
		&errdetails.RetryInfo{RetryDelay: durationpb.New(delay)})
	return refusal.Err()
}

func scoring(rolesAndContents ...string) *pb.ScoreRequest {
	chat := &pb.Chat{}
	for pair := range slices.Chunk(rolesAndContents, 2) {
		chat.Messages = append(chat.Messages, &pb.ChatMessage{Role: pair[0], Content: pair[1]})
	}
	return &pb.ScoreRequest{Input: &pb.ScoreRequest_Chat{Chat: chat}}
}

func TestAffinityHeader(t *testing.T) {
	ctx := t.Context()
	opened := scoring("system", "Be brief.", "user", "Zürich?")
	continued := scoring("system", "Be brief.", "user", "Zürich?", "assistant", "Yes.", "user", "Why?")
	prompt := &pb.ScoreRequest{Input: &pb.ScoreRequest_Prompt{Prompt: "Hi"}}
	// printf 'system\0Be brief.\0user\0Zürich?\0' | sha256sum, and the same of 'a\n'
	const ofOpening, ofText = "e45692e4e30162b64ec82a453f15dda8", "87428fc522803d31065e7bce3cf03fe4"
	for i, c := range []struct {
		ctx     context.Context
		request *pb.ScoreRequest
		want    string
	}{
		{ctx, opened, ofOpening},
		{ctx, continued, ofOpening},
		{ctx, prompt, ""},
		{ctx, nil, ""},
		{ContextWithAffinity(ctx, "a\n"), prompt, ofText},
		{ContextWithAffinity(ctx, "a\n"), opened, ofText},
		{ContextWithAffinity(ctx, ""), opened, ""},
		{metadata.AppendToOutgoingContext(ctx, affinityHeader, "own"), opened, "own"},
	} {
		fleet, client := recording(t, 2, accept)
		if _, err := client.Score(c.ctx, c.request); err != nil || !slices.Equal(fleet.affinities, []string{c.want}) {
			t.Errorf("case %d: sent %q (%v), want %q", i, fleet.affinities, err, c.want)
		}
	}
}

func TestQueueTimeOfEachAttempt(t *testing.T) {
	for _, c := range []struct {
		replicas int
		own      *durationpb.Duration
		options  []Option
		want     string
	}{
		{3, nil, nil, "1s 0s 0s unset unset unset 0s 0s"},
		{3, durationpb.New(time.Minute), nil, "1s 0s 0s 1m0s 1m0s 1m0s 0s 0s"},
		{3, durationpb.New(time.Millisecond), nil, "1ms 0s 0s 1ms 1ms 1ms 0s 0s"},
		{3, durationpb.New(time.Minute), []Option{WithoutRetries()}, "1m0s"},
		{6, nil, nil, "1s 0s 0s 0s 0s unset unset unset 0s 0s 0s 0s 0s"},
		{1, durationpb.New(time.Minute), nil, "1m0s 1m0s 1m0s"},
	} {
		fleet, client := recording(t, c.replicas, func(int) error { return busyFor(time.Hour) }, c.options...)
		request := scoring("user", "Hi")
		request.MaxQueueTime = c.own
		_, err := client.Score(t.Context(), request)
		if got := strings.Join(fleet.waits, " "); !busy(err) || got != c.want || request.MaxQueueTime != c.own {
			t.Errorf("sent %q and got %v, want %q", got, err, c.want)
		}
	}
}

func TestACallThatNoneRunsAtOnceWaitsAwayFromThePreferred(t *testing.T) {
	fleet, client := recording(t, 2, func(attempt int) error {
		if attempt%3 == 0 {
			return nil
		}
		refusal, _ := status.New(codes.ResourceExhausted, "No.").WithDetails(&errdetails.ErrorInfo{
			Domain: errorDomain, Reason: "CACHE_BUSY", Metadata: map[string]string{"replica_id": fmt.Sprint(attempt)}})
		return refusal.Err()
	})
	for range 8 {
		_, err := client.Score(t.Context(), scoring("user", "Hi"))
		at := fleet.path[len(fleet.path)-3:]
		if err != nil || at[1] == at[0] || at[2] != at[1] || fleet.waits[len(fleet.waits)-1] != "unset" {
			t.Fatalf("went to %v with %v, and got %v", fleet.path, fleet.waits, err)
		}
	}
}

func TestWithoutRetriesOnlyAGivenAffinityCounts(t *testing.T) {
	fleet, client := recording(t, 2, accept, WithoutRetries())
	client.Score(t.Context(), scoring("user", "Hi"))
	client.Score(ContextWithAffinity(t.Context(), "mine"), scoring("user", "Hi"))
	if got := fleet.affinities; len(got) != 2 || got[0] != "" || got[1] == "" {
		t.Errorf("sent %q", got)
	}
}

func TestAnOfferToASilentReplicaIsGivenUp(t *testing.T) {
	mute, err := net.Listen("tcp", "127.0.0.1:0") // it never shakes hands
	if err != nil {
		t.Fatal(err)
	}
	defer mute.Close()
	_, client := recording(t, 2, accept)
	score := inference(pb.InferenceServiceClient.Score, scoring("user", "Hi"))
	if _, err := direct(t.Context(), client.replicas, mute.Addr().String(), watched(score)); err != errSilent {
		t.Errorf("got %v", err)
	}
}

func TestOnlyAffinityOpensASecondConnection(t *testing.T) {
	fleet, client := recording(t, 2, accept)
	for len(fleet.reached) < 2 {
		client.Score(t.Context(), nil)
	}
	open := func() (count int) {
		client.replicas.connected.mutex.Lock()
		defer client.replicas.connected.mutex.Unlock()
		for _, connections := range client.replicas.connected.open {
			count += connections
		}
		return count
	}
	before := open()
	client.Score(t.Context(), scoring("user", "Hi"))
	if after := open(); before != 2 || after != 3 {
		t.Errorf("%d connections with no affinity and %d with one, want 2 and 3", before, after)
	}
}

func TestRoundsAreTheShortestDelayApart(t *testing.T) {
	fleet, client := recording(t, 1, func(attempt int) error {
		switch {
		case attempt > 9:
			return nil
		case attempt%3 == 2: // one that gRPC retries by itself
			return busyFor(time.Millisecond)
		}
		return busyFor(time.Hour)
	}, WithRetriesUntilDeadline())
	if _, err := client.Score(t.Context(), nil); err != nil || len(fleet.waits) != 10 {
		t.Errorf("%v after %d attempts", err, len(fleet.waits))
	}
}

func TestWhatEndsRetries(t *testing.T) {
	// Each ends the client or its context at the last attempt of the first round.
	for name, want := range map[string]string{
		"cancel": "pagewarden: context canceled; the last refusal was: pagewarden: CACHE_BUSY: ",
		"close":  "the client is closed",
	} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		refused := make(chan struct{})
		_, client := recording(t, 1, func(attempt int) error {
			if attempt == 3 {
				close(refused)
			}
			return busyFor(time.Hour)
		}, WithRetriesUntilDeadline())
		go func() {
			<-refused
			map[string]func(){"cancel": cancel, "close": func() { client.Close() }}[name]()
		}()
		if _, err := client.Score(ctx, nil); !strings.Contains(fmt.Sprint(err), want) || status.Code(err) != codes.Canceled {
			t.Errorf("%s: got %v", name, err)
		}
	}

	invalid := status.Error(codes.InvalidArgument, "No.")
	fleet, client := recording(t, 2, func(int) error { return invalid }, WithRetriesUntilDeadline())
	if _, err := client.Score(t.Context(), scoring("user", "Hi")); !errors.Is(err, invalid) || len(fleet.waits) != 1 {
		t.Errorf("%v after %d attempts", err, len(fleet.waits))
	}
}

func TestAStreamIsNotRetriedOnceItHasBegun(t *testing.T) {
	service, client := refusing(t, codes.Unavailable, "ENGINE_UNAVAILABLE", WithRetriesUntilDeadline())
	service.begins.Store(true)
	_, err := client.Complete(t.Context(), nil)
	if _, ok := errors.AsType[*EngineUnavailableError](err); !ok || service.attempts.Load() != 1 {
		t.Errorf("%v after %d attempts", err, service.attempts.Load())
	}
}
