package pagewarden

import (
	"context"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// Score says how likely each of a request's continuations is after its context. It queues and moves
// between replicas as [Client.Generate] does.
func (c *Client) Score(ctx context.Context, request *pb.ScoreRequest) (*pb.ScoreResponse, error) {
	ctx, end := c.begin(ctx)
	defer end()
	return submit(ctx, c.replicas, request, func(request *pb.ScoreRequest) call[*pb.ScoreResponse] {
		return inference(pb.InferenceServiceClient.Score, request)
	})
}

// Continuations makes those of a [pb.ScoreRequest] from texts.
func Continuations(texts ...string) []*pb.Continuation {
	continuations := make([]*pb.Continuation, len(texts))
	for i, text := range texts {
		continuations[i] = &pb.Continuation{Content: &pb.Continuation_Text{Text: text}}
	}
	return continuations
}
