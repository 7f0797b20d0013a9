//go:build interop

package pagewarden_test

import (
	"encoding/json"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"pagewarden.invalid/pagewarden"
	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

type place struct {
	City string `json:"city" jsonschema:"The city's name"`
}

func askAboutWeather(tokens int32) *pb.GenerateRequest {
	weather := must(pagewarden.NewTool[place]("get_weather", "Get the current weather in a city."))
	question := &pb.ChatMessage{Role: "user", Content: "What is the weather in Boston?"}
	return &pb.GenerateRequest{
		Input:     pagewarden.ChatWithTools([]*pb.Tool{weather}, question),
		MaxTokens: &tokens,
		Sampling:  &pb.Sampling{Temperature: new(float32)},
	}
}

// It needs a real model that calls tools.
func TestToolLoop(t *testing.T) {
	client, request := connect(t, first), askAboutWeather(40)
	choice := must(client.Complete(t.Context(), request))[0]
	if choice.FinishReason != pb.FinishReason_FINISH_REASON_TOOL_CALLS || len(choice.ToolCalls) != 1 {
		t.Fatalf("got %v, want one call", choice)
	}
	var asked place
	if err := json.Unmarshal([]byte(choice.ToolCalls[0].Arguments), &asked); err != nil || asked.City != "Boston" {
		t.Fatalf("got %v (%v), want Boston", asked, err)
	}

	chat := request.GetChat()
	chat.Messages = append(chat.Messages, pagewarden.Reply(choice), pagewarden.Result(choice.ToolCalls[0], `{"celsius": 17}`))
	if answer := must(client.Complete(t.Context(), request))[0]; !strings.Contains(answer.Text, "17") {
		t.Errorf("got %v, want an answer with the result in it", answer)
	}

	cut := must(client.Complete(t.Context(), askAboutWeather(choice.Usage.CompletionTokens-5)))[0]
	if cut.FinishReason != pb.FinishReason_FINISH_REASON_LENGTH || len(cut.ToolCalls) != 0 {
		t.Errorf("got %v, want no call", cut)
	}
}

func TestToolsNotSupported(t *testing.T) {
	_, err := connect(t, first).Complete(t.Context(), askAboutWeather(1))
	refusal[*pagewarden.ToolsNotSupportedError](t, err, codes.FailedPrecondition)
}
