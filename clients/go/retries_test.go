//go:build interop

package pagewarden_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"pagewarden.invalid/pagewarden"
	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// Each request takes the whole pool and may not queue, so all but one are refused at any time.
func TestAllFinishWithRetriesUntilDeadline(t *testing.T) {
	whole := request(30)
	whole.N = new(int32(16))
	for _, target := range []string{first, first + "," + second} {
		client, finished := connect(t, target, pagewarden.WithRetriesUntilDeadline()), 0
		requests := slices.Values(slices.Repeat([]*pb.GenerateRequest{whole}, 12))
		for exchange, err := range pagewarden.Many(t.Context(), requests, 12, client.Complete) {
			finished += len(must(exchange.Response, err))
		}
		if finished != 12*16 {
			t.Errorf("%d choices finished on %s", finished, target)
		}
	}
}

func TestDeadlineTellsTheLastRefusal(t *testing.T) {
	client := connect(t, first, pagewarden.WithRetriesUntilDeadline())
	start(t, client)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := client.Complete(ctx, request(1))
	refusal[*pagewarden.CacheBusyError](t, err, codes.DeadlineExceeded)
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

// The replica is not yet started when the call begins.
func TestRetriesOutlastAStart(t *testing.T) {
	client := connect(t, first, pagewarden.WithRetriesUntilDeadline())
	if _, err := connect(t, first).Complete(t.Context(), request(1)); status.Code(err) != codes.Unavailable {
		t.Fatalf("before the start: %v", err)
	}
	fmt.Println("calling")
	must(client.Complete(t.Context(), request(1)))
}
