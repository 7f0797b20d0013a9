package pagewarden

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// Score says how likely each of a request's continuations is after its context. It queues and moves
// between replicas as [Client.Generate] does.
func (c *Client) Score(ctx context.Context, request *pb.ScoreRequest) (*pb.ScoreResponse, error) {
	ctx, end := c.begin(ctx)
	defer end()
	atOnce := func(ctx context.Context, conn grpc.ClientConnInterface, options ...grpc.CallOption) (*pb.ScoreResponse, error) {
		impatient := &pb.ScoreRequest{}
		proto.Merge(impatient, request)
		impatient.MaxQueueTime = durationpb.New(0)
		return pb.NewInferenceServiceClient(conn).Score(ctx, impatient, options...)
	}
	return onAny(ctx, c.replicas, inference(pb.InferenceServiceClient.Score, request), atOnce)
}

// Continuations makes those of a [pb.ScoreRequest] from texts.
func Continuations(texts ...string) []*pb.Continuation {
	continuations := make([]*pb.Continuation, len(texts))
	for i, text := range texts {
		continuations[i] = &pb.Continuation{Content: &pb.Continuation_Text{Text: text}}
	}
	return continuations
}
