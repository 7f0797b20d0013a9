package pagewarden

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/google/jsonschema-go/jsonschema"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// NewTool describes a strict tool whose arguments [json.Unmarshal] can read into the struct
// Arguments. A field is optional if its json tag says omitempty or omitzero, and a jsonschema tag
// describes it to the model.
func NewTool[Arguments any](name, description string) (*pb.Tool, error) {
	schema, err := jsonschema.For[Arguments](nil)
	if err != nil {
		return nil, fmt.Errorf("pagewarden: tool %s: %w", name, err)
	}
	parameters, err := json.Marshal(schema)
	if err != nil {
		return nil, fmt.Errorf("pagewarden: tool %s: %w", name, err)
	}
	return &pb.Tool{Name: name, Description: description, Parameters: string(parameters), Strict: true}, nil
}

// ChatWithTools is like [Chat], and offers the model these tools.
func ChatWithTools(tools []*pb.Tool, messages ...*pb.ChatMessage) *pb.GenerateRequest_Chat {
	return &pb.GenerateRequest_Chat{Chat: &pb.Chat{Messages: messages, Tools: tools}}
}

// Reply makes a whole choice, from [Client.Complete] or [Join], into the chat's next message.
func Reply(choice *pb.GenerateResponse) *pb.ChatMessage {
	return &pb.ChatMessage{
		Role:      "assistant",
		Content:   choice.GetText(),
		Reasoning: choice.GetReasoning(),
		ToolCalls: choice.GetToolCalls(),
	}
}

// Result makes the message that answers a call.
func Result(call *pb.ToolCall, content string) *pb.ChatMessage {
	return &pb.ChatMessage{Role: "tool", ToolCallId: call.GetId(), Name: call.GetName(), Content: content}
}

// wholeCalls joins the pieces of each call, and leaves out one that was cut short.
func wholeCalls(pieces []*pb.ToolCall) []*pb.ToolCall {
	var calls []*pb.ToolCall
	var arguments [][]byte
	for _, piece := range pieces {
		if piece.GetName() != "" {
			calls, arguments = append(calls, piece), append(arguments, nil)
		}
		if last := len(calls) - 1; last >= 0 {
			arguments[last] = append(arguments[last], piece.GetArguments()...)
		}
	}
	for i, call := range calls {
		call.Arguments = string(arguments[i])
	}
	return slices.DeleteFunc(calls, func(call *pb.ToolCall) bool { return !json.Valid([]byte(call.Arguments)) })
}
