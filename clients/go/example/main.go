// Example streams the answer to one chat message. With OTEL_EXPORTER_OTLP_ENDPOINT set, it exports
// a root span over OTLP/gRPC, which the server's spans join.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"pagewarden.invalid/pagewarden"
	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

const serviceName = "pagewarden-go-example"

func main() {
	server := flag.String("server", pagewarden.DefaultAddress, "HOST:PORT, or several with commas between")
	prompt := flag.String("prompt", "Why is the sky blue?", "the user's message")
	maxTokens := flag.Int("max-tokens", 64, "the most tokens to generate")
	flag.Parse()
	if *maxTokens != int(int32(*maxTokens)) {
		fmt.Fprintln(os.Stderr, "-max-tokens is out of range")
		os.Exit(2)
	}

	request := &pb.GenerateRequest{
		Input:     pagewarden.Chat(&pb.ChatMessage{Role: "user", Content: *prompt}),
		MaxTokens: new(int32(*maxTokens)),
	}
	if err := run(*server, request); err != nil {
		fmt.Fprintln(os.Stderr, err)
		if busy, ok := errors.AsType[*pagewarden.CacheBusyError](err); ok {
			fmt.Fprintln(os.Stderr, "Try again in", busy.RetryAfter)
		}
		os.Exit(1)
	}
}

func run(server string, request *pb.GenerateRequest) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()

	if os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT") != "" {
		flush, err := exportSpans(ctx)
		if err != nil {
			return err
		}
		defer flush()
	}
	ctx, span := otel.Tracer(serviceName).Start(ctx, "chat")
	defer span.End()
	if span.IsRecording() {
		fmt.Fprintln(os.Stderr, "trace", span.SpanContext().TraceID())
	}

	client, err := pagewarden.NewClient(server)
	if err != nil {
		return err
	}
	defer client.Close()

	for response, err := range client.Generate(ctx, request) {
		if err != nil {
			span.SetStatus(codes.Error, err.Error())
			return err
		}
		fmt.Print(response.GetText())
	}
	fmt.Println()
	return nil
}

func exportSpans(ctx context.Context) (flush func(), err error) {
	exporter, err := otlptracegrpc.New(ctx)
	if err != nil {
		return nil, err
	}
	identity, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", serviceName)), resource.WithFromEnv())
	if err != nil {
		return nil, err
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter), sdktrace.WithResource(identity))
	otel.SetTracerProvider(provider)
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			fmt.Fprintln(os.Stderr, "the span was not exported:", err)
		}
	}, nil
}
