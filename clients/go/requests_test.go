//go:build interop

package pagewarden_test

import (
	"os"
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

// These tests' replicas are slow. Their tenants are "ops", an operator; "search"; and "mail", which
// may have half of the pool, and one request waiting.
func as(t *testing.T, tenant, target string) *pagewarden.Client {
	return connect(t, target, pagewarden.WithAPIKey(tenant+os.Getenv("KEY_SUFFIX")), pagewarden.WithoutRetries())
}

const halfPool = 250 // tokens

// hold returns once a request is admitted or queued. The channel gives its answer, if it gets one.
func hold(t *testing.T, client *pagewarden.Client, id string, tokens int32) <-chan []*pb.GenerateResponse {
	sent, ended := request(tokens), make(chan []*pb.GenerateResponse, 1)
	sent.RequestId, sent.MaxQueueTime = id, durationpb.New(time.Hour)
	go func() {
		choices, _ := client.Complete(t.Context(), sent)
		ended <- choices
	}()
	waitFor(t, client, func(r *pb.LiveRequest) bool { return r.RequestId == id })
	return ended
}

func waitFor(t *testing.T, client *pagewarden.Client, wanted func(*pb.LiveRequest) bool) (found *pb.LiveRequest) {
	waitUntil(func() bool {
		for _, listing := range must(client.ListRequests(t.Context(), "")) {
			for _, live := range listing.Requests {
				if wanted(live) && live.State != pb.RequestState_REQUEST_STATE_PREPARING {
					found = live
				}
			}
		}
		return found != nil
	})
	return found
}

func TestListRequests(t *testing.T) {
	ctx := t.Context()
	hold(t, as(t, "search", first), "a", wholePool)
	hold(t, as(t, "mail", first), "b", halfPool)
	hold(t, as(t, "search", first), "c", wholePool)
	hold(t, as(t, "search", second), "d", wholePool)
	check := func(listings []*pb.ListRequestsResponse, want ...string) {
		t.Helper()
		var got []string
		for _, listing := range listings {
			var ids strings.Builder
			for _, live := range listing.Requests {
				ids.WriteString(live.RequestId)
			}
			got = append(got, ids.String())
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("the replicas list %q, want %q", got, want)
		}
	}

	fleet := first + "," + second
	check(must(as(t, "ops", fleet).ListRequests(ctx, "")), "abc", "d")
	check(must(as(t, "ops", fleet).ListOneByOne(ctx)), "abc", "d")
	check(must(as(t, "ops", fleet).ListRequests(ctx, "mail")), "", "b")
	check(must(as(t, "search", publish(first, second)).ListRequests(ctx, "")), "ac", "d")
	check(must(as(t, "ops", first+","+first+","+os.Getenv("NOBODY")).ListRequests(ctx, "")), "abc")
	_, err := as(t, "search", fleet).ListRequests(ctx, "mail")
	refusal[*pagewarden.PermissionDeniedError](t, err, codes.PermissionDenied)
	if _, err := as(t, "ops", os.Getenv("NOBODY")).ListRequests(ctx, ""); status.Code(err) != codes.Unavailable {
		t.Errorf("with no replica: %v", err)
	}
}

func TestOperatorsCancel(t *testing.T) {
	ctx, fleet := t.Context(), first+","+second
	ops, search := as(t, "ops", fleet), as(t, "search", second)
	ended := hold(t, search, "a", wholePool)
	scored := make(chan error)
	go func() {
		_, err := search.Score(ctx, &pb.ScoreRequest{
			Input:         &pb.ScoreRequest_Prompt{Prompt: "Hi"},
			Continuations: pagewarden.Continuations("#"),
			MaxQueueTime:  durationpb.New(time.Hour),
		})
		scored <- err
	}()
	scoring := waitFor(t, ops, func(r *pb.LiveRequest) bool { return r.RequestId != "a" })
	must(ops.CancelFor(ctx, scoring.Tenant, scoring.RequestId))
	refusal[*pagewarden.RequestCancelledError](t, <-scored, codes.Aborted)

	_, err := as(t, "mail", fleet).CancelFor(ctx, "search", "a")
	refusal[*pagewarden.PermissionDeniedError](t, err, codes.PermissionDenied)
	if must(ops.Cancel(ctx, "a")).Found || !must(ops.CancelFor(ctx, "search", "a")).Found {
		t.Error("the request must be found under its own tenant, and only there")
	}
	if answer := (<-ended)[0]; answer.FinishReason != pb.FinishReason_FINISH_REASON_CANCELLED {
		t.Errorf("the stream ended with %v", answer.FinishReason)
	}
}

func TestTenantsLimits(t *testing.T) {
	mail := as(t, "mail", first)
	refusedFor := func(cause string, wait time.Duration) {
		t.Helper()
		sent := request(1)
		sent.MaxQueueTime = durationpb.New(wait)
		_, err := mail.Complete(t.Context(), sent)
		if e := refusal[*pagewarden.CacheBusyError](t, err, codes.ResourceExhausted); e.Cause != cause {
			t.Errorf("the cause is %q, want %q", e.Cause, cause)
		}
	}
	hold(t, mail, "runs", halfPool)
	refusedFor("tenant_share", 0)
	hold(t, mail, "waits", halfPool)
	refusedFor("tenant_queue_full", time.Hour)
}
