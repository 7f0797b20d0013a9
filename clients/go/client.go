// Package pagewarden is a client for one pagewarden server, or for several replicas of it.
//
// Requests and responses are the generated messages of package pagewardenv1. A server's errors have
// a type for each reason: see [ServerError]. Every call passes on the W3C trace context of its ctx.
package pagewarden

import (
	"context"
	"fmt"
	"strings"

	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// DefaultAddress is where a server listens unless it is told otherwise.
const DefaultAddress = "127.0.0.1:50051"

// A Client is safe for concurrent use.
type Client struct {
	replicas *replicas
	apiKey   string
}

// NewClient makes a client, which connects at its first call. The target is one HOST:PORT, whose
// DNS name may stand for many replicas, or one HOST:PORT for each replica, separated by commas.
// "dns:///HOST:PORT" is the same as the first.
func NewClient(target string, options ...Option) (*Client, error) {
	var s settings
	for _, option := range options {
		if err := option(&s); err != nil {
			return nil, fmt.Errorf("pagewarden: %w", err)
		}
	}
	addresses := strings.Fields(strings.ReplaceAll(target, ",", " "))
	if len(addresses) == 1 {
		addresses[0] = strings.TrimPrefix(addresses[0], "dns:///")
	}
	r, err := newReplicas(addresses, s)
	if err != nil {
		return nil, fmt.Errorf("pagewarden: %w", err)
	}
	return &Client{replicas: r, apiKey: s.apiKey}, nil
}

// Close ends the client's calls and connections.
func (c *Client) Close() error { return c.replicas.close() }

// Health reports whether any replica is ready. It fails if none answers.
func (c *Client) Health(ctx context.Context) (bool, error) {
	ctx, end := c.begin(ctx)
	defer end()
	check := func(ctx context.Context, conn grpc.ClientConnInterface, options ...grpc.CallOption) (bool, error) {
		response, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{}, options...)
		return response.GetStatus() == grpc_health_v1.HealthCheckResponse_SERVING, err
	}
	return onEvery(ctx, c.replicas, check, func(ready bool) bool { return ready })
}

// CacheStats returns the page ledger of one replica, which the response names.
func (c *Client) CacheStats(ctx context.Context) (*pb.CacheStatsResponse, error) {
	return unary(ctx, c, inference(pb.InferenceServiceClient.CacheStats, &pb.CacheStatsRequest{}))
}

// Quote says what a request would cost on one replica, and runs nothing.
func (c *Client) Quote(ctx context.Context, request *pb.GenerateRequest) (*pb.QuoteResponse, error) {
	return unary(ctx, c, inference(pb.InferenceServiceClient.Quote, &pb.QuoteRequest{Request: request}))
}

// Tokenize returns the ids of a prompt or a chat, exactly as Generate would make them.
func (c *Client) Tokenize(ctx context.Context, request *pb.TokenizeRequest) ([]int32, error) {
	response, err := unary(ctx, c, inference(pb.InferenceServiceClient.Tokenize, request))
	return response.GetTokenIds(), err
}

// Detokenize returns the text of some ids, without control tokens.
func (c *Client) Detokenize(ctx context.Context, ids []int32) (string, error) {
	request := &pb.DetokenizeRequest{TokenIds: ids}
	response, err := unary(ctx, c, inference(pb.InferenceServiceClient.Detokenize, request))
	return response.GetText(), err
}

// Spell returns each token's bytes, which may be part of a character. Control tokens count.
func (c *Client) Spell(ctx context.Context, ids []int32) ([][]byte, error) {
	request := &pb.DetokenizeRequest{TokenIds: ids, Spell: true}
	response, err := unary(ctx, c, inference(pb.InferenceServiceClient.Detokenize, request))
	return response.GetSpellings(), err
}

// ModelInfo describes the model, and every limit on a request.
func (c *Client) ModelInfo(ctx context.Context) (*pb.ModelInfoResponse, error) {
	return unary(ctx, c, inference(pb.InferenceServiceClient.ModelInfo, &pb.ModelInfoRequest{}))
}

// begin returns the context of one call, with its headers. Ending it frees all that the call holds.
func (c *Client) begin(ctx context.Context) (context.Context, context.CancelFunc) {
	headers := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, headers)
	if c.apiKey != "" {
		headers["authorization"] = "Bearer " + c.apiKey
	}
	outgoing, ok := metadata.FromOutgoingContext(ctx) // a copy
	if !ok {
		outgoing = metadata.MD{}
	}
	for name, value := range headers {
		outgoing.Set(name, value)
	}
	return context.WithCancel(metadata.NewOutgoingContext(ctx, outgoing))
}

func unary[T any](ctx context.Context, c *Client, rpc call[T]) (T, error) {
	ctx, end := c.begin(ctx)
	defer end()
	return onAny(ctx, c.replicas, attempts[T]{usual: rpc, atOnce: rpc})
}

// inference binds a method of the generated client to its request.
func inference[Request, Response any](
	method func(pb.InferenceServiceClient, context.Context, Request, ...grpc.CallOption) (Response, error),
	request Request,
) call[Response] {
	return func(ctx context.Context, conn grpc.ClientConnInterface, options ...grpc.CallOption) (Response, error) {
		return method(pb.NewInferenceServiceClient(conn), ctx, request, options...)
	}
}
