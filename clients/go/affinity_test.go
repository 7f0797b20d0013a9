//go:build interop

package pagewarden_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"pagewarden.invalid/pagewarden"
	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

var trio = strings.Join([]string{first, second, os.Getenv("THIRD_REPLICA")}, ",")

func replicaID(t *testing.T, address string) string {
	return must(connect(t, address).CacheStats(t.Context())).ReplicaId
}

func servedBy(ctx context.Context, client *pagewarden.Client) string {
	return must(client.Complete(ctx, request(1)))[0].ReplicaId
}

// preferringFirst returns a context whose affinity leads to the first replica.
func preferringFirst(t *testing.T, client *pagewarden.Client) context.Context {
	id := replicaID(t, first)
	for i := 0; ; i++ {
		if ctx := pagewarden.ContextWithAffinity(t.Context(), strconv.Itoa(i)); servedBy(ctx, client) == id {
			return ctx
		}
	}
}

// chats are twelve conversations. They share cached pages only with others of the same salt.
type chats struct {
	salt     string
	messages [12][]*pb.ChatMessage
	replicas [12]string // of the latest turn
	computed int32      // tokens, in all
	moves    int        // turns that another replica served than the turn before
}

func (c *chats) takeTurns(t *testing.T, ctx context.Context, client *pagewarden.Client, turns int) {
	for range turns {
		turn := func(ctx context.Context, i int) ([]*pb.GenerateResponse, error) {
			c.messages[i] = append(c.messages[i], &pb.ChatMessage{Role: "user", Content: fmt.Sprint(i, " and then?")})
			sent := request(2)
			sent.Input, sent.CacheSalt = pagewarden.Chat(c.messages[i]...), c.salt
			return client.Complete(ctx, sent)
		}
		// In a fixed order, plain round robin would keep twelve chats on their three replicas too.
		for exchange, err := range pagewarden.Many(ctx, slices.Values(rand.Perm(len(c.messages))), 4, turn) {
			i, answer := exchange.Request, must(exchange.Response, err)[0]
			c.messages[i] = append(c.messages[i], &pb.ChatMessage{Role: "assistant", Content: "Yes."})
			c.computed += answer.Usage.PromptTokens - answer.Usage.CachedTokens + answer.Usage.CompletionTokens
			if c.replicas[i] != "" && c.replicas[i] != answer.ReplicaId {
				c.moves++
			}
			c.replicas[i] = answer.ReplicaId
		}
	}
}

func TestChatsReturnToTheirCache(t *testing.T) {
	ctx := t.Context()
	alone, scattered := chats{salt: "alone"}, chats{salt: "scattered"}
	alone.takeTurns(t, ctx, connect(t, first), 10)
	scattered.takeTurns(t, pagewarden.ContextWithAffinity(ctx, ""), connect(t, trio), 10)
	t.Logf("%d tokens on one replica, and %d on three with no affinity", alone.computed, scattered.computed)
	most := alone.computed * 115 / 100
	if scattered.moves == 0 {
		t.Error("the chats stay in place even with no affinity")
	}
	for _, target := range []string{trio, publish(strings.Split(trio, ",")...)} {
		together := chats{salt: target}
		together.takeTurns(t, ctx, connect(t, target), 10)
		t.Logf("%d tokens on %s", together.computed, target)
		if together.computed > most || together.moves > 0 {
			t.Errorf("want at most %d tokens; %d turns moved", most, together.moves)
		}
	}
}

func TestChatsOutliveTheirReplica(t *testing.T) {
	client, doomed := connect(t, trio), replicaID(t, first)
	// Whatever the ports are, these chats begin on the replica that dies.
	onDoomed := chats{salt: "doomed"}
	preferring := preferringFirst(t, client)
	spread := chats{salt: "spread"}
	onDoomed.takeTurns(t, preferring, client, 1)
	spread.takeTurns(t, t.Context(), client, 5)
	displaced := 0
	for _, replica := range spread.replicas {
		if replica == doomed {
			displaced++
		}
	}

	signalFirst(t, os.Kill)
	onDoomed.takeTurns(t, preferring, client, 1)
	spread.takeTurns(t, t.Context(), client, 5)
	t.Logf("%d chats were displaced, and all took %d tokens", displaced, spread.computed)
	if onDoomed.moves != 12 || spread.moves != displaced {
		t.Errorf("%d and %d moves, want 12 and %d", onDoomed.moves, spread.moves, displaced)
	}
}

func TestPreferredIsBusy(t *testing.T) {
	client := connect(t, first+","+second)
	ctx, busy := preferringFirst(t, client), replicaID(t, first)
	start(t, connect(t, first))
	if servedBy(ctx, client) == busy {
		t.Error("the full replica served it")
	}
	_, err := connect(t, first+","+second, pagewarden.WithoutRetries()).Complete(ctx, request(1))
	if e := refusal[*pagewarden.CacheBusyError](t, err, codes.ResourceExhausted); e.ReplicaID != busy {
		t.Errorf("refused by %s, want %s", e.ReplicaID, busy)
	}

	// The preferred replica's shorter wait must not hide a fault in the request's own.
	tooPatient := request(1)
	tooPatient.MaxQueueTime = durationpb.New(2 * time.Hour)
	_, err = client.Complete(ctx, tooPatient)
	refusal[*pagewarden.InvalidRequestError](t, err, codes.InvalidArgument)
}

// A stopped process keeps its sockets open and says nothing, as a lost host does.
func TestPreferredIsSilent(t *testing.T) {
	connected, unconnected := connect(t, first+","+second), connect(t, first+","+second)
	ctx, want := preferringFirst(t, connected), replicaID(t, second)
	useBoth(t, connected)
	signalFirst(t, syscall.SIGSTOP)
	defer signalFirst(t, syscall.SIGCONT)

	ctx, cancel := context.WithTimeout(ctx, 19*time.Second) // before the first ping is even sent
	defer cancel()
	other := make(chan string)
	go func() { other <- servedBy(ctx, unconnected) }()
	if a, b := servedBy(ctx, connected), <-other; a != want || b != want {
		t.Errorf("served by %s and %s, want %s", a, b, want)
	}
}

// Each step of the first replica is slow. Plain round robin would give it half of any run of calls.
func TestLoadReportsSteerCalls(t *testing.T) {
	client, slow := connect(t, first+","+second), replicaID(t, first)
	useBoth(t, client)
	waitUntil(func() bool {
		onSlow := 0
		for range 20 {
			if servedBy(t.Context(), client) == slow {
				onSlow++
			}
		}
		t.Logf("%d of 20 calls went to the slow replica", onSlow)
		return onSlow <= 6
	})
}

// The Python client's choices are in PREFERRED, for the affinities "0", "1" and so on.
func TestRingIsPythons(t *testing.T) {
	for _, target := range []string{trio, publish(strings.Split(trio, ",")...)} {
		client := connect(t, target)
		for i, want := range strings.Split(os.Getenv("PREFERRED"), ",") {
			if got := servedBy(pagewarden.ContextWithAffinity(t.Context(), strconv.Itoa(i)), client); got != want {
				t.Fatalf("on %s, the affinity %d leads to %s, and in Python to %s", target, i, got, want)
			}
		}
	}
}
