//go:build interop

package pagewarden_test

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"google.golang.org/grpc/codes"

	"pagewarden.invalid/pagewarden"
	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// published is what this process's resolver answers for every name.
var published atomic.Pointer[[]string]

func init() {
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		ours, theirs := net.Pipe()
		go answerQuery(ours)
		return theirs, nil
	}}
}

func answerQuery(conn net.Conn) {
	defer conn.Close()
	var size uint16
	var message dnsmessage.Message
	if binary.Read(conn, binary.BigEndian, &size) != nil {
		return
	}
	query := make([]byte, size)
	if _, err := io.ReadFull(conn, query); err != nil || message.Unpack(query) != nil {
		return
	}
	message.Response, message.Authoritative = true, true
	if question := message.Questions[0]; question.Type == dnsmessage.TypeA {
		for _, address := range *published.Load() {
			message.Answers = append(message.Answers, dnsmessage.Resource{
				Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class},
				Body:   &dnsmessage.AResource{A: netip.MustParseAddrPort(address).Addr().As4()},
			})
		}
	}
	answer := must(message.Pack())
	conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...))
}

// publish returns a name for replicas that share a port.
func publish(addresses ...string) string {
	published.Store(&addresses)
	_, port, _ := net.SplitHostPort(first)
	return "replicas.test:" + port
}

func forBothTargets(t *testing.T, test func(*testing.T, *pagewarden.Client)) {
	t.Run("addresses", func(t *testing.T) { test(t, connect(t, first+","+second)) })
	t.Run("name", func(t *testing.T) { test(t, connect(t, publish(first, second))) })
}

func signalFirst(t *testing.T, signal os.Signal) {
	if err := must(os.FindProcess(must(strconv.Atoi(os.Getenv("FIRST_PID"))))).Signal(signal); err != nil {
		t.Fatal(err)
	}
}

// useBoth returns once the client's calls have reached both replicas.
func useBoth(t *testing.T, client *pagewarden.Client) {
	seen := map[string]bool{}
	waitUntil(func() bool {
		seen[must(client.CacheStats(t.Context())).ReplicaId] = true
		return len(seen) == 2
	})
}

// Enough callers that round_robin alone sends some of them to the same replica at every attempt.
func allSucceedOnSecond(t *testing.T, client *pagewarden.Client) {
	want := must(connect(t, second).CacheStats(t.Context())).ReplicaId
	var group sync.WaitGroup
	for range 30 {
		group.Go(func() {
			choices, err := client.Complete(t.Context(), request(2))
			if err != nil || choices[0].ReplicaId != want {
				t.Errorf("got %v, %v", choices, err)
			}
		})
	}
	group.Wait()
}

func TestOneFull(t *testing.T) {
	direct := connect(t, first)
	go direct.Complete(t.Context(), request(wholePool))
	waitUntil(func() bool { return must(direct.CacheStats(t.Context())).RunningRequests == 1 })
	forBothTargets(t, func(t *testing.T, client *pagewarden.Client) {
		useBoth(t, client)
		allSucceedOnSecond(t, client)
	})
}

func TestOneKilled(t *testing.T) {
	client := connect(t, first+","+second)
	useBoth(t, client)
	signalFirst(t, os.Kill)
	allSucceedOnSecond(t, client)
	forBothTargets(t, allSucceedOnSecond)
	if must(client.Cancel(t.Context(), "absent")).Found || !must(client.Health(t.Context())) {
		t.Error("the live replica's answers were lost")
	}
}

func cancels(t *testing.T, client *pagewarden.Client, id string, finish func() *pb.GenerateResponse) {
	reply, last := must(client.Cancel(t.Context(), id)), finish()
	if !reply.Found || reply.ReplicaId != last.ReplicaId || last.FinishReason != pb.FinishReason_FINISH_REASON_CANCELLED {
		t.Errorf("Cancel gave %v, and the stream ended with %v", reply, last)
	}
}

func TestCancelFindsItsRequest(t *testing.T) {
	forBothTargets(t, func(t *testing.T, client *pagewarden.Client) {
		for _, replica := range []string{first, second} {
			id, finish := start(t, connect(t, replica))
			cancels(t, client, id, finish)
		}
	})
}

func TestDraining(t *testing.T) {
	client := connect(t, publish(first))
	id, finish := start(t, client)
	signalFirst(t, syscall.SIGTERM)
	waitUntil(func() bool { return !must(client.Health(t.Context())) })

	_, err := client.Complete(t.Context(), request(1))
	refusal[*pagewarden.DrainingError](t, err, codes.Unavailable)

	publish(second) // as a headless Service does
	cancels(t, client, id, finish)
}

func TestNewReplicaIsFound(t *testing.T) {
	*pagewarden.LookupInterval = 20 * time.Millisecond
	client := connect(t, publish(first))
	must(client.CacheStats(t.Context()))
	publish(first, second)
	useBoth(t, client)
}

// Each line of stdin is the name's addresses from then on. Calls go on until stdin ends.
func TestRollingRestart(t *testing.T) {
	lines := bufio.NewScanner(os.Stdin)
	lines.Scan()
	client := connect(t, "dns:///"+publish(strings.Fields(lines.Text())...))
	useBoth(t, client)

	var done atomic.Bool
	var group sync.WaitGroup
	for range 2 {
		group.Go(func() {
			for ; !done.Load(); time.Sleep(10 * time.Millisecond) {
				must(client.Complete(t.Context(), request(2)))
				must(client.Quote(t.Context(), request(2)))
			}
		})
	}
	for fmt.Println("published"); lines.Scan(); fmt.Println("published") {
		publish(strings.Fields(lines.Text())...)
	}
	done.Store(true)
	group.Wait()
	must(client.Complete(t.Context(), request(2)))
}
