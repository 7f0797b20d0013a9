//go:build interop

package pagewarden_test

import (
	"slices"
	"testing"

	"google.golang.org/grpc/codes"

	"pagewarden.invalid/pagewarden"
	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// The server has one adapter, named tuned.
func TestAdapters(t *testing.T) {
	client, ctx := connect(t, first), t.Context()
	if names := must(client.ModelInfo(ctx)).Adapters; !slices.Equal(names, []string{"tuned"}) {
		t.Fatalf("got the adapters %v", names)
	}
	score := func(adapter string) float64 {
		return must(client.Score(ctx, &pb.ScoreRequest{
			Input:         &pb.ScoreRequest_Prompt{Prompt: "Hi"},
			Continuations: pagewarden.Continuations(" there"),
			Adapter:       adapter,
		})).Scores[0].Logprob
	}
	if score("tuned") == score("") {
		t.Error("the adapter changed nothing")
	}

	sent := request(2)
	sent.Adapter = "tuned"
	must(client.Complete(ctx, sent))
	sent.Adapter = "unknown"
	_, err := client.Complete(ctx, sent)
	refusal[*pagewarden.InvalidRequestError](t, err, codes.InvalidArgument)
}
