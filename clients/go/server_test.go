//go:build interop

// These tests call real servers. tests/interop/test_go_client.py starts them, and runs each test.
package pagewarden_test

import (
	"context"
	"crypto/tls"
	"errors"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"pagewarden.invalid/pagewarden"
	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// Each replica has 32 pages of 16 tokens.
var first, second = os.Getenv("FIRST_REPLICA"), os.Getenv("SECOND_REPLICA")

const wholePool = 500 // tokens

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T, target string, options ...pagewarden.Option) *pagewarden.Client {
	client := must(pagewarden.NewClient(target, options...))
	t.Cleanup(func() { client.Close() })
	return client
}

// request runs at once or is refused, and always takes its whole budget.
func request(tokens int32) *pb.GenerateRequest {
	return &pb.GenerateRequest{
		Input:        pagewarden.Prompt("Hi"),
		MaxTokens:    &tokens,
		IgnoreEos:    true,
		MaxQueueTime: durationpb.New(0),
	}
}

func refusal[E error](t *testing.T, err error, code codes.Code) E {
	t.Helper()
	specific, ok := errors.AsType[E](err)
	general, _ := errors.AsType[*pagewarden.ServerError](err)
	if !ok || general == nil || general.ReplicaID == "" || status.Code(err) != code {
		t.Fatalf("got %T (%v), want %T with code %v", err, err, specific, code)
	}
	return specific
}

// waitUntil relies on the test binary's timeout.
func waitUntil(condition func() bool) {
	for !condition() {
		time.Sleep(10 * time.Millisecond)
	}
}

// start returns a long request's id once it runs, and a function that reads its stream to the end.
func start(t *testing.T, client *pagewarden.Client) (string, func() *pb.GenerateResponse) {
	next, stop := iter.Pull2(client.Generate(t.Context(), request(wholePool)))
	t.Cleanup(stop)
	response, err, _ := next()
	return must(response, err).RequestId, func() *pb.GenerateResponse {
		for response.FinishReason == pb.FinishReason_FINISH_REASON_UNSPECIFIED {
			response, err, _ = next()
			must(response, err)
		}
		return response
	}
}

func TestConstraintsTruncationAndPromptLogprobs(t *testing.T) {
	client := connect(t, first)
	for _, constraint := range []*pb.Constraint{
		pagewarden.JSONSchema(`{"const": 42}`), pagewarden.Regex("4[2]"),
		pagewarden.Grammar(`start: "4" "2"`), pagewarden.OneOf("42"),
	} {
		answer := must(client.Complete(t.Context(), &pb.GenerateRequest{
			Input:          pagewarden.Prompt(strings.Repeat("x ", 600)),
			MaxTokens:      new(int32(12)),
			Constraint:     constraint,
			Truncation:     pb.Truncation_TRUNCATION_KEEP_END,
			PromptLogprobs: true,
		}))[0]
		if answer.Text != "42" || answer.Usage.TruncatedTokens == 0 || len(answer.PromptLogprobs) != 499 {
			t.Errorf("%v gave %q, %v and %d scores", constraint, answer.Text, answer.Usage, len(answer.PromptLogprobs))
		}
	}
}

func TestStream(t *testing.T) {
	client, ctx := connect(t, first), t.Context()
	sent := request(12)
	sent.N, sent.Logprobs, sent.Sampling = new(int32(2)), new(int32(1)), &pb.Sampling{Seed: new(uint64(7))}
	var text [2]string
	var ids [2][]int32
	for response, err := range client.Generate(ctx, sent) {
		index := must(response, err).Index
		text[index] += response.Text
		ids[index] = append(ids[index], response.TokenIds...)
	}
	choices := must(client.Complete(ctx, sent))
	if len(choices) != 2 || sent.RequestId != "" {
		t.Fatalf("%d choices, and the caller's request has the id %q", len(choices), sent.RequestId)
	}
	for i, choice := range choices {
		if choice.Text != text[i] || !slices.Equal(choice.TokenIds, ids[i]) || len(choice.Logprobs) != 12 ||
			choice.Usage.CompletionTokens != 12 || choice.Text != must(client.Detokenize(ctx, ids[i])) {
			t.Errorf("gathered %v, streamed %q %v", choice, text[i], ids[i])
		}
	}
}

func TestRollingAndScore(t *testing.T) {
	client, ctx := connect(t, first), t.Context()
	sent := request(600)
	sent.Rolling = &pb.Rolling{Window: new(int32(64)), KeepTokens: 4}
	if usage := must(client.Complete(ctx, sent))[0].Usage; usage.CompletionTokens != 600 || usage.Rolls != 18 {
		t.Errorf("got %v, want 600 tokens and 18 rolls", usage)
	}

	scoring := &pb.ScoreRequest{Input: &pb.ScoreRequest_Prompt{Prompt: "Hi"}}
	_, err := client.Score(ctx, scoring)
	refusal[*pagewarden.InvalidRequestError](t, err, codes.InvalidArgument)
	scoring.Continuations = pagewarden.Continuations("#", "##")
	scores := must(client.Score(ctx, scoring)).Scores
	if len(scores) != 2 || scores[1].TokenCount != 2 || scores[1].Logprob >= scores[0].Logprob {
		t.Errorf("got %v, want the longer text to be the less likely", scores)
	}
}

func TestQuoteAndTokenize(t *testing.T) {
	client, ctx := connect(t, first), t.Context()
	ids := must(client.Tokenize(ctx, &pb.TokenizeRequest{Input: &pb.TokenizeRequest_Prompt{Prompt: "Hi"}}))
	quote := must(client.Quote(ctx, request(wholePool)))
	if int(quote.PromptTokens) != len(ids) || quote.RequiredPages != 32 || !quote.FitsNow {
		t.Errorf("quoted %v for %v", quote, ids)
	}
	if info := must(client.ModelInfo(ctx)); info.ContextWindow != 512 || !must(client.Health(ctx)) {
		t.Errorf("not ready, or not this model: %v", info)
	}
}

func TestRefusals(t *testing.T) {
	client, ctx := connect(t, first), t.Context()
	complete := func(change func(*pb.GenerateRequest)) error {
		sent := request(wholePool)
		change(sent)
		_, err := client.Complete(ctx, sent)
		return err
	}

	err := complete(func(r *pb.GenerateRequest) { r.Sampling = &pb.Sampling{TopP: new(float32(2))} })
	if e := refusal[*pagewarden.InvalidRequestError](t, err, codes.InvalidArgument); e.Violations["sampling.top_p"] == "" {
		t.Errorf("violations: %v", e.Violations)
	}
	err = complete(func(r *pb.GenerateRequest) { r.Input = pagewarden.Prompt(strings.Repeat("a b ", 600)) })
	if e := refusal[*pagewarden.PromptTooLongError](t, err, codes.InvalidArgument); e.ContextWindow != 512 || e.PromptTokens < 512 {
		t.Errorf("metadata: %v", e.Metadata)
	}
	err = complete(func(r *pb.GenerateRequest) { r.N = new(int32(2)) })
	e := refusal[*pagewarden.ExceedsCacheCapacityError](t, err, codes.FailedPrecondition)
	if e.RequiredPages != 64 || e.TotalPages != 32 || e.Sequences != 2 || e.MaxTokensThatFit == 0 {
		t.Errorf("metadata: %v", e.Metadata)
	}
	limit := int(must(client.ModelInfo(ctx)).Limits.MaxRequestBytes)
	err = complete(func(r *pb.GenerateRequest) { r.Input = pagewarden.Prompt(strings.Repeat("a", limit)) })
	if !strings.Contains(err.Error(), "trying to send message larger than max") {
		t.Errorf("an oversized request was sent: %v", err)
	}
}

func TestBusy(t *testing.T) {
	start(t, connect(t, first))
	began := time.Now()
	_, err := connect(t, first).Complete(t.Context(), request(1))
	e := refusal[*pagewarden.CacheBusyError](t, err, codes.ResourceExhausted)
	if e.Cause != "no_wait" || e.RequiredPages != 1 || e.RetryAfter == 0 {
		t.Errorf("metadata: %v", e.Metadata)
	}
	pushback := min(e.RetryAfter, time.Second) // the server caps the trailer
	if waited := time.Since(began); waited < 2*pushback {
		t.Errorf("three attempts took %v, with a pushback of %v", waited, pushback)
	}
}

func TestLeavingCancels(t *testing.T) {
	client := connect(t, first)
	stats := func() *pb.CacheStatsResponse { return must(client.CacheStats(t.Context())) }
	idle := func() bool { return stats().RunningRequests == 0 }
	before := stats().CompletionTokens

	for response, err := range client.Generate(t.Context(), request(wholePool)) {
		must(response, err)
		break
	}
	waitUntil(idle)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var err error
	for _, err = range client.Generate(ctx, request(wholePool)) {
		cancel()
	}
	if !errors.Is(err, context.Canceled) || status.Code(err) != codes.Canceled {
		t.Errorf("after a cancellation: %v", err)
	}
	waitUntil(idle)

	ctx, cancel = context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err = client.Complete(ctx, request(wholePool))
	if !errors.Is(err, context.DeadlineExceeded) || status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("after a deadline: %v", err)
	}
	waitUntil(idle)

	if made := stats().CompletionTokens - before; made >= wholePool {
		t.Errorf("the server went on to make %d tokens", made)
	}
}

func TestLeavingManyCancels(t *testing.T) {
	client := connect(t, first)
	stats := func() *pb.CacheStatsResponse { return must(client.CacheStats(t.Context())) }
	before := stats().CompletionTokens
	requests := slices.Values([]*pb.GenerateRequest{request(2), request(200), request(200)})
	for exchange, err := range pagewarden.Many(t.Context(), requests, 3, client.Complete) {
		must(exchange, err)
		break
	}
	waitUntil(func() bool { return stats().RunningRequests == 0 })
	if made := stats().CompletionTokens - before; made >= 200 {
		t.Errorf("the server went on to make %d tokens", made)
	}
}

func TestStarting(t *testing.T) {
	client := connect(t, first)
	_, err := client.Complete(t.Context(), request(1))
	refusal[*pagewarden.StartingError](t, err, codes.Unavailable)
	if must(client.Health(t.Context())) {
		t.Error("a server that is loading is said to be ready")
	}
}

func TestAccess(t *testing.T) {
	ctx := t.Context()
	file := func(name string) string { return filepath.Join(os.Getenv("CERTIFICATES"), name) }
	trust := pagewarden.WithTLS(file("ca.pem"))
	identity := pagewarden.WithClientCertificate(file("client.pem"), file("client.key"))
	key := pagewarden.WithAPIKey(os.Getenv("API_KEY"))

	byName := strings.Replace(first, "127.0.0.1", "localhost", 1)
	for _, target := range []string{first, byName, first + "," + byName} {
		client := connect(t, target, trust, identity, key)
		must(client.Complete(ctx, request(2)))
		must(client.Cancel(ctx, "absent")) // on connections of its own
	}
	named := pagewarden.WithTLSConfig(&tls.Config{ServerName: "localhost"})
	must(connect(t, first, named, trust, identity, key).Cancel(ctx, "absent"))
	_, err := connect(t, first, trust, identity, pagewarden.WithAPIKey("wrong")).Complete(ctx, request(2))
	refusal[*pagewarden.UnauthenticatedError](t, err, codes.Unauthenticated)

	for lack, options := range map[string][]pagewarden.Option{
		"TLS": {key}, "a certificate": {trust, key}, "the authority": {identity, key},
	} {
		if _, err := connect(t, first, options...).ModelInfo(ctx); status.Code(err) != codes.Unavailable {
			t.Errorf("without %s: %v", lack, err)
		}
	}
}
