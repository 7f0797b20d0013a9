package pagewarden

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// standIn shows what a real server does not: the headers, and the number of attempts.
type standIn struct {
	pb.UnimplementedInferenceServiceServer
	refusal  error
	begins   atomic.Bool // whether a response precedes the refusal
	attempts atomic.Int32
	headers  atomic.Value
}

func (s *standIn) Generate(_ *pb.GenerateRequest, stream grpc.ServerStreamingServer[pb.GenerateResponse]) error {
	s.attempts.Add(1)
	headers, _ := metadata.FromIncomingContext(stream.Context())
	s.headers.Store(headers)
	if s.begins.Load() {
		stream.Send(&pb.GenerateResponse{})
	}
	return s.refusal
}

func (*standIn) Detokenize(_ context.Context, request *pb.DetokenizeRequest) (*pb.DetokenizeResponse, error) {
	return &pb.DetokenizeResponse{Text: strings.Repeat("a", 80*len(request.TokenIds))}, nil
}

func refusing(t *testing.T, code codes.Code, reason string, options ...Option) (*standIn, *Client) {
	refusal, _ := status.New(code, "No.").WithDetails(&errdetails.ErrorInfo{Domain: errorDomain, Reason: reason})
	service, server := &standIn{refusal: refusal.Err()}, grpc.NewServer()
	pb.RegisterInferenceServiceServer(server, service)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go server.Serve(listener)
	client, err := NewClient(listener.Addr().String(), options...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close(); server.Stop() })
	return service, client
}

func TestAttempts(t *testing.T) {
	large := &pb.GenerateRequest{Input: Prompt(strings.Repeat("a", 1<<20))}
	for _, c := range []struct {
		code     codes.Code
		reason   string
		options  []Option
		attempts int32
	}{
		{codes.ResourceExhausted, "CACHE_BUSY", nil, 3},
		{codes.ResourceExhausted, "CACHE_BUSY", []Option{WithoutRetries()}, 1},
		{codes.Unavailable, "DRAINING", nil, 3},
		{codes.FailedPrecondition, "EXCEEDS_CACHE_CAPACITY", nil, 1},
		{codes.InvalidArgument, "INVALID_REQUEST", nil, 1},
		{codes.OutOfRange, "A_NEWER_REASON", nil, 1},
	} {
		service, client := refusing(t, c.code, c.reason, c.options...)
		_, err := client.Complete(t.Context(), large)
		e, ok := errors.AsType[*ServerError](err)
		if attempts := service.attempts.Load(); !ok || e.Reason != c.reason || attempts != c.attempts {
			t.Errorf("%s: %v after %d attempts, want %d", c.reason, err, attempts, c.attempts)
		}
	}
}

func TestCancelledByAStoppingServer(t *testing.T) {
	service, client := refusing(t, codes.Canceled, "")
	client.Complete(t.Context(), nil)
	if attempts := service.attempts.Load(); attempts != 2 {
		t.Errorf("%d attempts, want gRPC's and a direct one", attempts)
	}
}

func TestHeaders(t *testing.T) {
	const parent = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01"
	service, client := refusing(t, codes.Internal, "INTERNAL", WithAPIKey("key"))
	ctx := metadata.AppendToOutgoingContext(t.Context(), "callers-own", "kept", "traceparent", "stale")
	ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{"traceparent": parent, "tracestate": "a=b"})
	client.Complete(ctx, nil)
	headers := service.headers.Load().(metadata.MD)
	for name, want := range map[string]string{
		"traceparent": parent, "tracestate": "a=b", "authorization": "Bearer key", "callers-own": "kept",
	} {
		if got := strings.Join(headers[name], ";"); got != want {
			t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
}

func TestLargestResponse(t *testing.T) {
	_, client := refusing(t, codes.Internal, "INTERNAL")
	if text, err := client.Detokenize(t.Context(), make([]int32, 1<<18)); len(text) != 80<<18 {
		t.Errorf("got %d bytes, %v", len(text), err)
	}
}

// The Python client's tests read the same file.
func TestTargets(t *testing.T) {
	var targets struct {
		Accepted map[string][]string
		Refused  []string
	}
	data, _ := os.ReadFile("testdata/targets.json")
	if err := json.Unmarshal(data, &targets); err != nil {
		t.Fatal(err)
	}
	for target, want := range targets.Accepted {
		client, err := NewClient(target)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := client.replicas.list(t.Context()); !slices.Equal(got, want) {
			t.Errorf("the target %q has the replicas %v (%v), want %v", target, got, err, want)
		}
		client.Close()
	}
	for _, target := range targets.Refused {
		if _, err := NewClient(target); err == nil {
			t.Errorf("the target %q was accepted", target)
		}
	}
}

func TestBadSettings(t *testing.T) {
	for _, target := range []string{"host", ":1"} {
		if _, err := NewClient(target); err == nil {
			t.Errorf("the target %q was accepted", target)
		}
	}
	for i, option := range []Option{WithAPIKey(""), WithAPIKey("secret\n"), WithTLS(t.TempDir()), WithClientCertificate("", "")} {
		if _, err := NewClient("127.0.0.1:1", option); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("option %d: %v", i, err)
		}
	}
}
