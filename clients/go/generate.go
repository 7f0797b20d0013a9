package pagewarden

import (
	"context"
	"crypto/rand"
	"io"
	"iter"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// NewRequestID returns a random id. Put it in a request to know the handle for [Client.Cancel]
// before the first response, which a queued request may wait long for.
func NewRequestID() string { return rand.Text() }

// Generate streams the responses to a request. Each loop over the result sends the request anew.
// An error, a refusal included, is the last thing yielded. Leaving the loop, or the end of ctx,
// cancels the request.
//
// The request is never modified. If it has no id, a copy is sent with a new one, which every
// response carries. Among replicas, a chat prefers one: see [ContextWithAffinity].
func (c *Client) Generate(ctx context.Context, request *pb.GenerateRequest) iter.Seq2[*pb.GenerateResponse, error] {
	return func(yield func(*pb.GenerateResponse, error) bool) {
		ctx, end := c.begin(ctx)
		defer end()
		stream, err := submit(ctx, c.replicas, withID(request), admit)
		if err != nil {
			yield(nil, err)
			return
		}
		for response := stream.first; yield(response, nil); {
			if response, err = stream.rest.Recv(); err != nil {
				if err != io.EOF {
					yield(nil, typed(ctx, err))
				}
				return
			}
		}
	}
}

func withID(request *pb.GenerateRequest) *pb.GenerateRequest {
	if request.GetRequestId() != "" {
		return request
	}
	named := &pb.GenerateRequest{RequestId: NewRequestID()}
	proto.Merge(named, request)
	return named
}

type admittedStream struct {
	first *pb.GenerateResponse
	rest  grpc.ServerStreamingClient[pb.GenerateResponse]
}

// admit waits for the first response. Up to then a request can move to another replica unseen.
func admit(request *pb.GenerateRequest) call[admittedStream] {
	return func(ctx context.Context, conn grpc.ClientConnInterface, options ...grpc.CallOption) (admittedStream, error) {
		stream, err := pb.NewInferenceServiceClient(conn).Generate(ctx, request, options...)
		if err != nil {
			return admittedStream{}, err
		}
		first, err := stream.Recv()
		return admittedStream{first, stream}, err
	}
}

// Complete is like [Client.Generate], but waits for the whole answer. It returns one response for
// each choice, in order of index, as [Join] makes it.
func (c *Client) Complete(ctx context.Context, request *pb.GenerateRequest) ([]*pb.GenerateResponse, error) {
	byIndex := map[int32][]*pb.GenerateResponse{}
	for response, err := range c.Generate(ctx, request) {
		if err != nil {
			return nil, err
		}
		byIndex[response.GetIndex()] = append(byIndex[response.GetIndex()], response)
	}
	var choices []*pb.GenerateResponse
	for _, index := range slices.Sorted(maps.Keys(byIndex)) {
		choices = append(choices, Join(byIndex[index]))
	}
	return choices, nil
}

// Join makes one response of all those of one choice, with all of its text, reasoning, tokens and
// log-probabilities. Its calls are whole: one that was cut short is left out.
func Join(parts []*pb.GenerateResponse) *pb.GenerateResponse {
	whole := &pb.GenerateResponse{}
	var text, reasoning strings.Builder
	for _, part := range parts {
		proto.Merge(whole, part) // appends to lists, and overwrites the rest
		text.WriteString(part.GetText())
		reasoning.WriteString(part.GetReasoning())
	}
	whole.Text, whole.Reasoning = text.String(), reasoning.String()
	whole.ToolCalls = wholeCalls(whole.ToolCalls)
	return whole
}

// Chat makes the input of a request from a conversation, oldest message first.
func Chat(messages ...*pb.ChatMessage) *pb.GenerateRequest_Chat {
	return &pb.GenerateRequest_Chat{Chat: &pb.Chat{Messages: messages}}
}

// Prompt makes the input of a request from raw text.
func Prompt(text string) *pb.GenerateRequest_Prompt {
	return &pb.GenerateRequest_Prompt{Prompt: text}
}

// JSONSchema makes a constraint from the text of a JSON Schema.
func JSONSchema(schema string) *pb.Constraint {
	return &pb.Constraint{Kind: &pb.Constraint_JsonSchema{JsonSchema: schema}}
}

// Regex makes a constraint from a pattern, which must match the whole answer.
func Regex(pattern string) *pb.Constraint {
	return &pb.Constraint{Kind: &pb.Constraint_Regex{Regex: pattern}}
}

// Grammar makes a constraint from a grammar in llguidance's dialect of Lark.
func Grammar(lark string) *pb.Constraint {
	return &pb.Constraint{Kind: &pb.Constraint_Grammar{Grammar: lark}}
}

// OneOf makes a constraint that allows exactly these answers.
func OneOf(options ...string) *pb.Constraint {
	return &pb.Constraint{Kind: &pb.Constraint_Choice{Choice: &pb.Choice{Options: options}}}
}
